"""Renders prompts and completions exactly as generation sees them.

A completion is what the model must write after the generation prompt, up to and including its stop token. Most
templates write exactly that for a finished turn. For the others it is assembled from several renderings.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix

from data.errors import Drop, UserError, excerpt
from data.layouts.turns import UNTRAINED, is_trained, reasoning_of, without_reasoning
from data.records import Message, Turns
from data.tokens.endings import Endings
from data.tokens.reasoning import TAG, THINK, ReasoningFormat, is_unfinished
from data.tokens.template import QUESTION, Options, Template, Tools

LOST_REASONING = "thoughts left out, as the template has no place for them"
_CLOSED_REASONING = "thoughts left out, as the generation prompt closes the thought under these template options"
_LOST_TEXTS = "texts beside a tool call left out, as the template has no place for them"
# What a generation prompt may add to a finished turn's header: an opened or an empty reasoning block.
_LEAD = re.compile(rf"\s*(?:{TAG}\w*\s*){{0,2}}")
_HALF_A_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_CONTINUED = "SENTINELxCONTINUED"
_NEAR = 200  # the maximum length of such an addition, in characters

Piece = tuple[str, bool]  # text, and whether it is trained


@dataclass
class Chain:
    """Consecutive turns that one sequence can train, because each completion follows its own generation prompt."""

    start: int  # the index of the first trained turn in the conversation
    end: int  # one past the index of the last
    prompt: str
    pieces: list[Piece]


class Chat:
    """A chat template with fixed options. Without `endings`, a completion ends as the template writes it."""

    def __init__(self, template: Template, options: Options | None = None, endings: Endings | None = None) -> None:
        self.template, self.options, self.endings = template, options, endings
        self.reasoning = ReasoningFormat(template, options)

    def prompt(self, turns: Turns, tools: Tools = None) -> str:
        """The generation prompt for these turns. If the last turn is the assistant's, the model continues that turn."""
        if turns[-1]["role"] != "assistant":
            return self.template.render(self._placed(turns), tools, self.options, generation=True)
        prompt, started = self.prompt(turns[:-1], tools), turns[-1] | {"content": turns[-1]["content"] + _CONTINUED}
        *context, started = self._placed([*turns[:-1], started])
        return prompt + self._completion(context, prompt, started, tools, Counter()).partition(_CONTINUED)[0]

    def chains(
        self, turns: Turns, start: int, tools: Tools, notes: Counter[str], prompt: str | None = None
    ) -> Iterator[Chain]:
        """Render every trained turn from `start` on. A new chain begins wherever the template rewrites earlier turns.

        `prompt` is the generation prompt of the turns before `start`, if the caller already has it.
        """
        turns, chain, seen = self._placed(turns), None, ""
        for at in range(start, len(turns)):
            if not is_trained(turns[at]):
                continue
            if prompt is None or at > start:
                prompt = self.template.render(turns[:at], tools, self.options, generation=True)
            completion = self._completion(turns[:at], prompt, turns[at], tools, notes)
            pieces = masked_pieces(completion, turns[at])
            if chain and prompt.startswith(seen):
                chain.pieces += [(prompt[len(seen) :], False), *pieces]
                chain.end = at + 1
            else:
                if chain:
                    yield chain
                chain = Chain(at, at + 1, prompt, pieces)
            seen = prompt + completion
        if chain:
            yield chain

    def exchange(self, prompt: Turns, completion: Turns) -> tuple[str, str]:
        """The generation prompt, and all that follows it as one text."""
        chains = list(self.chains(prompt + completion, len(prompt), None, Counter()))
        if not chains or completion[0]["role"] != "assistant" or completion[-1]["role"] != "assistant":
            raise Drop("the reply is not an assistant turn")
        if len(chains) > 1:
            raise Drop("the template rewrites a reply of several turns")
        return chains[0].prompt, "".join(text for text, _ in chains[0].pieces)

    def _placed(self, turns: Turns) -> Turns:
        return list(map(self.reasoning.placed, turns))

    def _completion(self, context: Turns, prompt: str, message: Message, tools: Tools, notes: Counter[str]) -> str:
        """What the model must write after `prompt`, the generation prompt of `context`."""
        lead, text = self._finished(context, prompt, message, tools)
        if lead or len(message) > 2 or "</" in message["content"]:
            text = self._with_reasoning(context, prompt, message, tools, None if lead else text, notes)
        if is_unfinished(message):  # unclosed reasoning must not follow an empty reasoning block
            text = self.reasoning.without_empty(text)
            text = text.removeprefix("<think>").lstrip() if self.reasoning.opened_by(prompt) else text
        if calls := message.get("tool_calls"):
            names = Counter(call["function"]["name"] for call in calls)
            if any(text.count(name) < count for name, count in names.items()):
                raise Drop("the template leaves out a tool call")
            notes[_LOST_TEXTS] += THINK.split(message["content"])[1].strip() not in text
        if self.endings is None:
            return text
        return (self.endings.call if calls else self.endings.answer).of(text)

    def _with_reasoning(
        self, context: Turns, prompt: str, message: Message, tools: Tools, native: str | None, notes: Counter[str]
    ) -> str:
        """The completion with its reasoning exactly once. A reasoning block that the prompt opens is closed.

        `native` is the template's own text for the turn, if that text continues the prompt.
        """
        reasoning, keyed = self.reasoning, reasoning_of(message)
        inline, answer = reasoning.split(message["content"])
        if (
            native is not None
            and not keyed
            and (not inline or ("</think>" in native and THINK.inside(inline) in native))
        ):
            return native
        lead, body = self._finished(context, prompt, without_reasoning(message) | {"content": answer}, tools)
        if native is not None and keyed and native != body and keyed.strip() in native:
            return native
        if tags := reasoning.opened_by(prompt, lead):
            if not inline:
                inline, body = tags.split(body) if tags.closing.strip() in answer else ("", body)
            started = inline.lstrip().removeprefix(tags.opening.strip()).lstrip()
            return (started or keyed + tags.closing) + reasoning.without_empty(body)
        if reasoning.closed_by(prompt):
            notes[_CLOSED_REASONING] += bool(keyed or THINK.inside(inline))
            return reasoning.without_empty(body) if lead else body
        if lead.strip():
            raise self._mismatch(prompt, prompt.removesuffix(lead) + body)
        if inline or (keyed and reasoning.is_stripped):
            return (inline or THINK.around(keyed)) + reasoning.without_empty(body)
        notes[LOST_REASONING] += bool(keyed)
        return body

    def _finished(self, context: Turns, prompt: str, message: Message, tools: Tools) -> tuple[str, str]:
        """Where the prompt and the finished turn diverge: returns the rest of the prompt and the rest of the turn."""
        rests = _diverge(prompt, self.template.render([*context, message], tools, self.options))
        if rests and not (rests[0] and context[-1]["role"] == "tool"):
            return rests
        # Some templates rewrite earlier turns once a completion follows, or put a header where the prompt after a tool
        # result opens reasoning. The turn's own text is the same after any question, so a short one is used.
        short = self.template.render(QUESTION, tools, self.options, generation=True)
        full = self.template.render([*QUESTION, message], tools, self.options)
        if rests := _diverge(short, full):
            opened = self.reasoning.opened_by(prompt)
            return (opened.opening, rests[1]) if opened and not self.reasoning.opened_by(short) else rests
        if reasoning_of(message) or "</think>" in message["content"]:
            return prompt, ""  # the reasoning may be the cause, so the caller renders the turn without it
        raise self._mismatch(short, full)

    @staticmethod
    def _mismatch(prompt: str, full: str) -> UserError:
        return UserError(
            f"The chat template's generation prompt ends in {excerpt(prompt[-40:])}, but a finished turn "
            f"does not follow that text: {excerpt(full[-80:], 120)}. Training would not see what generation "
            "sees. Set data.template to chatml or to a corrected template file."
        )


def _diverge(prompt: str, full: str) -> tuple[str, str] | None:
    """The rest of each text after their common prefix. None if the prompt's rest is more than reasoning tags."""
    if full.startswith(prompt):
        return "", full[len(prompt) :]
    start = max(0, len(prompt) - _NEAR)
    if not full.startswith(prompt[:start]):
        return None
    at = start + len(_HALF_A_TAG.sub("", commonprefix([prompt[start:], full[start : len(prompt)]])))
    return (prompt[at:], full[at:]) if _LEAD.fullmatch(prompt, at) else None


def masked_pieces(completion: str, message: Message) -> list[Piece]:
    """Split a turn's completion into pieces. There are several if trained and untrained turns were merged."""
    pieces: list[Piece] = []
    for text in message.get(UNTRAINED, ()):
        if text is None or completion.count(text) != 1:
            raise Drop("a marked turn cannot be told from its neighbour")
        before, _, completion = completion.partition(text)
        pieces += [(before, True), (text, False)]
    return [*pieces, (completion, True)]

"""Prompts and replies as generation would see them.

A reply is what the model must write after the generation prompt, up to and including the token that stops it. Most
templates write just that for a finished turn. For the others it is put together from their renderings.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from data.errors import Drop, UserError, excerpt, first_line
from data.layouts.turns import UNTRAINED, is_trained, thought_of, without_thought
from data.records import Message, Turns
from data.storage import user_path
from data.tokens.endings import Endings
from data.tokens.extensions import Extension, without_extension
from data.tokens.template import QUESTION, Options, Template, Tools
from data.tokens.thoughts import TAG, THINK, Thoughts, is_unfinished
from data.tokens.tokenizer import Tokenizer, adds_bos

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LOST_THOUGHTS = "thoughts left out, as the template has no place for them"
_CLOSED_THOUGHTS = "thoughts left out, as the generation prompt closes the thought under these template options"
_LOST_TEXTS = "texts beside a tool call left out, as the template has no place for them"
# What a generation prompt may add to a finished turn's header: the start of a thought, or an empty one.
_LEAD = re.compile(rf"\s*(?:{TAG}\w*\s*){{0,2}}")
_HALF_A_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_CONTINUED = "SENTINELxCONTINUED"
_NEAR = 200  # the most characters in such a lead

Piece = tuple[str, bool]  # text, and whether it is trained


@dataclass
class Chain:
    """A stretch of a conversation that one sequence can train: each reply follows its generation prompt."""

    start: int  # the position of its first reply in the conversation
    end: int  # one past its last
    prompt: str
    pieces: list[Piece]


class Chat:
    """A template under some options. Without `endings`, a reply ends as the template writes it."""

    def __init__(self, template: Template, options: Options | None = None, endings: Endings | None = None) -> None:
        self.template, self.options, self.endings = template, options, endings
        self.thoughts = Thoughts(template, options)

    def prompt(self, turns: Turns, tools: Tools = None) -> str:
        """The text that the model is given to answer these turns, or to continue the last if it is its own."""
        if turns[-1]["role"] != "assistant":
            return self.template.render(self._placed(turns), tools, self.options, generation=True)
        prompt, begun = self.prompt(turns[:-1], tools), turns[-1] | {"content": turns[-1]["content"] + _CONTINUED}
        *context, begun = self._placed([*turns[:-1], begun])
        return prompt + self._reply(context, prompt, begun, tools, Counter()).partition(_CONTINUED)[0]

    def chains(
        self, turns: Turns, start: int, tools: Tools, notes: Counter[str], prompt: str | None = None
    ) -> Iterator[Chain]:
        """Render every trained turn from `start` on. A new chain begins where the template rewrites the past.

        `prompt` is that of the turns before `start`, if it is at hand.
        """
        turns, chain, seen = self._placed(turns), None, ""
        for at in range(start, len(turns)):
            if not is_trained(turns[at]):
                continue
            if prompt is None or at > start:
                prompt = self.template.render(turns[:at], tools, self.options, generation=True)
            reply = self._reply(turns[:at], prompt, turns[at], tools, notes)
            pieces = marked_pieces(reply, turns[at])
            if chain and prompt.startswith(seen):
                chain.pieces += [(prompt[len(seen) :], False), *pieces]
                chain.end = at + 1
            else:
                if chain:
                    yield chain
                chain = Chain(at, at + 1, prompt, pieces)
            seen = prompt + reply
        if chain:
            yield chain

    def exchange(self, prompt: Turns, reply: Turns) -> tuple[str, str]:
        """The generation prompt, and all that follows it as one text."""
        chains = list(self.chains(prompt + reply, len(prompt), None, Counter()))
        if not chains or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise Drop("the reply is not an assistant turn")
        if len(chains) > 1:
            raise Drop("the template rewrites a reply of several turns")
        return chains[0].prompt, "".join(text for text, _ in chains[0].pieces)

    def _placed(self, turns: Turns) -> Turns:
        return list(map(self.thoughts.placed, turns))

    def _reply(self, context: Turns, prompt: str, message: Message, tools: Tools, notes: Counter[str]) -> str:
        """What the model must write after `prompt`, the generation prompt of `context`."""
        lead, text = self._finished(context, prompt, message, tools)
        if lead or len(message) > 2 or "</" in message["content"]:
            text = self._with_thought(context, prompt, message, tools, None if lead else text, notes)
        if is_unfinished(message):  # it is the thought, and not an answer after an empty one
            text = self.thoughts.without_empty(text)
            text = text.removeprefix("<think>").lstrip() if self.thoughts.opened_by(prompt) else text
        if calls := message.get("tool_calls"):
            names = Counter(call["function"]["name"] for call in calls)
            if any(text.count(name) < count for name, count in names.items()):
                raise Drop("the template leaves out a tool call")
            notes[_LOST_TEXTS] += THINK.split(message["content"])[1].strip() not in text
        if self.endings is None:
            return text
        return (self.endings.call if calls else self.endings.answer).of(text)

    def _with_thought(
        self, context: Turns, prompt: str, message: Message, tools: Tools, own: str | None, notes: Counter[str]
    ) -> str:
        """The reply with its thought once, or with the thought that the prompt opens closed.

        `own` is the template's text for the turn, if that follows the prompt.
        """
        thoughts, keyed = self.thoughts, thought_of(message)
        written, answer = thoughts.split(message["content"])
        if own is not None and not keyed and (not written or ("</think>" in own and THINK.inside(written) in own)):
            return own
        lead, body = self._finished(context, prompt, without_thought(message) | {"content": answer}, tools)
        if own is not None and keyed and own != body and keyed.strip() in own:
            return own
        if marks := thoughts.opened_by(prompt, lead):
            if not written:
                written, body = marks.split(body) if marks.closing.strip() in answer else ("", body)
            begun = written.lstrip().removeprefix(marks.opening.strip()).lstrip()
            return (begun or keyed + marks.closing) + thoughts.without_empty(body)
        if thoughts.closed_by(prompt):
            notes[_CLOSED_THOUGHTS] += bool(keyed or THINK.inside(written))
            return thoughts.without_empty(body) if lead else body
        if lead.strip():
            raise self._mismatch(prompt, prompt.removesuffix(lead) + body)
        if written or (keyed and thoughts.are_stripped):
            return (written or THINK.around(keyed)) + thoughts.without_empty(body)
        notes[LOST_THOUGHTS] += bool(keyed)
        return body

    def _finished(self, context: Turns, prompt: str, message: Message, tools: Tools) -> tuple[str, str]:
        """The end of the prompt that the finished turn does not share, and that turn from there on."""
        parted = _part(prompt, self.template.render([*context, message], tools, self.options))
        if parted and not (parted[0] and context[-1]["role"] == "tool"):
            return parted
        # Some templates rewrite earlier turns once a reply follows, or put a header where the prompt after a tool's
        # result has a thought. The turn itself is the same after any question.
        short = self.template.render(QUESTION, tools, self.options, generation=True)
        full = self.template.render([*QUESTION, message], tools, self.options)
        if parted := _part(short, full):
            opened = self.thoughts.opened_by(prompt)
            return (opened.opening, parted[1]) if opened and not self.thoughts.opened_by(short) else parted
        if thought_of(message) or "</think>" in message["content"]:
            return prompt, ""  # its thought may be the cause, so the turn is rendered again without
        raise self._mismatch(short, full)

    @staticmethod
    def _mismatch(prompt: str, full: str) -> UserError:
        return UserError(
            f"The chat template's generation prompt ends in {excerpt(prompt[-40:])}, but a finished reply "
            f"does not follow that text: {excerpt(full[-80:], 120)}. Training would not see what generation "
            "sees. Set data.template to chatml or to a mended template file."
        )


def _part(prompt: str, full: str) -> tuple[str, str] | None:
    """The rest of each text after their common start, unless the prompt's is more than the start of a thought."""
    if full.startswith(prompt):
        return "", full[len(prompt) :]
    start = max(0, len(prompt) - _NEAR)
    if not full.startswith(prompt[:start]):
        return None
    at = start + len(_HALF_A_TAG.sub("", commonprefix([prompt[start:], full[start : len(prompt)]])))
    return (prompt[at:], full[at:]) if _LEAD.fullmatch(prompt, at) else None


def marked_pieces(reply: str, message: Message) -> list[Piece]:
    """A turn's reply in pieces. It has several if the turn was merged from some that are trained and some not."""
    pieces: list[Piece] = []
    for text in message.get(UNTRAINED, ()):
        if text is None or reply.count(text) != 1:
            raise Drop("a marked turn cannot be told from its neighbour")
        before, _, reply = reply.partition(text)
        pieces += [(before, True), (text, False)]
    return [*pieces, (reply, True)]


def install_template(tokenizer: Tokenizer, name: str) -> None:
    """Give the tokenizer ChatML or a file's template, the tokens that it needs, and its stop token as EOS.

    A tokenizer that has the same template keeps its extension, and gains no more than the file's.
    """
    if name == "chatml":
        source = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + CHATML
    else:
        try:
            source = user_path(name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"data.template={name} cannot be read: {first_line(error)}. Give chatml or a UTF-8 Jinja file."
            ) from error
    if without_extension(source) != without_extension(str(tokenizer.chat_template)):
        tokenizer.chat_template = source
    elif extension := Extension.of(source):
        extend_template(tokenizer, extension)
        return
    known, markers = tokenizer.get_added_vocab(), Template(tokenizer).markers
    tokenizer.add_tokens([token for token in markers if token not in known], special_tokens=True)
    tokenizer.eos_token = Endings(Template(tokenizer)).answer.stop


def extend_template(tokenizer: Tokenizer, extension: Extension) -> None:
    """Add an extension to the tokenizer's template, or to each of its named ones."""
    own: Any = tokenizer.chat_template
    if own and extension:
        extended = (Extension.of(own) | extension).applied_to
        own = {name: extended(source) for name, source in own.items()} if isinstance(own, dict) else extended(own)
        tokenizer.chat_template = own

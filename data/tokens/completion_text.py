"""The markers around a completion's reasoning: keeps them in decoded text, and finds the answer after them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from data.episodes import Turn
from data.layouts.turns import REASONING_KEYS, turn
from data.records import Content
from data.tokens.reasoning import REASONING
from data.tokens.template import ANSWER, QUESTION, Template
from data.tokens.tokenizer import Tokenizer, decode_continuation, shared_length

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_OPENS = (
    rf"<{_NAME}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|START_THINKING\|>|<start_working_out>"
    r"|<\|channel>thought|<\|channel\|>analysis<\|message\|>"
)
_CLOSES = (
    rf"</{_NAME}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|END_THINKING\|>|<end_working_out>"
    r"|<channel\|>|<\|channel\|>final(?:[^<]*<\|constrain\|>\w+)?<\|message\|>"
)
_MARKER_TOKEN = re.compile(r"think|thought|reasoning|scratchpad|working_out|channel|answer", re.IGNORECASE)
_PIECE = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]|\w+|.", re.DOTALL)
_LAST_TOKENS = 40  # a prompt's last tokens, enough to hold an opening marker even as single bytes


@dataclass(frozen=True)
class Reasoning:
    """One model's reasoning markers. The markers of well-known formats are always recognized too."""

    opening: str = ""  # what the chat template writes before the reasoning
    closing: str = ""  # what it writes between the reasoning and the answer
    direct: str = ""  # what it writes before an answer that has no reasoning
    special: frozenset[int] = frozenset()  # the ids of all special tokens
    markers: frozenset[int] = frozenset()  # the special tokens that are kept in a completion's text

    def after(self, text: str) -> str | None:
        """The text after the reasoning, or None if the reasoning is never closed."""
        rest = re.split(_either(self.closing, _CLOSES), text)[-1]
        return None if re.search(_either(self.opening, _OPENS), rest) else rest.lstrip().removeprefix(self.direct)

    def decode(self, sampled: Turn, tokenizer: Tokenizer, *, after_input: bool = False) -> str:
        """The turn's text, with no special tokens but the markers.

        Decoding `after_input` keeps a leading space, which some tokenizers drop at the start of a text.
        """
        ids, context = sampled.without_stop, sampled.input.ids if after_input else ()
        if self.markers.isdisjoint(ids):
            return decode_continuation(tokenizer, context, ids, skip_special_tokens=True)
        kept = [token for token in ids if token in self.markers or token not in self.special]
        return decode_continuation(tokenizer, context, kept, skip_special_tokens=False)

    def opened_by(self, prompt: Sequence[int], tokenizer: Tokenizer, prefill: str = "") -> str:
        """The opening marker that a prompt leaves unclosed, at its end or in the assistant's `prefill`."""
        return self._left_open(tokenizer.decode(prompt[-_LAST_TOKENS:]), prefill)

    def continuation(self, prompt: Content, completion: str) -> str:
        """The text to append to the prompt: the completion without an opening marker that the prompt already holds."""
        prefill = prefill_of(prompt)
        opening = self._left_open(prompt if isinstance(prompt, str) else prefill, prefill)
        # A template may have trimmed the whitespace after the marker.
        return completion.removeprefix(opening if completion.startswith(opening) else opening.rstrip())

    def _left_open(self, text: str, prefill: str) -> str:
        opens = f"(?:{_either(self.opening, _OPENS)})" + r"\s*"
        found = re.search(opens + r"\Z", text)
        if not found and self.after(prefill) is None:
            found = re.search(opens, prefill)
        return found[0] if found else ""


def prefill_of(prompt: Content) -> str:
    """The prefilled start of the completion, if the prompt's last turn is the assistant's."""
    return prompt[-1]["content"] if not isinstance(prompt, str) and prompt and prompt[-1]["role"] == "assistant" else ""


def completion_text(sampled: Turn, prompt: Content, tokenizer: Tokenizer) -> str:
    """A turn as rewards read it: with its reasoning markers, also an opening one that the prompt ends with."""
    reasoning, begun = markers_of(tokenizer), prefill_of(prompt)
    opening = reasoning.opened_by(sampled.input.ids, tokenizer, begun)
    return opening + reasoning.decode(sampled, tokenizer, after_input=bool(isinstance(prompt, str) or begun or opening))


def markers_of(tokenizer: Tokenizer) -> Reasoning:
    return _find_reasoning(tokenizer, str(tokenizer.chat_template), len(tokenizer))  # type: ignore[arg-type]


@lru_cache(maxsize=2)
def _find_reasoning(tokenizer: Tokenizer, *state: object) -> Reasoning:
    opening, closing, direct = _template_markers(Template(tokenizer)) if tokenizer.chat_template else ("", "", "")
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special |= set(tokenizer.all_special_ids)
    texts = {number: tokenizer.decode([number]) for number in special}
    markers = (n for n, token in texts.items() if token in opening + closing or _MARKER_TOKEN.search(token))
    return Reasoning(opening, closing, direct, frozenset(special), frozenset(markers))


def _template_markers(template: Template) -> tuple[str, str, str]:
    """The `opening`, `closing` and `direct` of a template, found by rendering a turn with reasoning and one without."""

    def after_question(text: str) -> str:
        return text.rpartition(QUESTION[0]["content"])[2]

    plain = turn("assistant", ANSWER)
    shown = (after_question(template.probe([plain | {key: REASONING}])) for key in REASONING_KEYS)
    before, _, rest = next((text for text in shown if REASONING in text), "").partition(REASONING)
    closing = rest.partition(ANSWER)[0].strip()
    if not closing or not before.strip():
        return "", "", ""
    prompt = after_question(template.probe([], generation=True))
    bare = after_question(template.probe([plain])).partition(ANSWER)[0]
    opening = max(_after_common_prefix(before, prompt), _after_common_prefix(before, bare), key=len)
    if not opening and closing in bare:  # the template opens the reasoning in every turn
        opening = _PIECE.findall(before.rstrip())[-1]
    return opening, closing, _after_common_prefix(bare, prompt)


def _after_common_prefix(text: str, other: str) -> str:
    """The rest of a text, from the first tag or word in which it differs from `other`."""
    pieces = _PIECE.findall(text)
    return "".join(pieces[shared_length(pieces, _PIECE.findall(other)) :]).strip()


def _either(own: str, known: str) -> str:
    return f"{re.escape(own)}|(?i:{known})" if own else f"(?i:{known})"

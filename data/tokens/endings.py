"""Finds the tokens that end a completion, by probing the template and from the model's own stop tokens."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from data.layouts.turns import turn
from data.tokens.template import ANSWER, ARGUMENT, CALL, RESULT, TOOLS, Template
from data.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Ending:
    """How a finished turn, as the template writes it, becomes a completion that ends with its stop token."""

    stop: str
    surplus: str = ""  # what the template writes after the stop token and its line break, such as the next header
    missing: str = ""  # the text up to the stop token that the template leaves to the next turn, or never writes

    def of(self, text: str) -> str:
        return text.removesuffix(self.surplus) + self.missing


def _pattern(tokens: Iterable[str]) -> str:
    """A pattern for any of these tokens, the longest first."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class Endings:
    """The endings of a template's answers and tool calls. `stops` come from the model's generation config.

    The stop token is the first of EOS and `stops` that closes the turn, or else one that opens the next turn. Otherwise
    it is the marker with which the template closes the turn, and if there is no marker, EOS is added.
    """

    def __init__(self, template: Template, stops: Sequence[int] = ()) -> None:
        self.template, tokenizer = template, template.tokenizer
        added = {token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        self._eos = tokenizer.eos_token
        self._known = _pattern(token for token, number in added.items() if number in stops or token == self._eos)
        self._added = _pattern(added)

    @cached_property
    def answer(self) -> Ending:
        closing, following = self._after_answer
        return self._by_known_stop(closing, following) or self._by_marker(closing)

    @cached_property
    def call(self) -> Ending:
        if not self.template.renders_calls:
            return self.answer
        closing, following = self._after_call
        found = self._by_known_stop(closing, following)
        if found or not self.answer.missing:
            return found or self._by_marker(closing)
        return Ending(self._eos, missing=self._eos)  # turns have no closing marker, so a call's last tag is not one

    @property
    def closing(self) -> str:
        """What is trained after an answer's own text."""
        return self.answer.of(self._after_answer[0])

    @property
    def user_header(self) -> str:
        """The text that opens a user's turn."""
        return self.answer.surplus + self._after_answer[1]

    @property
    def tokens(self) -> list[str]:
        """The tokens at which sampling must stop. If turns have no closing marker, opening markers count too."""
        found = [self.answer.stop, self.call.stop]
        if self.answer.missing:
            starts = (re.match(rf"\s*({self._added})", text) for _, text in (self._after_answer, self._after_call))
            found += [start[1] for start in starts if start]
        return found

    @cached_property
    def _after_answer(self) -> tuple[str, str]:
        """The text that closes an answer, and the text that then opens a user's turn."""
        closing = self.template.sample.rpartition(ANSWER)[2]
        longer = self.template.probe([turn("assistant", ANSWER), turn("user", RESULT)], generation=True)
        return closing, longer.rpartition(ANSWER)[2].partition(RESULT)[0].removeprefix(closing)

    @cached_property
    def _after_call(self) -> tuple[str, str]:
        """The text that closes a call, and the text that then opens its result."""
        if not self.template.renders_calls:
            return "", ""
        closing = self.template.probe([CALL], TOOLS).rpartition(ARGUMENT)[2]
        longer = self.template.probe([CALL, turn("tool", RESULT)], TOOLS, generation=True)
        return closing, longer.rpartition(ARGUMENT)[2].partition(RESULT)[0].removeprefix(closing)

    def _by_known_stop(self, closing: str, following: str) -> Ending | None:
        if found := re.search(self._known, closing):
            return Ending(found[0], surplus=closing[found.end() :].lstrip())
        if found := re.match(rf"\s*({self._known})", following):
            return Ending(found[1], missing=found[0])
        return None

    def _by_marker(self, closing: str) -> Ending:
        """The ending at the last marker of a turn, or at the first if the template always adds the next header."""
        markers = list(re.finditer(self._added, closing))
        if not markers:
            return Ending(self._eos, missing=self._eos)
        if self.template.probe([], generation=True).endswith(self._after_answer[0]):
            return Ending(markers[0][0], surplus=closing[markers[0].end() :].lstrip())
        return Ending(markers[-1][0])


def stop_token_ids(tokenizer: Tokenizer, stops: Sequence[int] = ()) -> list[int]:
    """The tokens that end a completion: EOS, the model's own `stops`, and any others that its chat template needs."""
    needed = Endings(Template(tokenizer), stops).tokens if tokenizer.chat_template else []
    return list(dict.fromkeys([tokenizer.eos_token_id, *map(tokenizer.convert_tokens_to_ids, needed), *stops]))

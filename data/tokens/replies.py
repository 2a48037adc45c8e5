"""Turns a model's completion into a message, by reversing what training renders: reasoning, text and tool calls."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from data.errors import Drop, UserError
from data.layouts.tools import Tool, as_call, function_call
from data.layouts.turns import REASONING_KEYS, turn
from data.records import Message, Record
from data.tokens.calls import CallFormat
from data.tokens.drafts import Drafter
from data.tokens.reasoning import REASONING
from data.tokens.template import ANSWER, CALL, QUESTION, TOOLS, Tools


class ReplyParser:
    """`drafter` must keep control tokens. Without `is_chat`, a completion is only text."""

    def __init__(self, drafter: Drafter, *, is_chat: bool = True) -> None:
        self.drafter, self.tokenizer = drafter, drafter.tokenizer
        # What the model writes before its reasoning, between reasoning and answer, and before an answer alone.
        self._opening = self._between = self._lead = ""
        if is_chat:
            self._lead = self._trained_text(turn("assistant", ANSWER)).partition(ANSWER)[0]
            thinking = self._trained_text(turn("assistant", ANSWER) | {REASONING_KEYS[0]: REASONING})
            if REASONING in thinking:
                parts = thinking.partition(ANSWER)[0].split(REASONING, 1)
                self._opening, self._between = (part.strip() for part in parts)
        self._frame = self._opening + self._between + self._lead + "<think></think>"
        added = self.tokenizer.added_tokens_decoder
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._hidden = {number for number, token in self._special.items() if token not in self._frame}
        self._tags = self._pattern_of(self._between)

    def shown(self, completion: Sequence[int]) -> list[int]:
        """A completion without its special tokens, except those that delimit reasoning."""
        return [token for token in completion if token not in self._hidden]

    def message(self, text: str, *, finished: bool) -> Message:
        """The message of a text without calls, with the reasoning under its own key so that the template finds it."""
        return self._message(*self._split(text, finished, self._between), self._tags)

    def parse(self, completion: Sequence[int], tools: Tools, *, finished: bool) -> tuple[Message, str | None]:
        """The message of a completion without its stop token, and what is wrong with its calls if one is malformed."""
        calls = self.calls
        kept = [token for token in completion if token not in self._hidden or self._special[token] in calls.sample]
        text = calls.normalized(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False))
        may_reason = text.lstrip().startswith(self._opening)  # a closing tag may also stand between two calls
        reasoning, answer = self._split(text, finished, *((self._between, self._before_call) if may_reason else ()))
        found, problem = list[Tool](), None
        if finished and tools:
            try:
                answer, found = calls.split(answer, tools)
            except ValueError as error:
                found = self._by_response_template(completion, tools)
                answer, problem = (calls.start.split(answer)[0].strip(), None) if found else (answer, str(error))
        if found:
            answer = answer.removeprefix(self._around_text[0]).removesuffix(self._around_text[1]).strip()
        message = self._message(reasoning, answer, self._pattern_of(self._frame + calls.sample))
        return message | ({"tool_calls": found} if found else {}), problem

    @cached_property
    def calls(self) -> CallFormat:
        try:
            return CallFormat(self._render_calls, self._frame)
        except (ValueError, LookupError) as error:
            raise UserError(
                f"The chat template writes tool calls in a way that cannot be parsed ({error}). "
                "Set data.template to chatml, or to a template file that writes them as JSON."
            ) from None

    def _by_response_template(self, completion: Sequence[int], tools: Tools) -> list[Tool]:
        """The calls that transformers finds, if the model ships a parser, which may allow more than its template."""
        tokenizer: Any = self.tokenizer
        with suppress(Exception):  # the parser is the model's own program, and most tokenizers have none
            text = tokenizer.decode(completion) + self.drafter.chats.endings.call.stop
            parsed = [as_call(call)["function"] for call in tokenizer.parse_response(text, prefix="")["tool_calls"]]
            if all(isinstance(function["arguments"], dict) for function in parsed):
                return [function_call(function["name"], function["arguments"]) for function in parsed]
        return []

    def _render_calls(self, calls: list[Tool], tools: Tools) -> str:
        text = self._trained_text(turn("assistant", "") | {"tool_calls": calls}, tools)
        text = text.rpartition(self.drafter.chats.endings.call.stop)[0]
        # Some templates put an empty reasoning block first.
        empty = rf"\s*(?:{re.escape(self._opening or '<think>')})?\s*{re.escape(self._between or '</think>')}"
        return re.sub(rf"\A{empty}", "", text)

    @cached_property
    def _before_call(self) -> str:
        """What the model writes between its reasoning and a call."""
        rest = self._trained_text(CALL | {REASONING_KEYS[0]: REASONING}, TOOLS).partition(REASONING)[2]
        return self.calls.start.split(rest)[0].strip()

    @cached_property
    def _around_text(self) -> tuple[str, str]:
        """What the model writes before and after a text that goes with a call."""
        before, found, after = self._trained_text(CALL | {"content": ANSWER}, TOOLS).partition(ANSWER)
        return (before.strip(), self.calls.start.split(after)[0].strip()) if found else ("", "")

    def _split(self, text: str, finished: bool, *closings: str) -> tuple[str, str]:
        """A completion's reasoning and its answer."""
        for closing in filter(None, closings):
            reasoning, found, answer = text.partition(closing)
            if found:
                return reasoning, answer.lstrip()
        is_open = text.lstrip().startswith(self._opening) if self._opening else not finished
        return (text, "") if self._between and is_open else ("", text.removeprefix(self._lead))

    def _message(self, reasoning: str, answer: str, tags: re.Pattern[str]) -> Message:
        reasoning = tags.sub("", reasoning.strip().removeprefix(self._opening)).strip()
        return turn("assistant", tags.sub("", answer)) | ({REASONING_KEYS[0]: reasoning} if reasoning else {})

    def _pattern_of(self, text: str) -> re.Pattern[str]:
        """A pattern for the special tokens that a text contains."""
        return re.compile("|".join(re.escape(token) for token in self._special.values() if token in text))

    def _trained_text(self, message: Message, tools: Tools = None) -> str:
        try:
            (draft,) = self.drafter.draft(Record(QUESTION, [[message]], tools=tools), Counter())
        except (Drop, UserError):  # a template that is unfit for training can still be used for chat
            return ""
        return "".join(text for text, _ in draft.responses[0][-1].pieces)

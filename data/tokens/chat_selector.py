"""Selects the `Chat` for each record, by the record's template options and the extension that it needs."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from data.layouts.tools import uses_tools
from data.layouts.turns import reasoning_of
from data.records import Record
from data.tokens.chat import Chat
from data.tokens.endings import Endings
from data.tokens.extensions import Extension
from data.tokens.reasoning import has_reasoning
from data.tokens.template import Options, Template
from data.tokens.tokenizer import Tokenizer

_SWITCHES = ("enable_thinking", "thinking")  # the options with which templates turn reasoning on
_CACHE_SIZE = 64  # the most option sets whose probed `Chat` is cached


class ChatSelector:
    """Starts from the model's unextended template, so that extending the tokenizer's does not change any text."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int], today: date | None, keeps_reasoning: bool) -> None:
        self.template = Template(tokenizer, today=today, extension=Extension())
        self.needed = Extension()  # the extension that all records so far need together
        self._stops, self._keeps_reasoning = stops, keeps_reasoning
        self._templates = {Extension(): self.template}
        self._chats: dict[tuple[str, Extension], Chat] = {}

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.template, self._stops)

    def thinking_options(self, record: Record, options: dict[str, Any]) -> dict[str, bool]:
        """The option that turns reasoning on, if a completion has reasoning and the template has it off by default."""
        answers = (message for turns in record.completions for message in turns if message["role"] == "assistant")
        if not (self._keeps_reasoning and any(map(has_reasoning, answers))):
            return {}
        if options.keys().isdisjoint(_SWITCHES) and self._chat(options, Extension()).reasoning.is_off:
            for switch in ({name: True} for name in _SWITCHES):
                if not self._chat(options | switch, Extension()).reasoning.is_off:
                    return switch
        return {}

    def of(self, record: Record) -> Chat:
        plain, messages, extension = self._chat(record.options, Extension()), record.messages, Extension()
        if uses_tools(record):
            extension = self.template.for_tools
        if self._keeps_reasoning and any(
            (len(message) > 2 and reasoning_of(message))
            or ("</think>" in message["content"] and plain.reasoning.is_stripped)
            for message in messages
        ):
            extension |= plain.reasoning.extension
        if not extension:
            return plain
        self.needed |= extension
        return self._chat(record.options, extension)

    def _chat(self, options: Options | None, extension: Extension) -> Chat:
        key = repr(options), extension
        if key not in self._chats:
            if len(self._chats) >= _CACHE_SIZE:
                self._chats.clear()
            if extension not in self._templates:
                self._templates[extension] = Template(self.template.tokenizer, None, self.template.today, extension)
            self._chats[key] = Chat(self._templates[extension], options, self.endings)
        return self._chats[key]

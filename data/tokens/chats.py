"""A tokenizer's chat template, under each record's options and with the extension that the record needs."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from data.layouts.tools import uses_tools
from data.layouts.turns import thought_of
from data.records import Record
from data.tokens.chat import Chat
from data.tokens.endings import Endings
from data.tokens.extensions import Extension
from data.tokens.template import Options, Template
from data.tokens.thoughts import has_thought
from data.tokens.tokenizer import Tokenizer

_SWITCHES = ("enable_thinking", "thinking")  # the options with which templates turn reasoning on
_KEPT = 64  # for as many different options, what was learned of the template is kept


class Chats:
    """It starts from the model's own template, so a record has the same text before and after that is extended."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int], today: date | None, keeps_reasoning: bool) -> None:
        self.template = Template(tokenizer, today=today, extension=Extension())
        self.needed = Extension()  # by all the records so far
        self._stops, self._keeps_reasoning = stops, keeps_reasoning
        self._templates = {Extension(): self.template}
        self._chats: dict[tuple[str, Extension], Chat] = {}

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.template, self._stops)

    def thinking_options(self, record: Record, options: dict[str, Any]) -> dict[str, bool]:
        """The option that makes room for a reply's reasoning, where the template has it off and no option says so."""
        replies = (message for reply in record.replies for message in reply if message["role"] == "assistant")
        if not (self._keeps_reasoning and any(map(has_thought, replies))):
            return {}
        if options.keys().isdisjoint(_SWITCHES) and self._chat(options, Extension()).thoughts.are_off:
            for switch in ({name: True} for name in _SWITCHES):
                if not self._chat(options | switch, Extension()).thoughts.are_off:
                    return switch
        return {}

    def of(self, record: Record) -> Chat:
        plain, messages, extension = self._chat(record.options, Extension()), record.messages, Extension()
        if uses_tools(record) and not self.template.renders_tools:
            extension = Extension(tools=True, calls=not self.template.renders_calls)
        if self._keeps_reasoning and any(
            (len(message) > 2 and thought_of(message))
            or ("</think>" in message["content"] and plain.thoughts.are_stripped)
            for message in messages
        ):
            extension |= plain.thoughts.extension
        if not extension:
            return plain
        self.needed |= extension
        return self._chat(record.options, extension)

    def _chat(self, options: Options | None, extension: Extension) -> Chat:
        key = repr(options), extension
        if key not in self._chats:
            if len(self._chats) >= _KEPT:
                self._chats.clear()
            if extension not in self._templates:
                self._templates[extension] = Template(self.template.tokenizer, None, self.template.today, extension)
            self._chats[key] = Chat(self._templates[extension], options, self.endings)
        return self._chats[key]

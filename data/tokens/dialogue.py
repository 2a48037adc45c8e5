"""The prompt tokens of an episode's turns.

Each prompt is the template's rendering of the messages, as in SFT. Where that rendering keeps an earlier turn, the
prompt has the very tokens that were sampled for it. Where it rewrites one, the prompt forks from there.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from conf.schema import Data
from data.errors import Drop, UserError
from data.layouts.turns import turn
from data.records import Message, Record, Turns
from data.tokens.drafts import Drafter
from data.tokens.replies import ReplyParser
from data.tokens.template import ANSWER, QUESTION, RESULT, TOOLS, Tools
from data.tokens.tokenizer import (
    Tokenizer,
    decode_continuation,
    tokenize,
    tokenize_continuations,
    with_processor_bos,
)

_BREAK = "\ufdd0"  # a noncharacter, at which text is split before it is tokenized
_UNUSABLE = re.compile(f"[{_BREAK}\ud800-\udfff]")


@dataclass(frozen=True)
class RenderedPrompt:
    record: Record
    text: str
    ids: list[int]


class DialogueFormat:
    """What all episodes of a run share. See `Encoder` for `stops` and `today`."""

    def __init__(self, tokenizer: Tokenizer, settings: Data, stops: Sequence[int], today: date) -> None:
        drafter = Drafter(tokenizer, replace(settings, control_tokens="keep"), stops, today)
        self.drafter, self.tokenizer, self.parser = drafter, drafter.tokenizer, ReplyParser(drafter)
        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | {self.tokenizer.eos_token}
        source = str(self.tokenizer.chat_template) + self.parser.calls.sample
        tags = {token.content for token in added if token.content[0] in "<[" and token.content in source}
        self._in_others, self._in_results = _first_letters(special), _first_letters(special | tags)
        # Some templates refuse or drop a tool's result that follows no call.
        chat = drafter.chats.of(Record(QUESTION, tools=TOOLS))
        shown = chat.template.probe([turn("assistant", ANSWER), turn("tool", RESULT)], TOOLS, generation=True)
        self.error_role = "tool" if RESULT in shown else "user"

    def escaped(self, message: Message) -> Message:
        """The message with a break in each control token that it spells, so that it stays text.

        In a tool's result, the template's tags count too. A prompt may name those, as in "Reason in <think>".
        """
        return _broken(message, self._in_results if message["role"] == "tool" else self._in_others)

    def record(self, messages: Turns, tools: Tools, options: dict[str, Any] | None) -> Record:
        return Record(list(map(self.escaped, messages)), tools=_broken(tools, self._in_others), options=options)

    def encode(self, text: str, *, continues: bool) -> list[int]:
        first, *rest = text.split(_BREAK)
        parts = (tokenize_continuations if continues else tokenize)(self.tokenizer, [first])
        if not continues:
            parts = [with_processor_bos(self.tokenizer, parts[0], text)]
        return [
            token for ids in parts + (tokenize_continuations(self.tokenizer, rest) if rest else []) for token in ids
        ]


class Dialogue:
    """One episode's prompts and completions so far."""

    def __init__(self, form: DialogueFormat, options: dict[str, Any] | None = None) -> None:
        self.form, self.options, self._turns = form, options, list[_SampledTurn]()

    def prompt(self, messages: Turns, tools: Tools) -> RenderedPrompt:
        """Raises Drop if the template rejects the messages. An overlong prompt stays overlong, but may be clipped."""
        record = self.form.record(messages, tools, self.options)
        text = self.form.drafter.draft(record, Counter())[0].prompt
        for earlier in reversed(self._turns):
            if text.startswith(earlier.prompt.text) and (end := earlier.end_in(text)):
                return RenderedPrompt(record, text, earlier.ids + self.form.encode(text[end:], continues=True))
        return RenderedPrompt(record, text, self.form.encode(text, continues=False))

    def add(self, prompt: RenderedPrompt, completion: Sequence[int], message: Message | None) -> None:
        """Note a completion, without its stop token, and its message, unless that lacks some of its text."""
        self._turns.append(_SampledTurn(self.form, prompt, list(completion), message))


@dataclass
class _SampledTurn:
    form: DialogueFormat
    prompt: RenderedPrompt
    completion: list[int]
    message: Message | None

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids + self.completion

    def end_in(self, text: str) -> int | None:
        """Where the turn ends in a later prompt that has it: as it was written, or as the template writes it."""
        drafter, start = self.form.drafter, len(self.prompt.text)
        options = {"clean_up_tokenization_spaces": False}
        written = decode_continuation(drafter.tokenizer, self.prompt.ids, self.completion, **options)
        if written and text.startswith(written, start):
            return start + len(written)
        if self.message is None:
            return None
        with suppress(Drop, UserError):
            record = replace(self.prompt.record, completions=[[self.form.escaped(self.message)]])
            draft, endings = drafter.draft(record, Counter())[0], drafter.chats.endings
            stop = (endings.call if "tool_calls" in self.message else endings.answer).stop
            rendered = (draft.prompt + "".join(piece for piece, _ in draft.responses[0][-1].pieces)).rpartition(stop)[0]
            if len(rendered) >= start and text.startswith(rendered):
                return len(rendered)
        return None


def _first_letters(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(
        f"(?={'|'.join(re.escape(token) for token in sorted(tokens) if len(token) > 1) or '(?!)'}).", re.S
    )


def _broken(value: Any, first_letters: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_broken(key, first_letters): _broken(item, first_letters) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, first_letters) for item in value]
    return first_letters.sub(rf"\g<0>{_BREAK}", _UNUSABLE.sub("\ufffd", value)) if isinstance(value, str) else value

"""An interactive chat: encodes its turns as training would, and turns the model's completions into messages."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema import Data
from data.errors import Drop, UserError
from data.layouts.turns import REASONING_KEYS, turn
from data.records import Message, Record, Turns
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from data.tokens.encoder import Encoder
from data.tokens.reasoning import REASONING
from data.tokens.template import ANSWER, QUESTION
from data.tokens.tokenizer import Tokenizer, decode_continuation


@dataclass(frozen=True)
class PromptStyle:
    """How a prompt is formatted for a model."""

    form: str  # TEMPLATE, TRANSCRIPT or TEXT
    options: dict[str, Any] = field(default_factory=dict)  # chat template variables

    def applied_to(self, settings: Data) -> Data:
        return replace(settings, chat=self.form == TEMPLATE, template_options=self.options)


@dataclass
class ChatPrompt:
    """A question with the prompt tokens that the model gets for it."""

    ids: list[int]
    earlier: Turns  # the earlier exchanges that fit in the prompt
    question: str
    is_cut: bool


class Conversation:
    """One model's side of a chat. Plain text has no turns, so in that format each question stands alone.

    A prompt leaves `reserve` of the `settings.max_length` tokens for the completion.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Data, style: PromptStyle, reserve: int, stops: Sequence[int] = ()
    ) -> None:
        self.tokenizer, self.form = tokenizer, style.form
        self.context, self.room = settings.max_length, settings.max_length - reserve
        settings = replace(style.applied_to(settings), max_prompt_length=self.room, overlong="truncate")
        self._checker = Encoder(tokenizer, settings, stops=stops).drafter
        self._encoder = Encoder(tokenizer, replace(settings, control_tokens="keep"), reserve=reserve, stops=stops)
        self.system: Turns = []
        self.turns: Turns = []
        # What the model writes before its reasoning, between reasoning and answer, and before an answer alone.
        self._opening = self._between = self._lead = ""
        if self.form == TEMPLATE:
            self._lead = self._trained_text(turn("assistant", ANSWER))
            thinking = self._trained_text(turn("assistant", ANSWER) | {REASONING_KEYS[0]: REASONING})
            if REASONING in thinking:
                self._opening, self._between = (part.strip() for part in thinking.split(REASONING, 1))
        tags = self._opening + self._between + self._lead + "<think></think>"
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number for number, token in special.items() if token not in tags}
        self._tags = re.compile("|".join(re.escape(token) for token in special.values() if token in self._between))

    def set_system(self, text: str) -> None:
        """Set the system prompt, or remove it if `text` is empty. Raises Drop if the model cannot take it."""
        system = [turn("system", text)] if text else []
        if system and self.form == TEXT:
            raise Drop("plain text has no system prompt")
        self._checker.draft(Record([*system, *QUESTION]), Counter())
        self.system = system

    def ask(self, question: str) -> ChatPrompt:
        """The prompt for a question, without the oldest exchanges if needed. Raises Drop for an unusable question."""
        self._checker.draft(self._record([], question), Counter())  # only to check the user's text
        for start in range(0, len(self.turns) + 1, 2):
            (draft,) = self._encoder.draft(self._record(self.turns[start:], question), Counter())
            (example,) = self._encoder.encode([draft])
            if len(example.prompt) <= self.room:
                break
        example = self._encoder.fit(draft, example)
        return ChatPrompt(example.prompt, self.turns[start:], question, example.truncated)

    def text(self, asked: ChatPrompt, completion: Sequence[int]) -> str:
        """Decode a completion without its special tokens, except those that delimit reasoning."""
        shown = [token for token in completion if token not in self._hidden]
        before = () if self.form == TEMPLATE else asked.ids
        text = decode_continuation(self.tokenizer, before, shown, clean_up_tokenization_spaces=False)
        return text.removeprefix(" ") if self.form == TRANSCRIPT else text

    def add(self, asked: ChatPrompt, completion: str, *, finished: bool) -> None:
        """Add an exchange to the history."""
        if self.form != TEXT:
            self.turns = [*asked.earlier, turn("user", asked.question), self._as_turn(completion, finished)]

    def _record(self, earlier: Turns, question: str) -> Record:
        return Record(question if self.form == TEXT else [*self.system, *earlier, turn("user", question)])

    def _as_turn(self, completion: str, finished: bool) -> Message:
        """Parse a completion into a message, with the reasoning under its own key so that the template finds it."""
        reasoning, between, answer = completion.partition(self._between) if self._between else ("", "", "")
        is_open = completion.lstrip().startswith(self._opening) if self._opening else not finished
        if not between and not (reasoning and is_open):
            reasoning, answer = "", completion.removeprefix(self._lead)
        reasoning = self._tags.sub("", reasoning.strip().removeprefix(self._opening)).strip()
        answer = self._tags.sub("", answer.lstrip() if between else answer)
        return turn("assistant", answer) | ({REASONING_KEYS[0]: reasoning} if reasoning else {})

    def _trained_text(self, message: Message) -> str:
        """The text that training puts before this turn's answer."""
        try:
            (draft,) = self._encoder.draft(Record(QUESTION, [[message]]), Counter())
        except (Drop, UserError):  # a template that is unfit for training can still be used for chat
            return ""
        return "".join(text for text, _ in draft.responses[0][-1].pieces).partition(ANSWER)[0]

"""A conversation with a model: its turns as the tokens that training would give it, and its replies as turns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema import Data
from data.errors import Drop, UserError
from data.layouts.turns import THOUGHT_KEYS, turn
from data.records import Message, Record, Turns
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from data.tokens.encoder import Encoder
from data.tokens.template import ANSWER, QUESTION
from data.tokens.thoughts import THOUGHT
from data.tokens.tokenizer import Tokenizer, decode_continuation


@dataclass(frozen=True)
class PromptStyle:
    """How a question is put to a model."""

    form: str  # TEMPLATE, TRANSCRIPT or TEXT
    options: dict[str, Any] = field(default_factory=dict)  # for the template

    def applied_to(self, settings: Data) -> Data:
        return replace(settings, chat=self.form == TEMPLATE, template_options=self.options)


@dataclass
class Asked:
    """A question as the model gets it."""

    ids: list[int]
    earlier: Turns  # the exchanges that fit before it
    question: str
    is_cut: bool


class Conversation:
    """One model's side of a chat. Plain text has no turns, so there each question stands alone.

    A prompt leaves `reserve` of the `settings.max_length` tokens for the reply.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Data, style: PromptStyle, reserve: int, stops: Sequence[int] = ()
    ) -> None:
        self.tokenizer, self.form = tokenizer, style.form
        self.context, self.room = settings.max_length, settings.max_length - reserve
        settings = replace(style.applied_to(settings), max_prompt_length=self.room, overlong="truncate")
        self._of_user = Encoder(tokenizer, settings, stops=stops).drafter
        self._encoder = Encoder(tokenizer, replace(settings, control_tokens="keep"), reserve=reserve, stops=stops)
        self.system: Turns = []
        self.turns: Turns = []
        # What the model writes before its thought, between that and its answer, and before an answer without one.
        self._opening = self._between = self._lead = ""
        if self.form == TEMPLATE:
            self._lead = self._trained_text(turn("assistant", ANSWER))
            thinking = self._trained_text(turn("assistant", ANSWER) | {THOUGHT_KEYS[0]: THOUGHT})
            if THOUGHT in thinking:
                self._opening, self._between = (part.strip() for part in thinking.split(THOUGHT, 1))
        marks = self._opening + self._between + self._lead + "<think></think>"
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number for number, token in special.items() if token not in marks}
        self._marks = re.compile("|".join(re.escape(token) for token in special.values() if token in self._between))

    def set_system(self, text: str) -> None:
        """Set the system prompt, or remove it if `text` is empty. Raises Drop if the model cannot take it."""
        system = [turn("system", text)] if text else []
        if system and self.form == TEXT:
            raise Drop("plain text has no system prompt")
        self._of_user.draft(Record([*system, *QUESTION]), Counter())
        self.system = system

    def ask(self, question: str) -> Asked:
        """The prompt for a question, without the oldest exchanges if it would not fit. Raises Drop if there is none."""
        self._of_user.draft(self._record([], question), Counter())  # it checks the user's text
        for start in range(0, len(self.turns) + 1, 2):
            (draft,) = self._encoder.draft(self._record(self.turns[start:], question), Counter())
            (example,) = self._encoder.encode([draft])
            if len(example.prompt) <= self.room:
                break
        example = self._encoder.fit(draft, example)
        return Asked(example.prompt, self.turns[start:], question, example.truncated)

    def text(self, asked: Asked, reply: Sequence[int]) -> str:
        """A reply without its control tokens, but for those that mark a thought."""
        shown = [token for token in reply if token not in self._hidden]
        before = () if self.form == TEMPLATE else asked.ids
        text = decode_continuation(self.tokenizer, before, shown, clean_up_tokenization_spaces=False)
        return text.removeprefix(" ") if self.form == TRANSCRIPT else text

    def add(self, asked: Asked, reply: str, *, finished: bool) -> None:
        """Keep an exchange for the questions after it."""
        if self.form != TEXT:
            self.turns = [*asked.earlier, turn("user", asked.question), self._as_turn(reply, finished)]

    def _record(self, earlier: Turns, question: str) -> Record:
        return Record(question if self.form == TEXT else [*self.system, *earlier, turn("user", question)])

    def _as_turn(self, reply: str, finished: bool) -> Message:
        """The turn that training would have written as this reply, so that the template finds its thought."""
        thought, between, answer = reply.partition(self._between) if self._between else ("", "", "")
        is_open = reply.lstrip().startswith(self._opening) if self._opening else not finished
        if not between and not (thought and is_open):
            thought, answer = "", reply.removeprefix(self._lead)
        thought = self._marks.sub("", thought.strip().removeprefix(self._opening)).strip()
        answer = self._marks.sub("", answer.lstrip() if between else answer)
        return turn("assistant", answer) | ({THOUGHT_KEYS[0]: thought} if thought else {})

    def _trained_text(self, message: Message) -> str:
        """What training has a model write for this turn, up to its answer."""
        try:
            (draft,) = self._encoder.draft(Record(QUESTION, [[message]]), Counter())
        except (Drop, UserError):  # a template that cannot be trained with can still be talked through
            return ""
        return "".join(text for text, _ in draft.responses[0][-1].pieces).partition(ANSWER)[0]

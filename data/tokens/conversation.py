"""An interactive chat: encodes its turns as training would, and turns the model's completions into messages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema import Data
from data.errors import Drop
from data.layouts.turns import turn
from data.records import Record, Turns
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from data.tokens.encoder import Encoder
from data.tokens.replies import ReplyParser
from data.tokens.template import QUESTION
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
        self._parser = ReplyParser(self._encoder.drafter, is_chat=self.form == TEMPLATE)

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
        shown = self._parser.shown(completion)
        before = () if self.form == TEMPLATE else asked.ids
        text = decode_continuation(self.tokenizer, before, shown, clean_up_tokenization_spaces=False)
        return text.removeprefix(" ") if self.form == TRANSCRIPT else text

    def add(self, asked: ChatPrompt, completion: str, *, finished: bool) -> None:
        """Add an exchange to the history."""
        if self.form != TEXT:
            self.turns = [
                *asked.earlier,
                turn("user", asked.question),
                self._parser.message(completion, finished=finished),
            ]

    def _record(self, earlier: Turns, question: str) -> Record:
        return Record(question if self.form == TEXT else [*self.system, *earlier, turn("user", question)])

"""The tokenizer and settings that turn records into tokens, shared by training, sampling and rewards."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from conf.schema import Data
from data.tokens.encoder import Encoder
from data.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Rendering:
    tokenizer: Tokenizer
    settings: Data
    stops: tuple[int, ...] = ()  # the model's own stop tokens
    today: date | None = None  # the date that a template may print

    def encoder(self, keep: str = "end", reserve: int = 0) -> Encoder:
        return Encoder(self.tokenizer, self.settings, keep, reserve, self.stops, self.today)

    def with_settings(self, **changes: Any) -> "Rendering":
        return replace(self, settings=replace(self.settings, **changes))

    def for_model(self, tokenizer: Tokenizer, stops: tuple[int, ...]) -> "Rendering":
        """This rendering for another model, whose stop tokens are its own plus those of ours that it has."""
        known = tokenizer.get_vocab()
        spelled = {number: token for token, number in self.tokenizer.get_vocab().items() if token in known}
        shared = [known[spelled[stop]] for stop in self.stops if stop in spelled]
        return replace(self, tokenizer=tokenizer, stops=tuple(dict.fromkeys([*shared, *stops])))

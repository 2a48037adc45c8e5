"""Rewards that are Python functions: a user's own, written for preftune or for TRL, and the bundled one."""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from data.episodes import Episode
from data.errors import UserError, excerpt
from data.layouts.turns import turn
from data.records import Content

_OF_THE_RUN = ("trainer_state", "log_metric", "log_extra")
_OF_TRL = ("prompts", "completions", "completion_ids", *_OF_THE_RUN)


def brevity(prompts: list[Content], replies: list[str]) -> list[float]:
    """The bundled reward: 1 for one word, a half for 11, and so on down. An empty reply gets 0."""
    word_counts = [len(reply.split()) for reply in replies]
    return [10 / (9 + words) if words else 0.0 for words in word_counts]


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names of transformers' class. None stands for what is not known."""

    global_step: int = 0
    max_steps: int | None = None
    epoch: float | None = None
    is_world_process_zero: bool = True


class Hooks:
    """What functions are told of the run while they score a batch, and what they log."""

    def __init__(self) -> None:
        self.columns: list[str] = []  # all that any row of the run has
        self.begin(TrainerState())

    def begin(self, state: TrainerState) -> None:
        self.trainer_state = state
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extra: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extra[str(column)].extend(as_json(list(values)))


def as_json(value: Any) -> Any:
    """A copy of a value that JSON can hold, with None for NaN and the infinities."""

    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.loads(json.dumps(value, default=plain, skipkeys=True), parse_constant=lambda name: None)


class FunctionTerm:
    """Calls a function with what its parameters name: `replies` as strings, TRL's keywords, and the rows' columns.

    One that names neither `replies` nor `completions` gets the prompts and the replies in its first two places.
    Each reply comes with copies of its own, so whatever the function does to one reaches nothing else.
    """

    def __init__(self, function: Callable[..., Any], hooks: Hooks) -> None:
        self.function, self.hooks = function, hooks
        parameters = list(inspect.signature(function).parameters.values())
        kinds = {p.kind for p in parameters}
        self.takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.places = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names_reply = self.named.keys() & {"replies", "completions"} or set(self.places[:2]) & set(_OF_TRL[1:])
        has_two = len(self.places) > 1 or (inspect.Parameter.VAR_POSITIONAL in kinds and not self.takes_all)
        self.by_place = has_two and not names_reply

    def require(self, columns: Sequence[str]) -> None:
        """Refuse a parameter that would get no value from rows with these columns, or not the one that it names."""
        for name, source in zip(self.places, ("prompts", "replies") if self.by_place else (), strict=False):
            if name != source and name in (*columns, "prompts"):
                raise UserError(
                    f"it has no parameter `replies`, so by its place {name!r} would get the {source}. "
                    "Name the parameter for the replies `replies`; the others then get what they name."
                )
        for name, source in self._sources(columns).items():
            if source == name and name not in (*columns, "replies", *_OF_TRL):
                raise UserError(
                    f"it takes {name!r}, and the data has no {name!r}, only {excerpt(list(columns), 200)}. "
                    "Add that column, give the parameter a default, or name it `prompts`, `replies` or `completions`."
                )

    def __call__(self, replies: Sequence[Episode]) -> Any:
        columns = list(dict.fromkeys([*(name for reply in replies for name in reply.row.columns), *self.hooks.columns]))
        self.require(columns)
        given = {name: self._value(source, replies) for name, source in self._sources(columns).items()}
        if self.takes_all:
            more = {name: _column(name, replies) for name in columns}
            if not self.by_place and "replies" not in self.named:
                more |= {name: self._value(name, replies) for name in _OF_TRL}
            given = more | given
        if self.by_place:
            others = {name: value for name, value in given.items() if name not in self.places[:2]}
            return self.function(self._value("prompts", replies), self._value("replies", replies), **others)
        is_plain = self.places[1:2] == ["replies"]  # a decorator's wrapper may take only *args
        only = [name for name, p in self.named.items() if p.kind == p.POSITIONAL_ONLY]
        placed = [name for at, name in enumerate(self.places) if (is_plain and at < 2) or name in only]
        return self.function(*[given.pop(name) for name in placed if name in given], **given)

    def _sources(self, columns: Sequence[str]) -> dict[str, str]:
        """For each parameter that is to get a value, the keyword or the column that gives it."""
        known = {*columns, "replies", *_OF_TRL}
        sources = {name: name for name, p in self.named.items() if name in known or p.default is p.empty}
        if self.by_place:
            return sources | dict(zip(self.places, ("prompts", "replies"), strict=False))
        if self.places[1:2] in (["replies"], ["completions"]) and self.places[0] not in known:
            sources[self.places[0]] = "prompts"
        return sources

    def _value(self, name: str, replies: Sequence[Episode]) -> Any:
        match name:
            case "prompts":
                return [deepcopy(reply.row.record.prompt) for reply in replies]
            case "replies":
                return [reply.text for reply in replies]
            case "completions":
                return [
                    r.text if isinstance(r.row.record.prompt, str) else [turn("assistant", r.text)] for r in replies
                ]
            case "completion_ids":
                return [list(reply.completion_ids) for reply in replies]
        return getattr(self.hooks, name) if name in _OF_THE_RUN else _column(name, replies)


def _column(name: str, replies: Sequence[Episode]) -> list[Any]:
    return [deepcopy(reply.row.columns.get(name)) for reply in replies]

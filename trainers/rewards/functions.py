"""Reward terms that are Python functions, with preftune's signature or TRL's, and the bundled `brevity` reward."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from data.episodes import Episode, Trace
from data.errors import UserError, excerpt
from data.image_store import opened
from data.layouts.turns import turn
from data.records import Content, jsonable

_RUN_KEYWORDS = ("trainer_state", "log_metric", "log_extra")
_TRL_KEYWORDS = ("prompts", "completions", "completion_ids", *_RUN_KEYWORDS)


def brevity(prompts: list[Content], replies: list[str]) -> list[float]:
    """10 / (9 + words): 1 for one word, 0.5 for 11 words, and so on. An empty completion gets 0."""
    word_counts = [len(text.split()) for text in replies]
    return [10 / (9 + words) if words else 0.0 for words in word_counts]


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, with the field names of transformers' TrainerState. None means unknown."""

    global_step: int = 0
    max_steps: int | None = None
    epoch: float | None = None
    is_world_process_zero: bool = True


class Hooks:
    """The run's state that reward functions get while they score a batch, and the values that they log."""

    def __init__(self) -> None:
        self.columns: list[str] = []  # every column that any row of the run has
        self.environment_of: Callable[[Trace | None], Any] | None = None  # if the run has an environment
        self.begin(TrainerState())

    @property
    def keywords(self) -> tuple[str, ...]:
        """The arguments that a function gets by TRL's names."""
        return (*_TRL_KEYWORDS, "environments") if self.environment_of else _TRL_KEYWORDS

    def begin(self, state: TrainerState) -> None:
        self.trainer_state = state
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extra: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extra[str(column)].extend(jsonable(list(values)))


class FunctionTerm:
    """Calls a function with the arguments that its parameters name: `replies`, TRL's keywords, and the rows' columns.

    A function that names neither `replies` nor `completions` gets the prompts and the completions' texts as its first
    two arguments. Each episode's values are copies, so the function cannot change the run's data.
    """

    def __init__(self, function: Callable[..., Any], hooks: Hooks) -> None:
        self.function, self.hooks = function, hooks
        parameters = list(inspect.signature(function).parameters.values())
        kinds = {p.kind for p in parameters}
        self.has_var_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        by_name = self.named.keys() & {"replies", "completions"} or set(self.positional[:2]) & set(hooks.keywords[1:])
        takes_two = len(self.positional) > 1 or (inspect.Parameter.VAR_POSITIONAL in kinds and not self.has_var_keyword)
        self.by_position = takes_two and not by_name

    def require(self, columns: Sequence[str]) -> None:
        """Reject a parameter that would get no value from these columns, or a value other than the one it names."""
        for name, source in zip(self.positional, ("prompts", "replies") if self.by_position else (), strict=False):
            if name != source and name in (*columns, "prompts"):
                raise UserError(
                    f"it has no parameter `replies`, so by position {name!r} would get the {source}. "
                    "Name the parameter for the completions' texts `replies`; the others then get what they name."
                )
        for name, source in self._sources(columns).items():
            if source == name and name not in (*columns, "replies", *self.hooks.keywords):
                raise UserError(
                    f"it takes {name!r}, and the data has no {name!r}, only {excerpt(list(columns), 200)}. "
                    "Add that column, give the parameter a default, or name it `prompts`, `replies` or `completions`."
                )

    def __call__(self, episodes: Sequence[Episode]) -> Any:
        columns = list(dict.fromkeys([*(name for e in episodes for name in e.row.columns), *self.hooks.columns]))
        self.require(columns)
        arguments = {name: self._value(source, episodes) for name, source in self._sources(columns).items()}
        if self.has_var_keyword:
            keywords = {name: _column(name, episodes) for name in columns}
            if not self.by_position and "replies" not in self.named:
                keywords |= {name: self._value(name, episodes) for name in self.hooks.keywords}
            arguments = keywords | arguments
        if self.by_position:
            others = {name: value for name, value in arguments.items() if name not in self.positional[:2]}
            return self.function(self._value("prompts", episodes), self._value("replies", episodes), **others)
        # (prompts, replies) are passed by position, since a decorator's wrapper may take only *args.
        pair = self.positional[:2] if self.positional[1:2] == ["replies"] else []
        leading = [name for name, p in self.named.items() if name in pair or p.kind == p.POSITIONAL_ONLY]
        return self.function(*[arguments.pop(name) for name in leading if name in arguments], **arguments)

    def _sources(self, columns: Sequence[str]) -> dict[str, str]:
        """For each parameter that gets a value, the keyword or the column that provides the value."""
        known = {*columns, "replies", *self.hooks.keywords}
        sources = {name: name for name, p in self.named.items() if name in known or p.default is p.empty}
        if self.by_position:
            return sources | dict(zip(self.positional, ("prompts", "replies"), strict=False))
        if self.positional[1:2] in (["replies"], ["completions"]) and self.positional[0] not in known:
            sources[self.positional[0]] = "prompts"
        return sources

    def _value(self, name: str, episodes: Sequence[Episode]) -> Any:
        match name:
            case "prompts":
                return [deepcopy(episode.prompt) for episode in episodes]
            case "replies":
                return [episode.text for episode in episodes]
            case "completions":
                return list(map(_completion, episodes))
            case "environments" if self.hooks.environment_of:
                return [self.hooks.environment_of(episode.trace) for episode in episodes]
            case "completion_ids":
                return [list(episode.completion_ids) for episode in episodes]
        return getattr(self.hooks, name) if name in _RUN_KEYWORDS else _column(name, episodes)


def _completion(episode: Episode) -> Content:
    if trace := episode.trace:
        return deepcopy(trace.completion)
    return episode.text if isinstance(episode.prompt, str) else [turn("assistant", episode.text)]


def _column(name: str, episodes: Sequence[Episode]) -> list[Any]:
    return [opened(deepcopy(episode.row.columns.get(name))) for episode in episodes]

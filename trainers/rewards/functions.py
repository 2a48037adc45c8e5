"""Rewards that are Python functions: a user's own, written for preftune or for TRL, and the bundled one."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from data.errors import first_line
from data.layouts.turns import turn
from data.records import Content
from trainers.rewards.terms import Reply, column_of

log = logging.getLogger("preftune")

_OF_THE_REPLY = {"completions", "completion_ids"}
_OF_THE_RUN = {"trainer_state", "log_metric", "log_extra"}
_Call = Callable[[Sequence[Reply]], Any]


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
        self.extra[str(column)].extend(values)


class FunctionTerm:
    """Calls a function as its signature asks: with (prompts, replies) in their places, or with TRL's keywords.

    A signature that suits both gets TRL's call `for_grpo`, and elsewhere what it got in the first release.
    Each reply comes with copies of its own, so whatever the function does to one reaches nothing else.
    """

    def __init__(self, function: Callable[..., Any], hooks: Hooks, for_grpo: bool) -> None:
        self.function, self.hooks, self.for_grpo = function, hooks, for_grpo
        parameters = list(inspect.signature(function).parameters.values())
        kinds = {p.kind for p in parameters}
        self.takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        self.takes_more_places = inspect.Parameter.VAR_POSITIONAL in kinds
        self.places = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:2]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.named = {p.name for p in named}
        self.required = [p.name for p in named if p.default is p.empty]
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._worked: _Call | None = None  # for a signature that suits both forms
        self._absent: set[str] = set()  # columns that have been warned of

    def __call__(self, replies: Sequence[Reply]) -> Any:
        if self._is_for_trl({*_present(replies), *self.hooks.columns}):
            return self._by_keyword(replies)
        if self.takes_all and self.places[1:] in ([], ["completions"]):
            return self._either_way(replies)
        for name in set(self.required) - {*self.places, "completion_ids", *_OF_THE_RUN}:
            column_of(replies, name, "Add the column, or give the parameter a default.")
        return self._by_place(replies)

    def _is_for_trl(self, columns: set[str]) -> bool:
        """Whether the signature rules out that its first two parameters are the prompts and the replies' texts."""
        first, second = (*self.places, "", "")[:2]
        if not second and not self.takes_more_places:
            return self.takes_all or not self.named.isdisjoint(_OF_THE_REPLY)
        if second == "completions":
            names_more = (self.named & {"completion_ids", *_OF_THE_RUN}) - columns
            takes_first = self.for_grpo and "prompts" in self.named if first == "prompts" else first in columns
            return bool(names_more) or self.is_async or (self.takes_all and takes_first)
        return first in _OF_THE_REPLY or second == "completion_ids" or "completions" in set(self.required) - columns

    def _either_way(self, replies: Sequence[Reply]) -> Any:
        """Call a function that may be written for either in the mode's form, unless its first call objects to that."""
        if self._worked:
            return self._worked(replies)
        first: _Call = self._by_place
        second: _Call = self._by_keyword
        given = "strings"
        if self.for_grpo and not self.places:  # a wrapper, which hides the signature
            first, second, given = second, first, "TRL's keywords"
        try:
            values = first(replies)
            values, self._worked = list(values) if isinstance(values, Iterator) else values, first
        except (TypeError, AssertionError, AttributeError, LookupError) as refusal:
            self.hooks.extra.clear()
            try:
                values, self._worked = second(replies), second
            except Exception as error:
                error.add_note(f"Given {given}, it raised {type(refusal).__name__}: {first_line(refusal)}.")
                raise
        return values

    def _by_place(self, replies: Sequence[Reply]) -> Any:
        """The call as (prompts, replies, ...), with those of TRL's keywords that it names and no column has."""
        present = _present(replies)

        def call(names: Iterable[str]) -> Any:
            more = {name: value for name, value in self._more(replies).items() if name in self.named - set(present)}
            given = self._columns(replies, names, set(self.places)) | more
            return self.function([deepcopy(r.record.prompt) for r in replies], [r.text for r in replies], **given)

        every = [*present, *self.hooks.columns]
        if self.for_grpo or self.is_async:
            return call(every)
        try:  # a function of the first release may tell rows apart by the columns that it is given
            values = call(present)
            return list(values) if isinstance(values, Iterator) else values
        except KeyError as error:
            if not any(error.args == (name,) and name not in present for name in every):
                raise
        return call(every)

    def _by_keyword(self, replies: Sequence[Reply]) -> Any:
        """The call that TRL's GRPOTrainer makes, less the keywords that the function does not take."""
        given = self._more(replies) | {
            "prompts": [deepcopy(reply.record.prompt) for reply in replies],
            "completions": [
                r.text if isinstance(r.record.prompt, str) else [turn("assistant", r.text)] for r in replies
            ],
        }
        taken = {name: value for name, value in given.items() if self.takes_all or name in self.named}
        columns = self._columns(replies, [*_present(replies), *self.hooks.columns], set(given))
        return self.function(**columns | taken)

    def _more(self, replies: Sequence[Reply]) -> dict[str, Any]:
        ids = [list(reply.ids) for reply in replies]
        return {"completion_ids": ids} | {name: getattr(self.hooks, name) for name in sorted(_OF_THE_RUN)}

    def _columns(self, replies: Sequence[Reply], names: Iterable[str], taken: set[str]) -> dict[str, list[Any]]:
        """Those of these columns that the function names or `**` takes, with None for a row that lacks one."""
        present = dict.fromkeys(names)
        absent = set(self.required) - {*present, *taken, "completion_ids", *_OF_THE_RUN}
        for name in sorted(absent - self._absent):
            log.warning(f"A reward takes the column {name!r}, and gets None: the rows have only {list(present)}.")
        self._absent |= absent
        wanted = [name for name in (*present, *absent) if name not in taken and (self.takes_all or name in self.named)]
        return {name: [deepcopy(reply.columns.get(name)) for reply in replies] for name in wanted}


def _present(replies: Sequence[Reply]) -> list[str]:
    return list(dict.fromkeys(name for reply in replies for name in reply.columns))

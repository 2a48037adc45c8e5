"""Rewards: the terms that the config names, called, checked, weighted and summed."""

import inspect
import math
import traceback
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from conf.schema import Reward, Term
from data.corpus.rendering import Rendering
from data.episodes import Episode
from data.errors import Drop, Halted, UserError, excerpt, first_line
from trainers.models.files import ModelFiles
from trainers.rewards.answers import KnownAnswer
from trainers.rewards.classifier import Classifier
from trainers.rewards.equality import MathEquality
from trainers.rewards.exact import is_exact
from trainers.rewards.functions import FunctionTerm, Hooks, TrainerState
from trainers.rewards.judge import Judge
from trainers.rewards.judge_server import JudgeServer
from trainers.rewards.reasoning import reasoning_of
from trainers.rewards.terms import Grade, RewardTerm, Skipped
from trainers.rewards.waiting import wait_for
from trainers.runtime.plugins import import_function
from trainers.runtime.process_state import preserve_process_state

_LARGEST = 1e15  # of a weighted term. Beyond it, the square of a gradient overflows.


class Rewards:
    """Scores replies with the configured terms. Making it checks them; it loads no weights, and asks no server."""

    def __init__(
        self,
        config: Reward,
        rendering: Rendering,
        device: torch.device,
        dtype: torch.dtype,
        trust_remote_code: bool,
        cache: Path,
    ) -> None:
        def make_term(name: str, term: Term) -> RewardTerm:
            if term.path:
                files = ModelFiles(term.path, f"reward.terms.{name}.path", term.revision, trust_remote_code)
                return Classifier(files, term.label, device, dtype, rendering)
            if term.function:
                return FunctionTerm(import_function(term.function, f"reward.terms.{name}.function"), self._hooks)
            if term.url:
                return Judge(JudgeServer(config, name, cache), str(term.rubric))
            is_equal = MathEquality() if term.equality == "math" else is_exact
            return KnownAnswer(str(term.column), is_equal, reasoning_of(rendering.tokenizer))

        self.config, self._hooks = config, Hooks()
        self.terms = {name: make_term(name, term) for name, term in config.terms.items()}
        self.judges = {name: term for name, term in self.terms.items() if isinstance(term, Judge)}
        # For the functions' `trainer_state`. The task sets those that it knows.
        self.max_steps: int | None = None
        self.steps_per_epoch: int | None = None

    def expect_columns(self, names: Iterable[str]) -> None:
        """Tell the functions which columns the run's rows have, and refuse one that takes another."""
        functions = {name: term for name, term in self.terms.items() if isinstance(term, FunctionTerm)}
        self._hooks.columns = list(dict.fromkeys(names)) if functions else []
        for name, term in functions.items():
            with _blamed(name, term):
                term.require(self._hooks.columns)

    def __call__(
        self, replies: Sequence[Episode], step: int = 0, is_main: bool = True
    ) -> tuple[list[Grade], dict[str, list[float]]]:
        """Each reply's grade after `step` optimizer steps, and the values that functions gave to `log_metric`."""
        epoch = step / self.steps_per_epoch if self.steps_per_epoch else None
        self._hooks.begin(TrainerState(step, self.max_steps, epoch, is_main))
        returned = self._call_terms(replies) if replies else {}
        grades = [Grade() for _ in replies]
        for name in returned:
            for grade, value in zip(grades, self._checked(name, returned[name], replies), strict=True):
                if isinstance(value, Skipped):
                    grade.skipped[name] = value.reason
                else:
                    grade.terms[name] = value
        for grade, reply in zip(grades, replies, strict=True):
            grade.reward = self._total(grade, reply)
        self._add_extra(grades)
        return grades, dict(self._hooks.metrics)

    def _checked(self, name: str, returned: Any, replies: Sequence[Episode]) -> list[float | Skipped]:
        """A term's values, refusing anything but a number of a usable size, None or NaN for each reply."""

        def failure(problem: str) -> UserError:
            return UserError(f"The reward {name} returned {problem}")

        with _blamed(name, self.terms[name]):  # its objects run its code as they are read
            values = _values(returned)
            shown = excerpt(returned) if values is None else ""
        if values is None:
            raise failure(f"{shown}. Return a list with one number for each reply, or None in its place.")
        if len(values) != len(replies):
            raise failure(f"{len(values)} values for {len(replies)} replies. Return one for each.")
        largest = _LARGEST / max(1, abs(self.config.terms[name].weight))
        for value, reply in zip(values, replies, strict=True):
            if isinstance(value, float) and abs(value) > largest:
                raise failure(f"{value:g} for the reply {excerpt(reply.text)}. Return numbers within ±{largest:g}.")
        return values

    def _total(self, grade: Grade, reply: Episode) -> float | None:
        config = self.config
        # If a judge or a classifier has failed, the sum of the other terms would punish the completion for that.
        failed = [name for name in grade.skipped if isinstance(self.terms[name], Judge | Classifier)]
        if not grade.terms or any(config.terms[name].weight for name in failed):
            return None
        penalty = config.length_penalty * len(reply.completion_ids)
        if not reply.finished:
            penalty += config.unfinished_penalty
        return sum(config.terms[name].weight * value for name, value in grade.terms.items()) - penalty

    def _call_terms(self, replies: Sequence[Episode]) -> dict[str, Any]:
        """What each term returns. The plain ones run in turn, and then all that are `async` together."""
        returned = {}
        try:
            for name, term in self.terms.items():
                with _blamed(name, term), preserve_process_state():
                    returned[name] = _listed(term(replies))
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, returned.values()):
                coroutine.close()
            raise
        pending = [name for name, values in returned.items() if inspect.isawaitable(values)]
        with preserve_process_state():
            awaited = wait_for(*(_awaited(name, self.terms[name], returned[name]) for name in pending))
        return returned | dict(zip(pending, awaited, strict=True))

    def _add_extra(self, grades: list[Grade]) -> None:
        """Give each reply its values from `log_extra`. Of several functions that log one column, the last counts."""
        for column, values in self._hooks.extra.items():
            if not values or len(values) % len(grades):
                raise UserError(
                    f"A reward gave log_extra {len(values)} values of {column!r} for {len(grades)} replies. "
                    "Give one for each."
                )
            for grade, value in zip(grades, values[-len(grades) :], strict=True):
                grade.extra[column] = value


def _listed(returned: Any) -> Any:
    return list(returned) if isinstance(returned, Iterator) else returned


async def _awaited(name: str, term: RewardTerm, pending: Awaitable[Any]) -> Any:
    with _blamed(name, term):
        return _listed(await pending)


@contextmanager
def _blamed(name: str, term: RewardTerm) -> Iterator[None]:
    """Turn whatever a term raises into an error that names it. sys.exit() would end the run as a success."""
    try:
        yield
    except Halted:
        raise
    except (UserError, Drop) as error:
        raise UserError(f"The reward {name} failed: {error}") from None
    except BaseException as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) and not isinstance(term, FunctionTerm):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} ({place.filename}, line {place.lineno}): {first_line(error)}."
        notes = getattr(error, "__notes__", [])
        raise UserError(" ".join([f"The reward {name} raised", cause, *notes, "Fix it."])) from error


def _values(returned: Any) -> list[float | Skipped] | None:
    """What a term returned as a list of values, or None if it is no such thing."""
    if isinstance(returned, str | bytes | dict | set):  # its characters or its keys might pass for numbers
        return None
    try:
        return list(map(_value, returned))
    except (TypeError, ValueError):
        return None


def _value(value: Any) -> float | Skipped:
    if value is None:
        return Skipped("returned None")
    if isinstance(value, Skipped):
        return value
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    return Skipped("returned nan") if math.isnan(number) else number

"""Rewards: the terms that the config names, called, checked, weighted and summed."""

import inspect
import json
import math
import traceback
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from conf.schema import Reward, Term
from data.corpus.rendering import Rendering
from data.errors import Drop, Halted, UserError, excerpt, first_line
from trainers.models.files import ModelFiles
from trainers.rewards.classifier import Classifier
from trainers.rewards.equality import MathEquality
from trainers.rewards.exact import exact_term
from trainers.rewards.functions import FunctionTerm, Hooks, TrainerState
from trainers.rewards.judge import Judge
from trainers.rewards.judge_server import JudgeServer
from trainers.rewards.terms import Grade, Reply, RewardTerm, Skipped
from trainers.rewards.waiting import wait_for
from trainers.runtime.plugins import import_function


class Rewards:
    """Scores replies with the configured terms. Making it checks them; it loads no weights, and asks no server.

    `for_grpo` is that of `FunctionTerm`.
    """

    def __init__(
        self,
        config: Reward,
        rendering: Rendering,
        device: torch.device,
        dtype: torch.dtype,
        trust_remote_code: bool,
        cache: Path,
        for_grpo: bool = False,
    ) -> None:
        def make_term(name: str, term: Term) -> RewardTerm:
            if term.path:
                files = ModelFiles(term.path, f"reward.terms.{name}.path", term.revision, trust_remote_code)
                return Classifier(files, term.label, device, dtype, rendering)
            if term.function:
                function = import_function(term.function, f"reward.terms.{name}.function")
                return FunctionTerm(function, self._hooks, for_grpo)
            if term.url:
                own = config.timeout, term.api_key_env, term.reasoning_effort
                server = JudgeServer(term.url, str(term.model), config.prefix(name), config.concurrency, cache, *own)
                return Judge(server, str(term.rubric))
            return (MathEquality if term.equality == "math" else exact_term)(str(term.column))

        self.config, self._hooks = config, Hooks()
        self.terms = {name: make_term(name, term) for name, term in config.terms.items()}
        self.judges = {name: term for name, term in self.terms.items() if isinstance(term, Judge)}
        # For the functions' `trainer_state`. The task sets those that it knows.
        self.max_steps: int | None = None
        self.steps_per_epoch: int | None = None

    def expect_columns(self, names: Iterable[str]) -> None:
        """Tell the functions which columns the run's rows have. Without a function, `names` is not read."""
        if any(isinstance(term, FunctionTerm) for term in self.terms.values()):
            self._hooks.columns = list(dict.fromkeys(names))

    def __call__(
        self, replies: Sequence[Reply], step: int = 0, is_main: bool = True
    ) -> tuple[list[Grade], dict[str, list[float]]]:
        """Each reply's grade after `step` optimizer steps, and the values that functions gave to `log_metric`."""
        epoch = step / self.steps_per_epoch if self.steps_per_epoch else None
        self._hooks.begin(TrainerState(step, self.max_steps, epoch, is_main))
        returned = self._call_terms(replies) if replies else {}
        grades = [Grade() for _ in replies]
        for name in returned:
            for grade, value in zip(grades, _checked(name, returned[name], replies), strict=True):
                if isinstance(value, Skipped):
                    grade.skipped[name] = value.reason
                else:
                    grade.terms[name] = value
        for grade, reply in zip(grades, replies, strict=True):
            grade.reward = self._total(grade.terms, reply) if grade.terms else None
        self._add_extra(grades)
        return grades, dict(self._hooks.metrics)

    def _total(self, terms: dict[str, float], reply: Reply) -> float:
        config = self.config
        penalty = config.length_penalty * len(reply.ids)
        if not reply.finished:
            penalty += config.unfinished_penalty
        return sum(config.terms[name].weight * value for name, value in terms.items()) - penalty

    def _call_terms(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """What each term returns. The plain ones run in turn, and then all that are `async` together."""
        returned = {}
        try:
            for name, term in self.terms.items():
                with _blamed(name):
                    returned[name] = _listed(term(replies))
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, returned.values()):
                coroutine.close()
            raise
        pending = {name: _awaited(name, values) for name, values in returned.items() if inspect.isawaitable(values)}
        return returned | dict(zip(pending, wait_for(*pending.values()), strict=True))

    def _add_extra(self, grades: list[Grade]) -> None:
        """Give each reply its values from `log_extra`. Of several functions that log one column, the last counts."""
        for column, values in self._hooks.extra.items():
            if not values or len(values) % len(grades):
                raise UserError(
                    f"A reward gave log_extra {len(values)} values of {column!r} for {len(grades)} replies. "
                    "Give one for each."
                )
            for grade, value in zip(grades, values[-len(grades) :], strict=True):
                grade.extra[column] = json.loads(json.dumps(value, default=_plain, skipkeys=True))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _listed(returned: Any) -> Any:
    return list(returned) if isinstance(returned, Iterator) else returned


async def _awaited(name: str, pending: Awaitable[Any]) -> Any:
    with _blamed(name):
        return _listed(await pending)


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    """Turn what a term raises into an error that names it."""
    try:
        yield
    except (Halted, MemoryError, torch.OutOfMemoryError):
        raise
    except (UserError, Drop) as error:
        raise UserError(f"The reward {name} failed: {error}") from None
    except (Exception, SystemExit) as error:  # sys.exit() would end the run as a success
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} ({place.filename}, line {place.lineno}): {first_line(error)}."
        notes = getattr(error, "__notes__", [])
        raise UserError(" ".join([f"The reward {name} raised", cause, *notes, "Mend it."])) from error


def _checked(name: str, returned: Any, replies: Sequence[Reply]) -> list[float | Skipped]:
    """A term's values, refusing anything but a finite number, None or NaN for each reply."""

    def failure(problem: str) -> UserError:
        return UserError(f"The reward {name} returned {problem}")

    try:
        if isinstance(returned, str | dict):  # its characters or its keys might pass for numbers
            raise TypeError
        values = list(map(_value, returned))
    except (TypeError, ValueError):
        raise failure(
            f"{excerpt(returned)}. Return a list with one number for each reply, or None in its place."
        ) from None
    if len(values) != len(replies):
        raise failure(f"{len(values)} values for {len(replies)} replies. Return one for each.")
    for value, reply in zip(values, replies, strict=True):
        if value in (math.inf, -math.inf):
            raise failure(f"{value} for the reply {excerpt(reply.text)}. Return finite numbers.")
    return values


def _value(value: Any) -> float | Skipped:
    if value is None:
        return Skipped("returned None")
    if isinstance(value, Skipped):
        return value
    return Skipped("returned nan") if math.isnan(float(value)) else float(value)

"""Calls the configured reward terms, validates their values, and computes the weighted sum."""

import inspect
import math
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from conf.schema import Reward, Term
from data.corpus.rendering import Rendering
from data.episodes import Episode, Trace
from data.errors import Drop, Halted, UserError, excerpt, first_line
from data.tokens.completion_text import markers_of
from trainers.models.files import ModelFiles
from trainers.rewards.answers import KnownAnswer
from trainers.rewards.classifier import Classifier
from trainers.rewards.equality import MathEquality
from trainers.rewards.exact import is_exact
from trainers.rewards.functions import FunctionTerm, Hooks, TrainerState
from trainers.rewards.judge import Judge
from trainers.rewards.judge_server import JudgeServer
from trainers.rewards.terms import Grade, RewardTerm, Skipped
from trainers.runtime.event_loop import wait_for
from trainers.runtime.memory import is_out_of_memory
from trainers.runtime.plugins import import_function
from trainers.runtime.process_state import preserve_process_state

_MAX_REWARD = 1e15  # for a weighted term. Above this, the square of a gradient overflows.


class Rewards:
    """Scores episodes. The constructor validates the terms, without loading weights or contacting a server.

    `own_terms` are those that an agent's episodes bring with them. `environment_of` gives an episode's environment.
    """

    def __init__(
        self,
        config: Reward,
        rendering: Rendering,
        device: torch.device,
        dtype: torch.dtype,
        trust_remote_code: bool,
        cache: Path,
        plain_base: bool = False,
        own_terms: Sequence[str] = (),
        environment_of: Callable[[Trace | None], Any] | None = None,
    ) -> None:
        def make_term(name: str, term: Term) -> RewardTerm:
            if term.path:
                files = ModelFiles(term.path, f"reward.terms.{name}.path", term.revision, trust_remote_code)
                return Classifier(files, term.label, device, dtype, rendering, plain_base)
            if term.function:
                return FunctionTerm(import_function(term.function, f"reward.terms.{name}.function"), self._hooks)
            if term.url:
                return Judge(JudgeServer(config, name, cache), str(term.rubric))
            is_equal = MathEquality() if term.equality == "math" else is_exact
            return KnownAnswer(str(term.column), is_equal, markers_of(rendering.tokenizer))

        self.config, self._hooks = config, Hooks()
        self._hooks.environment_of = environment_of
        if taken := config.terms.keys() & set(own_terms):
            raise UserError(f"The agent gives a reward named {min(taken)}, and so does reward.terms. Rename that term.")
        self.terms = {name: make_term(name, term) for name, term in config.terms.items()}
        self.terms |= {name: partial(_own_rewards, name) for name in own_terms}
        self._weights = dict.fromkeys(own_terms, 1.0) | {name: term.weight for name, term in config.terms.items()}
        self.judges = {name: term for name, term in self.terms.items() if isinstance(term, Judge)}
        # For the `trainer_state` that reward functions get. The algorithm sets those that it knows.
        self.max_steps: int | None = None
        self.steps_per_epoch: int | None = None

    def expect_columns(self, names: Iterable[str]) -> None:
        """Record the columns that the run's rows have, and reject a function that needs any other."""
        functions = {name: term for name, term in self.terms.items() if isinstance(term, FunctionTerm)}
        self._hooks.columns = list(dict.fromkeys(names)) if functions else []
        for name, term in functions.items():
            with _errors_named(name, term):
                term.require(self._hooks.columns)

    def keep_on_device(self, keep: bool) -> None:
        """Whether to leave the reward models on the device between their uses."""
        for term in self.terms.values():
            if isinstance(term, Classifier):
                term.keep_on_device(keep)

    def __call__(
        self, episodes: Sequence[Episode], step: int = 0, is_main: bool = True
    ) -> tuple[list[Grade], dict[str, list[float]]]:
        """Each episode's grade, and the values that functions gave to `log_metric`. `step` counts optimizer steps."""
        epoch = step / self.steps_per_epoch if self.steps_per_epoch else None
        self._hooks.begin(TrainerState(step, self.max_steps, epoch, is_main))
        returned = self._call_terms(episodes) if episodes else {}
        grades = [Grade() for _ in episodes]
        for name in returned:
            for grade, value in zip(grades, self._checked(name, returned[name], episodes), strict=True):
                if isinstance(value, Skipped):
                    grade.skipped[name] = value.reason
                else:
                    grade.terms[name] = value
        for grade, episode in zip(grades, episodes, strict=True):
            grade.reward = self._total(grade, episode)
        self._add_extra(grades)
        return grades, dict(self._hooks.metrics)

    def _checked(self, name: str, returned: Any, episodes: Sequence[Episode]) -> list[float | Skipped]:
        """A term's values. There must be one for each episode: a number within the limit, None or NaN."""

        def failure(problem: str) -> UserError:
            return UserError(f"The reward {name} returned {problem}")

        with _errors_named(name, self.terms[name]):  # reading a user's objects may run the user's code
            values = _values(returned)
            shown = excerpt(returned) if values is None else ""
        if values is None:
            raise failure(f"{shown}. Return a list with one number for each completion, or None in its place.")
        if len(values) != len(episodes):
            raise failure(f"{len(values)} values for {len(episodes)} completions. Return one for each.")
        limit = _MAX_REWARD / max(1, abs(self._weights[name]))
        for value, episode in zip(values, episodes, strict=True):
            if isinstance(value, float) and abs(value) > limit:
                raise failure(f"{value:g} for {excerpt(episode.text)}. Return numbers within ±{limit:g}.")
        return values

    def _total(self, grade: Grade, episode: Episode) -> float | None:
        config = self.config
        # If a judge or a classifier has failed, the sum of the other terms would punish the completion for that.
        failed = [name for name in grade.skipped if isinstance(self.terms[name], Judge | Classifier)]
        if not grade.terms or any(self._weights[name] for name in failed):
            return None
        penalty = config.length_penalty * len(episode.completion_ids)
        if not episode.finished:
            penalty += config.unfinished_penalty
        return sum(self._weights[name] * value for name, value in grade.terms.items()) - penalty

    def _call_terms(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """What each term returns. Synchronous terms run one by one, and then all `async` terms run concurrently."""
        returned = {}
        try:
            for name, term in self.terms.items():
                with _errors_named(name, term), preserve_process_state():
                    returned[name] = _materialized(term(episodes))
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, returned.values()):
                coroutine.close()
            raise
        pending = [name for name, values in returned.items() if inspect.isawaitable(values)]
        with preserve_process_state():
            awaited = wait_for(*(_awaited(name, self.terms[name], returned[name]) for name in pending))
        return returned | dict(zip(pending, awaited, strict=True))

    def _add_extra(self, grades: list[Grade]) -> None:
        """Add the values from `log_extra` to the grades. If several functions log one column, the last one wins."""
        for column, values in self._hooks.extra.items():
            if not values or len(values) % len(grades):
                raise UserError(
                    f"A reward gave log_extra {len(values)} values of {column!r} for {len(grades)} completions. "
                    "Give one for each."
                )
            for grade, value in zip(grades, values[-len(grades) :], strict=True):
                grade.extra[column] = value


def _own_rewards(name: str, episodes: Sequence[Episode]) -> list[float | None]:
    return [episode.trace.rewards.get(name) if episode.trace else None for episode in episodes]


def _materialized(returned: Any) -> Any:
    return list(returned) if isinstance(returned, Iterator) else returned


async def _awaited(name: str, term: RewardTerm, pending: Awaitable[Any]) -> Any:
    with _errors_named(name, term):
        return _materialized(await pending)


@contextmanager
def _errors_named(name: str, term: RewardTerm) -> Iterator[None]:
    """Turn anything that a term raises into an error that names the term. Even sys.exit() must fail the run."""
    try:
        yield
    except Halted:
        raise
    except (UserError, Drop) as error:
        raise UserError(f"The reward {name} failed: {error}") from None
    except BaseException as error:
        if not isinstance(term, FunctionTerm) and is_out_of_memory(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} ({place.filename}, line {place.lineno}): {first_line(error)}."
        notes = getattr(error, "__notes__", [])
        raise UserError(" ".join([f"The reward {name} raised", cause, *notes, "Fix it."])) from error


def _values(returned: Any) -> list[float | Skipped] | None:
    """What a term returned, as a list of values, or None if it cannot be read as one."""
    if isinstance(returned, str | bytes | dict | set):  # characters or keys might be mistaken for numbers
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

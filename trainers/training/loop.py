"""Optimizer steps, for every mode.

Every rank holds the same global batch and scores its share. Each micro-batch's loss is divided by the
counts of the whole step, so the gradient does not depend on how the work was split. The host queues a
whole step without waiting for the device, and prepares the next one before it reads the results. A step
that runs out of memory before its update is repeated in smaller parts.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from accelerate.utils import set_seed
from torch import Tensor

from conf.schema import Train
from data.errors import UserError, first_line
from data.examples import Example
from trainers.losses.objectives import Metrics
from trainers.runtime.memory import is_out_of_memory
from trainers.scoring.executor import Executor
from trainers.training.optimizer import learning_rate, make_optimizer, update

S = TypeVar("S")  # a step's data
P = TypeVar("P")  # those, prepared for the device
Q = TypeVar("Q")  # its queued results
S_co = TypeVar("S_co", covariant=True)


def require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise UserError(
            "The evaluation gave numbers that are not finite, so the model is broken. "
            "If training broke it, lower train.lr; if not, check its weights."
        )


@dataclass
class StepCost:
    examples: int
    pairs: int
    tokens: int  # with each prompt once
    seconds: float


class DataSource(Protocol[S_co]):
    """Gives each step's data, the same on every rank."""

    seed: int

    @property
    def epochs(self) -> float:
        """How much of the data it has given."""

    def __next__(self) -> S_co: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Trainer(ABC, Generic[S, P, Q]):
    """The optimizer and its steps. A subclass says how a step is prepared, queued and read."""

    def __init__(self, executor: Executor, config: Train) -> None:
        self.executor, self.config = executor, config
        self.optimizer = make_optimizer(executor.scorer, config)
        self.done = 0  # optimizer steps
        self.earlier = 0  # and those of the run whose optimizer this one goes on with
        self.loader_state: dict[str, Any] = {}  # after those steps. The loader itself may be one step ahead.

    @abstractmethod
    def prepare(self, step: S) -> P: ...

    @abstractmethod
    def queue(self, prepared: P, lr: float) -> Q:
        """Queue the passes and, last of all, `_update`."""

    @abstractmethod
    def read(self, queued: Q) -> Metrics:
        """The step's metrics, with `loss` and `grad_norm`."""

    @abstractmethod
    def examples(self, step: S) -> Sequence[Example]:
        """Those that count as the step's work."""

    def train(self, loader: DataSource[S], total: int, *, prefetch: bool = True) -> Iterator[tuple[Metrics, StepCost]]:
        """Take steps until there have been `total`, yielding each one's metrics and its cost.

        With `prefetch`, the next step's data are taken and prepared while the device works on this one.
        """
        self.executor.prepare_training()
        following: tuple[S, dict[int, P]] | None = None
        while self.done < total:
            started = time.perf_counter()
            step, prepared = following or (next(loader), {})
            lr, epoch, state = learning_rate(self.config, self.done, total, self.earlier), loader.epochs, None
            queued = self.executor.within_memory(partial(self._attempt, step, prepared, loader.seed, lr))
            if prefetch and self.done + 1 < total:
                state, following = loader.state_dict(), self._ahead(next(loader))
            metrics = self._finite(self.read(queued)) | {"learning_rate": lr, "epoch": epoch}
            self.done, self.loader_state = self.done + 1, state or loader.state_dict()
            examples = self.examples(step)
            pairs, tokens = sum(len(e.pairs) for e in examples), sum(e.packed_tokens for e in examples)
            yield metrics, StepCost(len(examples), pairs, tokens, time.perf_counter() - started)

    def _attempt(self, step: S, prepared: dict[int, P], seed: int, lr: float) -> Q:
        """Queue a step from its beginning. It is prepared again if the micro-batch has shrunk since."""
        # Random state follows from the step, so a checkpoint restores it on any number of ranks.
        set_seed((seed + self.earlier + self.done) % 2**32)
        return self.queue(prepared.get(self.executor.micro_tokens) or self.prepare(step), lr)

    def _ahead(self, step: S) -> tuple[S, dict[int, P]]:
        """The next step, and its prepared form by the micro-batch's size, unless there is no room for that yet."""
        try:
            return step, {self.executor.micro_tokens: self.prepare(step)}
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return step, {}

    def _update(self, lr: float, loss: Tensor, norm: Tensor) -> None:
        try:
            update(self.optimizer, lr, loss, norm, self.config.max_grad_norm)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"Step {self.done + 1} ran out of memory in the optimizer ({first_line(error)})\n"
                "Some weights may have changed already, so it is not repeated, and a smaller micro-batch would not "
                "help. Free the memory that other programs hold, or add task=plan run_dir=null to find settings that "
                "need less."
            ) from error

    def _finite(self, metrics: Metrics) -> Metrics:
        if not all(map(math.isfinite, metrics.values())):
            raise UserError(
                f"Step {self.done + 1} gave a loss of {metrics['loss']:.4g} and a gradient norm of "
                f"{metrics['grad_norm']:.4g}: not all of its numbers are finite, so the run stops before the "
                "update. Lower train.lr, or set train.precision=fp32; on the first step, check the weights."
            )
        return metrics

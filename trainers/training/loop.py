"""The loop of optimizer steps, which every mode shares.

Every rank holds the same global batch and scores its own shard of it. Each micro-batch's loss is divided by the counts
of the whole step, so the gradient does not depend on how the work was split.

The host queues a whole step without waiting for the device, and prepares the next step before it reads the results. A
step that runs out of memory before its update is retried with smaller micro-batches.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from accelerate.utils import set_seed
from torch import Tensor

from conf.schema import Train
from data.errors import UserError, first_line
from data.examples import Example
from trainers.losses.objectives import Metrics
from trainers.runtime.memory import is_out_of_memory
from trainers.scoring.executor import Executor, MicroBatch, Shard
from trainers.training.loss_scaling import with_loss_scaling
from trainers.training.optimizer import gradient_norm, learning_rate, make_optimizer, update

StepT = TypeVar("StepT")  # one step's data
PreparedT = TypeVar("PreparedT")  # a step's micro-batches and other tensors, on the device
QueuedT = TypeVar("QueuedT")  # a step's results, which the device may not have computed yet
StepT_co = TypeVar("StepT_co", covariant=True)


@dataclass
class StepCost:
    examples: int
    pairs: int
    tokens: int  # counting each prompt once
    seconds: float


class DataSource(Protocol[StepT_co]):
    """Yields each step's data, which must be the same on every rank."""

    seed: int

    @property
    def epochs(self) -> float:
        """How many epochs of data it has yielded so far."""

    def __next__(self) -> StepT_co: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Trainer(ABC, Generic[StepT, PreparedT, QueuedT]):
    """Owns the optimizer and runs its steps. A subclass defines how a step is prepared, queued and read."""

    def __init__(self, executor: Executor, config: Train) -> None:
        self.executor, self.config = executor, config
        self.optimizer = make_optimizer(executor.scorer, config)
        self.steps_done = 0  # optimizer steps taken by this trainer
        self.inherited_steps = 0  # steps taken by the earlier run whose optimizer state this trainer continues
        self.loader_state: dict[str, Any] = {}  # after the last step. The loader itself may be one step ahead.

    @abstractmethod
    def prepare(self, step: StepT) -> PreparedT:
        """Split a step into micro-batches, and move them to the device."""

    @abstractmethod
    def queue(self, prepared: PreparedT, lr: float) -> QueuedT:
        """Queue the forward and backward passes. Call `_update` last, since only the work before it can be retried."""

    @abstractmethod
    def read(self, queued: QueuedT) -> Metrics:
        """Wait for the device, and return the step's metrics, which must include `loss` and `grad_norm`."""

    @abstractmethod
    def examples(self, step: StepT) -> Sequence[Example]:
        """The step's examples, from which its throughput is counted."""

    def train(
        self, loader: DataSource[StepT], total: int, *, prefetch: bool = True
    ) -> Iterator[tuple[Metrics, StepCost]]:
        """Train until `total` steps are done, and yield each step's metrics and cost.

        With `prefetch`, the next step is loaded and prepared while the device works on the current one.
        """
        with self.executor.training():
            yield from self._steps(loader, total, prefetch)

    def _steps(self, loader: DataSource[StepT], total: int, prefetch: bool) -> Iterator[tuple[Metrics, StepCost]]:
        prefetched: tuple[StepT, dict[int, PreparedT]] | None = None
        while self.steps_done < total:
            started = time.perf_counter()
            step, prepared = prefetched or (next(loader), {})
            lr = learning_rate(self.config, self.steps_done, total, self.inherited_steps)
            epoch, state, examples, queued = loader.epochs, None, self.examples(step), None
            if examples:  # a step without any makes no update, and has no loss
                queued = self.executor.within_memory(partial(self._queue_step, step, prepared, loader.seed, lr))
            if prefetch and self.steps_done + 1 < total:
                state, prefetched = loader.state_dict(), self._prefetch(next(loader))
            metrics = (self._checked(self.read(queued)) if queued else {}) | {"learning_rate": lr, "epoch": epoch}
            self.steps_done, self.loader_state = self.steps_done + 1, state or loader.state_dict()
            pairs, tokens = sum(len(e.pairs) for e in examples), sum(e.packed_tokens for e in examples)
            yield metrics, StepCost(len(examples), pairs, tokens, time.perf_counter() - started)

    def _queue_step(self, step: StepT, prepared: dict[int, PreparedT], seed: int, lr: float) -> QueuedT:
        """Queue a step from its start. If the micro-batch size has shrunk since the prefetch, prepare it again."""
        # The seed depends only on the step, so resuming restores the random state on any number of ranks.
        set_seed((seed + self.inherited_steps + self.steps_done) % 2**32)
        return self.queue(prepared.get(self.executor.micro_tokens) or self.prepare(step), lr)

    def _prefetch(self, step: StepT) -> tuple[StepT, dict[int, PreparedT]]:
        """The step and its prepared form, keyed by the micro-batch size. That form is omitted if memory is short."""
        try:
            return step, {self.executor.micro_tokens: self.prepare(step)}
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return step, {}

    def _backward(self, shard: Shard, loss: Callable[[MicroBatch, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Compute the step's gradients, and return its scores and the gradients' norm."""
        executor, scorer = self.executor, self.executor.scorer
        if scorer.precision != torch.float16:
            return executor.backward(shard, loss), gradient_norm(scorer)

        def scaled_by(scale: float) -> Tensor:
            return executor.backward(shard, lambda micro, scores: loss(micro, scores) * scale)

        return with_loss_scaling(scaled_by, scorer, self.optimizer, self.inherited_steps + self.steps_done)

    def _update(self, lr: float, loss: Tensor, norm: Tensor) -> None:
        try:
            update(self.optimizer, lr, loss, norm, self.config.max_grad_norm)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"Step {self.steps_done + 1} ran out of memory in the optimizer ({first_line(error)})\n"
                "Some weights may have changed already, so the step is not retried, and a smaller micro-batch would "
                "not help. Free the memory that other programs hold, or add task=plan run_dir=null to find settings "
                "that need less."
            ) from error

    def _checked(self, metrics: Metrics) -> Metrics:
        if not all(map(math.isfinite, metrics.values())):
            raise UserError(
                f"Step {self.steps_done + 1} gave a loss of {metrics['loss']:.4g} and a gradient norm of "
                f"{metrics['grad_norm']:.4g}: not all of its numbers are finite, so the run stops before the "
                "update. Lower train.lr, or set train.precision=fp32; on the first step, check the weights."
            )
        return metrics

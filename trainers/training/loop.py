"""The one training loop, for every mode.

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

import torch
from accelerate.utils import set_seed
from torch import Tensor

from conf.schema import Train
from data.batching.batches import to_device
from data.batching.collators import Counts, Step
from data.errors import UserError, first_line
from data.examples import Example
from trainers.losses.objectives import Metrics, Objective, Totals, router_loss
from trainers.losses.preference import Scores
from trainers.runtime.memory import is_out_of_memory
from trainers.scoring.executor import Executor, MicroBatch, OnProgress, Share
from trainers.scoring.reference import ReferenceScores
from trainers.training.optimizer import gradient_norm, learning_rate, make_optimizer, update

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
class StepScores:
    """A step's or an evaluation's scores, from which its metrics follow."""

    examples: Sequence[Example]
    scores: Scores
    kl: Tensor

    @property
    def totals(self) -> Totals:
        return Totals(Counts.of(self.examples), self.kl)

    def metrics(self, objective: Objective) -> Metrics:
        given = (self.scores, self.examples, self.totals)
        return {"loss": objective.loss(*given).item()} | objective.metrics(*given)

    def select(self, wanted: Sequence[bool]) -> "StepScores":
        pairs = list(zip(self.examples, wanted, strict=True))
        responses = torch.tensor([keep for example, keep in pairs for _ in example.responses])
        return StepScores([example for example, keep in pairs if keep], self.scores[responses], self.kl)


@dataclass
class PreparedStep:
    """A step with all that it needs on the device."""

    step: Step
    share: Share
    fixed: Tensor  # [2, responses] the reference's scores, and the numbers of trained tokens
    mismatched: Share
    mismatched_reference: Tensor


@dataclass
class QueuedStep:
    """A step's results, which the device may not have computed yet."""

    examples: Sequence[Example]
    scores: Tensor  # [3, responses] the policy's, then those of `PreparedStep.fixed`
    kl: Tensor
    norm: Tensor
    balance: Tensor | None  # the load-balancing loss, before its weight


@dataclass
class StepCost:
    examples: int
    pairs: int
    tokens: int  # with each prompt once
    seconds: float


class Source(Protocol[S_co]):
    """Gives each step's data, the same on every rank."""

    seed: int

    @property
    def epochs(self) -> float:
        """How much of the data it has given."""

    def __next__(self) -> S_co: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Loop(ABC, Generic[S, P, Q]):
    """The optimizer and its steps. A subclass says how a step is prepared, queued and read."""

    looks_ahead = True  # whether the next step's data can be drawn before this one has ended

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

    def train(self, loader: Source[S], total: int) -> Iterator[tuple[Metrics, StepCost]]:
        """Take steps until there have been `total`, yielding each one's metrics and its cost."""
        self.executor.prepare_training()
        following: tuple[S, dict[int, P]] | None = None
        while self.done < total:
            started = time.perf_counter()
            step, prepared = following or (next(loader), {})
            lr, epoch, state = learning_rate(self.config, self.done, total, self.earlier), loader.epochs, None
            queued = self.executor.within_memory(partial(self._attempt, step, prepared, loader.seed, lr))
            if self.looks_ahead and self.done + 1 < total:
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


class Trainer(Loop[Step, PreparedStep, QueuedStep]):
    """Steps on examples whose replies are given, with a loss on each response's score."""

    def __init__(self, executor: Executor, objective: Objective, reference: ReferenceScores, config: Train) -> None:
        super().__init__(executor, config)
        self.objective, self.reference = objective, reference

    def examples(self, step: Step) -> Sequence[Example]:
        return step.examples

    def prepare(self, step: Step) -> PreparedStep:
        executor, device = self.executor, self.executor.ranks.device
        share, mismatched = (
            executor.share(step.examples, training=True, with_balance=self.objective.router_weight > 0).built(),
            executor.share(step.mismatched).built(),
        )
        fixed = to_device(self._fixed_scores(step.examples), device)
        reference = to_device(self.reference(step.mismatched), device)
        return PreparedStep(step, share, fixed, mismatched, reference)

    def queue(self, prepared: PreparedStep, lr: float) -> QueuedStep:
        kl = _kl(self.executor.forward(prepared.mismatched), prepared.mismatched_reference)
        totals = Totals(Counts.of(prepared.step.examples), kl)
        with_balance = prepared.share.with_balance

        def loss_of(scores: Tensor, fixed: Tensor, examples: Sequence[Example]) -> Tensor:
            if not with_balance:
                return self.objective.loss(Scores(scores, *fixed), examples, totals)
            own = self.objective.loss(Scores(scores[0], *fixed), examples, totals)
            return own + self.objective.router_weight * router_loss(scores[1], examples, totals)

        def share_of_loss(micro: MicroBatch, scores: Tensor) -> Tensor:
            return loss_of(scores, prepared.fixed[:, micro.places], micro.examples)

        examples, scores = prepared.step.examples, self.executor.backward(prepared.share, share_of_loss)
        norm, loss = gradient_norm(self.executor.scorer), loss_of(scores, prepared.fixed, examples)
        policy, balance = (scores[0], router_loss(scores[1], examples, totals)) if with_balance else (scores, None)
        queued = QueuedStep(examples, torch.cat([policy[None], prepared.fixed]), kl, norm, balance)
        self._update(lr, loss, norm)  # last, as all before it can be repeated
        return queued

    def read(self, queued: QueuedStep) -> Metrics:
        metrics = StepScores(queued.examples, Scores(*queued.scores.cpu()), queued.kl.cpu()).metrics(self.objective)
        if queued.balance is not None:
            metrics["router_loss"] = queued.balance.item()
            metrics["loss"] += self.objective.router_weight * metrics["router_loss"]
        return metrics | {"grad_norm": queued.norm.item()}

    def evaluate(
        self, held_out: Step, on_progress: OnProgress | None = None, *, is_reference: bool = False
    ) -> StepScores:
        """Score all held-out examples as one step. A policy that is still the reference needs no pass."""
        examples = held_out.scored
        known = is_reference and self.objective.uses_reference
        policy = self.reference(examples) if known else self.executor.score(examples, on_progress)
        fixed = self._fixed_scores(held_out.examples)
        own, mismatched = policy.tensor_split([fixed.shape[1]])
        return StepScores(held_out.examples, Scores(own, *fixed), _kl(mismatched, self.reference(held_out.mismatched)))

    def _fixed_scores(self, examples: Sequence[Example]) -> Tensor:
        """[2, responses]: the reference's scores, and the numbers of trained tokens."""
        tokens = torch.tensor([float(response.trained) for example in examples for response in example.responses])
        reference = self.reference(examples) if self.objective.uses_reference else torch.zeros_like(tokens)
        return torch.stack([reference, tokens])


def _kl(policy: Tensor, reference: Tensor) -> Tensor:
    """KTO's reference point: the mean log-ratio of a step's mismatched rows, not below 0. Without any, 0."""
    return ((policy - reference).sum() / max(len(policy), 1)).clamp(min=0)

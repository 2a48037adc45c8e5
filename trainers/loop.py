"""The one training loop, for every mode.

Every rank holds the same global batch and scores its share. Each micro-batch's loss is divided by the
counts of the whole step, so the gradient does not depend on how the work was split.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from accelerate.utils import set_seed
from torch import Tensor

from conf.schema import Train
from data.collators import Counts, Step
from data.errors import UserError
from data.examples import Example
from data.loader import HFDataLoader
from trainers.losses import Scores
from trainers.objectives import Metrics, Objective, Totals
from trainers.optimizer import gradient_norm, learning_rate, make_optimizer, update
from trainers.passes import Advance, MicroBatch, Passes
from trainers.reference import Reference


class Diverged(UserError):
    """A loss or a gradient is not finite."""


def require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise Diverged("The evaluation gave numbers that are not finite, so the model is broken. Lower train.lr.")


@dataclass
class Outcome:
    """A step's or an evaluation's scores, from which its metrics follow."""

    examples: Sequence[Example]
    scores: Scores
    kl: float

    def metrics(self, objective: Objective) -> Metrics:
        totals = Totals(Counts.of(self.examples), self.kl)
        loss = objective.loss(self.scores, self.examples, totals).item()
        return {"loss": loss} | objective.metrics(self.scores, self.examples, totals)

    def select(self, wanted: Sequence[bool]) -> "Outcome":
        pairs = list(zip(self.examples, wanted, strict=True))
        responses = torch.tensor([keep for example, keep in pairs for _ in example.responses])
        return Outcome([example for example, keep in pairs if keep], self.scores[responses], self.kl)


class Trainer:
    def __init__(self, passes: Passes, objective: Objective, reference: Reference, config: Train) -> None:
        self.passes, self.objective, self.reference, self.config = passes, objective, reference, config
        self.optimizer = make_optimizer(passes.scorer, config)
        self.done = 0  # optimizer steps

    def train(self, loader: HFDataLoader, total: int) -> Iterator[tuple[Metrics, Metrics]]:
        """Take steps until there have been `total`, yielding each one's metrics and its cost."""
        self.passes.prepare_training()
        while self.done < total:
            started = time.perf_counter()
            # Random state follows from the step, so a checkpoint restores it on any number of ranks.
            set_seed((loader.seed + self.done) % 2**32)
            step: Step = next(loader)
            lr = learning_rate(self.config, self.done, total)
            metrics = self.step(step, lr)
            metrics |= {"learning_rate": lr, "epoch": loader.epoch + loader.batches_processed / len(loader)}
            cost = {
                "examples": len(step.examples),
                "pairs": sum(len(example.pairs) for example in step.examples),
                "tokens": sum(example.packed_tokens for example in step.examples),
                "seconds": time.perf_counter() - started,
            }
            yield metrics, cost

    def step(self, step: Step, lr: float) -> Metrics:
        totals = Totals(Counts.of(step.examples), self._kl(step, self.passes.score(step.mismatched)))
        fixed = self._fixed_scores(step.examples)

        def share_of_loss(micro: MicroBatch, policy: Tensor) -> Tensor:
            reference, tokens = fixed[:, micro.responses].to(policy.device, non_blocking=True)
            return self.objective.loss(Scores(policy, reference, tokens), micro.examples, totals)

        policy = self.passes.backward(step.examples, share_of_loss)
        norm = gradient_norm(self.passes.scorer)
        metrics = Outcome(step.examples, Scores(policy, *fixed), totals.kl).metrics(self.objective)
        metrics["grad_norm"] = norm.item()
        if not all(map(math.isfinite, metrics.values())):
            raise Diverged(
                f"Step {self.done + 1} gave a loss of {metrics['loss']:.4g} and a gradient norm of "
                f"{metrics['grad_norm']:.4g}: not all of its numbers are finite, so the run stops before the "
                "update. Lower train.lr, or set train.precision=fp32; on the first step, check the weights."
            )
        update(self.optimizer, lr, norm, self.config.max_grad_norm)
        self.done += 1
        return metrics

    def evaluate(self, held_out: Step, advance: Advance | None = None, *, is_reference: bool = False) -> Outcome:
        """Score all held-out examples as one step. A policy that is still the reference needs no pass."""
        examples = held_out.scored
        known = is_reference and self.objective.uses_reference
        policy = self.reference(examples) if known else self.passes.score(examples, advance)
        fixed = self._fixed_scores(held_out.examples)
        own, mismatched = policy.tensor_split([fixed.shape[1]])
        return Outcome(held_out.examples, Scores(own, *fixed), self._kl(held_out, mismatched))

    def _kl(self, step: Step, policy: Tensor) -> float:
        """KTO's reference point: the mean log-ratio of the step's mismatched rows, not below 0."""
        if not step.mismatched:
            return 0.0
        return (policy - self.reference(step.mismatched)).mean().clamp(min=0).item()

    def _fixed_scores(self, examples: Sequence[Example]) -> Tensor:
        """[2, responses]: the reference's scores, and the numbers of trained tokens."""
        tokens = torch.tensor([float(response.trained) for example in examples for response in example.responses])
        reference = self.reference(examples) if self.objective.uses_reference else torch.zeros_like(tokens)
        return torch.stack([reference, tokens])

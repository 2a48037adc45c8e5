"""Steps with a loss on whole completions' log-probabilities: SFT, DPO, KTO and reward models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.schema import Train
from data.batching.batches import to_device
from data.batching.collators import Counts, Step
from data.examples import Example
from trainers.losses.objectives import Metrics, Objective, Totals, router_loss
from trainers.losses.preference import Scores
from trainers.scoring.executor import Executor, MicroBatch, Shard
from trainers.training.loop import Trainer
from trainers.training.optimizer import gradient_norm

# The reference's log-probability of each response of some examples, on the CPU.
ScoreReference = Callable[[Sequence[Example]], Tensor]


@dataclass
class StepScores:
    """A step's or an evaluation's scores, from which its metrics follow."""

    examples: Sequence[Example]
    scores: Scores
    kl: Tensor

    @classmethod
    def of(cls, step: Step, policy: Tensor, objective: Objective, reference: ScoreReference) -> "StepScores":
        """From the policy's scores of `step.scored`."""
        fixed = _fixed_scores(step.examples, objective, reference)
        own, mismatched = policy.tensor_split([fixed.shape[1]])
        return cls(step.examples, Scores(own, *fixed), _kl(mismatched, reference(step.mismatched)))

    @property
    def totals(self) -> Totals:
        return Totals(Counts.of(self.examples), self.kl)

    def metrics(self, objective: Objective) -> Metrics:
        given = (self.scores, self.examples, self.totals)
        loss = {"loss": objective.loss(*given).item()}
        return loss | objective.metrics(*given) | loss  # first in order, and safe from a custom metric of its name

    def select(self, wanted: Sequence[bool]) -> "StepScores":
        pairs = list(zip(self.examples, wanted, strict=True))
        responses = torch.tensor([keep for example, keep in pairs for _ in example.responses])
        return StepScores([example for example, keep in pairs if keep], self.scores[responses], self.kl)


@dataclass
class PreparedStep:
    """A step with all that it needs on the device."""

    step: Step
    share: Shard
    fixed: Tensor  # [2, responses] the reference's scores, and the numbers of trained tokens
    mismatched: Shard
    mismatched_reference: Tensor


@dataclass
class QueuedStep:
    """A step's results, which the device may not have computed yet."""

    examples: Sequence[Example]
    scores: Tensor  # [3, responses] the policy's, then those of `PreparedStep.fixed`
    kl: Tensor
    norm: Tensor
    balance: Tensor | None  # the load-balancing loss, before its weight


class SequenceTrainer(Trainer[Step, PreparedStep, QueuedStep]):
    def __init__(self, executor: Executor, objective: Objective, reference: ScoreReference, config: Train) -> None:
        super().__init__(executor, config)
        self.objective, self.reference = objective, reference

    def examples(self, step: Step) -> Sequence[Example]:
        return step.examples

    def prepare(self, step: Step) -> PreparedStep:
        executor, device = self.executor, self.executor.ranks.device
        share = executor.shard(step.examples, training=True, with_balance=self.objective.router_weight > 0).built()
        mismatched = executor.shard(step.mismatched).built()
        fixed = to_device(_fixed_scores(step.examples, self.objective, self.reference), device)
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


def _fixed_scores(examples: Sequence[Example], objective: Objective, reference: ScoreReference) -> Tensor:
    """[2, responses]: the reference's scores, and the numbers of trained tokens."""
    tokens = torch.tensor([float(response.trained) for example in examples for response in example.responses])
    return torch.stack([reference(examples) if objective.uses_reference else torch.zeros_like(tokens), tokens])


def _kl(policy: Tensor, reference: Tensor) -> Tensor:
    """KTO's reference point: the mean log-ratio of a step's mismatched rows, not below 0. Without any, 0."""
    return ((policy - reference).sum() / max(len(policy), 1)).clamp(min=0)

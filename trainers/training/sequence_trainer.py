"""The trainer for losses on whole completions: SFT, DPO, KTO and reward models."""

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

# Gives the reference's log-probability of each response in some examples, on the CPU.
ScoreReference = Callable[[Sequence[Example]], Tensor]


@dataclass
class StepScores:
    """The scores of a step or of an evaluation, from which its metrics are computed."""

    examples: Sequence[Example]
    scores: Scores
    kl: Tensor  # KTO's reference point

    @classmethod
    def of(cls, step: Step, policy: Tensor, objective: Objective, reference: ScoreReference) -> "StepScores":
        """`policy` holds the policy's scores of `step.scored`: the examples, followed by the mismatched rows."""
        constants = _constants(step.examples, objective, reference)
        matched, mismatched = policy.tensor_split([constants.shape[1]])
        return cls(step.examples, Scores(matched, *constants), _kl(mismatched, reference(step.mismatched)))

    @property
    def totals(self) -> Totals:
        return Totals(Counts.of(self.examples), self.kl)

    def metrics(self, objective: Objective) -> Metrics:
        given = (self.scores, self.examples, self.totals)
        loss = {"loss": objective.loss(*given).item()}
        return loss | objective.metrics(*given) | loss  # the loss comes first, and no custom metric replaces it

    def select(self, mask: Sequence[bool]) -> "StepScores":
        pairs = list(zip(self.examples, mask, strict=True))
        responses = torch.tensor([keep for example, keep in pairs for _ in example.responses])
        return StepScores([example for example, keep in pairs if keep], self.scores[responses], self.kl)


@dataclass
class PreparedStep:
    """A step whose tensors are on the device."""

    step: Step
    shard: Shard
    constants: Tensor  # [2, responses] the reference's scores, and the counts of trained tokens
    mismatched: Shard  # prompts with other rows' completions, from which KTO estimates its KL
    mismatched_reference: Tensor


@dataclass
class QueuedStep:
    """A step's results, which the device may not have computed yet."""

    examples: Sequence[Example]
    scores: Tensor  # [3, responses] the policy's scores, followed by `PreparedStep.constants`
    kl: Tensor
    norm: Tensor
    balance: Tensor | None  # an MoE's load-balancing loss, before its weight


class SequenceTrainer(Trainer[Step, PreparedStep, QueuedStep]):
    def __init__(self, executor: Executor, objective: Objective, reference: ScoreReference, config: Train) -> None:
        super().__init__(executor, config)
        self.objective, self.reference = objective, reference

    def examples(self, step: Step) -> Sequence[Example]:
        return step.examples

    def prepare(self, step: Step) -> PreparedStep:
        executor, device = self.executor, self.executor.ranks.device
        shard = executor.shard(step.examples, training=True, with_balance=self.objective.router_weight > 0).built()
        mismatched = executor.shard(step.mismatched).built()
        constants = to_device(_constants(step.examples, self.objective, self.reference), device)
        reference = to_device(self.reference(step.mismatched), device)
        return PreparedStep(step, shard, constants, mismatched, reference)

    def queue(self, prepared: PreparedStep, lr: float) -> QueuedStep:
        kl = _kl(self.executor.forward(prepared.mismatched), prepared.mismatched_reference)
        totals = Totals(Counts.of(prepared.step.examples), kl)
        with_balance = prepared.shard.with_balance

        def loss_of(scores: Tensor, constants: Tensor, examples: Sequence[Example]) -> Tensor:
            if not with_balance:
                return self.objective.loss(Scores(scores, *constants), examples, totals)
            loss = self.objective.loss(Scores(scores[0], *constants), examples, totals)
            return loss + self.objective.router_weight * router_loss(scores[1], examples, totals)

        def micro_batch_loss(micro: MicroBatch, scores: Tensor) -> Tensor:
            return loss_of(scores, prepared.constants[:, micro.places], micro.examples)

        examples, (scores, norm) = prepared.step.examples, self._backward(prepared.shard, micro_batch_loss)
        loss = loss_of(scores, prepared.constants, examples)
        policy, balance = (scores[0], router_loss(scores[1], examples, totals)) if with_balance else (scores, None)
        queued = QueuedStep(examples, torch.cat([policy[None], prepared.constants]), kl, norm, balance)
        self._update(lr, loss, norm)
        return queued

    def read(self, queued: QueuedStep) -> Metrics:
        metrics = StepScores(queued.examples, Scores(*queued.scores.cpu()), queued.kl.cpu()).metrics(self.objective)
        if queued.balance is not None:
            metrics["router_loss"] = queued.balance.item()
            metrics["loss"] += self.objective.router_weight * metrics["router_loss"]
        return metrics | {"grad_norm": queued.norm.item()}


def _constants(examples: Sequence[Example], objective: Objective, reference: ScoreReference) -> Tensor:
    """[2, responses]: the reference's scores, and the counts of trained tokens."""
    tokens = torch.tensor([float(response.trained) for example in examples for response in example.responses])
    return torch.stack([reference(examples) if objective.uses_reference else torch.zeros_like(tokens), tokens])


def _kl(policy: Tensor, reference: Tensor) -> Tensor:
    """KTO's reference point: the mean log-ratio of a step's mismatched rows, clamped at 0. It is 0 without any."""
    return ((policy - reference).sum() / max(len(policy), 1)).clamp(min=0)

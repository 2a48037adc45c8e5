"""Steps with a loss on each sampled token: GRPO and its relatives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from conf.schema import Config
from data.episodes import Episode
from data.examples import Example
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import PolicyLoss, Tokens
from trainers.scoring.executor import Executor, Shard
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.tokens import completion_log_probs, require_exact_kl, token_shard, with_exact_kl
from trainers.training.loop import Trainer
from trainers.training.optimizer import gradient_norm

T = TypeVar("T")


class Reference(Protocol):
    def use(self, work: Callable[[LoadedModel], T]) -> T: ...


@dataclass
class EpisodeBatch:
    """Scored episodes, in one group for each prompt. A checkpoint between two updates on it stores it as JSON."""

    groups: list[list[Episode]]
    metrics: Metrics = field(default_factory=dict)  # logged under train/ with each step on this batch
    advantages: list[float] | None = None  # one for each episode; None for those of `mode.loss`
    # Log-probabilities of the tokens that need a pass. The first update fills them in, if later ones need them.
    old: list[float] | None = None
    reference: list[float] | None = None

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    def examples(self, wanted: Sequence[int]) -> list[Example]:
        """The episodes at these positions of `episodes`, as one example for each group."""
        episodes, size = self.episodes, len(self.groups[0])
        groups = ([episodes[at] for at in own] for _, own in groupby(wanted, key=lambda at: at // size))
        return [Example(group[0].prompt_ids, [episode.to_response() for episode in group]) for group in groups]


@dataclass
class PreparedBatch:
    batch: EpisodeBatch
    loss: PolicyLoss  # for this many replies, as an epoch's last batch may have fewer
    share: Shard
    tokens: Tokens  # on the CPU
    kept: int  # tokens of the replies that are not dropped, with or without a pass
    skipped_entropy: float  # the sum over those without one
    fixed_loss: float
    metrics: Metrics


@dataclass
class QueuedBatch:
    prepared: PreparedBatch
    scores: Tensor
    loss: Tensor
    norm: Tensor


class TokenTrainer(Trainer[EpisodeBatch, PreparedBatch, QueuedBatch]):
    def __init__(self, executor: Executor, loss: PolicyLoss, reference: Reference, config: Config) -> None:
        super().__init__(executor, config.train)
        self.loss, self.reference, self.mode, self.sampling = loss, reference, config.mode, config.sampling
        if self.mode.kl == "exact":
            reference.use(lambda model: require_exact_kl(executor.scorer, model.scorer))

    def examples(self, step: EpisodeBatch) -> Sequence[Example]:
        return step.examples(range(len(step.episodes)))

    def prepare(self, step: EpisodeBatch) -> PreparedBatch:
        episodes = step.episodes
        loss = replace(self.loss, replies=len(episodes))
        temperature, router_weight = self.sampling.temperature, self.mode.router_weight
        lengths = torch.tensor([len(episode.completion_ids) for episode in episodes])
        kept = torch.tensor([episode.finished for episode in episodes]) | (self.mode.unfinished == "train")
        advantages, metrics = self._advantages(step, kept, lengths)
        # Under a built-in loss without a KL term or a router loss, an advantage of 0 gives no gradient.
        passed = kept if self.mode.beta or router_weight or loss.custom else kept & (advantages != 0)
        numbers, kept_tokens = _places(passed), int(lengths[kept].sum())
        if loss.needs_reference_scores:
            self._score_reference(step, numbers)
        reply = torch.tensor(numbers, dtype=torch.long).repeat_interleave(lengths[passed])
        is_served = self.sampling.engine != "builtin"
        sampler = [value for at in numbers for value in episodes[at].logprobs] if is_served else None
        known = (None if values is None else torch.tensor(values) for values in (step.old, step.reference, sampler))
        tokens = Tokens(reply, lengths[reply], advantages[reply], loss.weights(lengths, kept_tokens)[reply], *known)
        share = token_shard(
            self.executor, step.examples(numbers), temperature, training=True, with_balance=router_weight > 0
        )
        if self.mode.kl == "exact":
            share = self.reference.use(lambda model: with_exact_kl(share, self.executor, model.scorer, temperature))
        # The mean of -log p over drawn tokens estimates the entropy that a pass would have found.
        skipped_entropy = -math.fsum(value for at in _places(kept & ~passed) for value in episodes[at].logprobs)
        return PreparedBatch(
            step, loss, share, tokens, kept_tokens, skipped_entropy, loss.of_dropped(advantages[~kept]), metrics
        )

    def _advantages(self, step: EpisodeBatch, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Metrics]:
        rewards = torch.tensor([math.nan if e.reward is None else e.reward for e in step.episodes], dtype=torch.float64)
        advantages, alike = self.loss.advantages(rewards.view(len(step.groups), -1))
        if step.advantages is not None:
            return torch.tensor(step.advantages, dtype=torch.float32), {}
        if not self.loss.has_kl_in_reward:
            return advantages.flatten(), {"frac_reward_zero_std": alike}
        self._score_reference(step, numbers := _places(kept))
        if step.old is None:
            step.old = completion_log_probs(self.executor, step.examples(numbers), self.sampling.temperature).tolist()
        gaps = torch.tensor(step.old, dtype=torch.float64) - torch.tensor(step.reference, dtype=torch.float64)
        rewards.index_add_(0, kept.nonzero()[:, 0].repeat_interleave(lengths[kept]), gaps, alpha=-self.mode.beta)
        advantages, still_alike = self.loss.advantages(rewards.view(len(step.groups), -1))
        return advantages.flatten(), {"frac_reward_zero_std": still_alike, "frac_raw_reward_zero_std": alike}

    def _score_reference(self, step: EpisodeBatch, numbers: list[int]) -> None:
        if step.reference is None:
            given = (step.examples(numbers), self.sampling.temperature)
            step.reference = self.reference.use(lambda model: completion_log_probs(model.executor, *given)).tolist()

    def queue(self, prepared: PreparedBatch, lr: float) -> QueuedBatch:
        tokens, loss_of = prepared.tokens.to(self.executor.ranks.device), partial(self._loss_of, prepared.loss)
        scores = self.executor.backward(prepared.share, lambda micro, own: loss_of(own, tokens[micro.places]))
        prepared.share.micro_batches = []  # they may hold the reference's states
        queued = QueuedBatch(prepared, scores, loss_of(scores, tokens), gradient_norm(self.executor.scorer))
        self._update(lr, queued.loss, queued.norm)
        return queued

    def _loss_of(self, loss: PolicyLoss, scores: Tensor, tokens: Tokens) -> Tensor:
        own, weight = loss(scores, tokens), self.mode.router_weight
        return own + weight * _router_loss(loss, scores, tokens) if weight else own

    def read(self, queued: QueuedBatch) -> Metrics:
        prepared, scores = queued.prepared, queued.scores.cpu()
        batch, tokens = prepared.batch, prepared.tokens
        metrics = prepared.loss.metrics(scores, tokens, prepared.kept) | prepared.metrics
        metrics |= {"loss": queued.loss.item() + prepared.fixed_loss, "grad_norm": queued.norm.item()}
        if prepared.kept:
            metrics["entropy"] = (scores[1].sum().item() + prepared.skipped_entropy) / prepared.kept
        if self.mode.router_weight:
            metrics["router_loss"] = _router_loss(prepared.loss, scores, tokens).item()
        if batch.old is None and self.mode.updates > 1:
            batch.old = scores[0].tolist()
        return metrics


def _router_loss(loss: PolicyLoss, scores: Tensor, tokens: Tokens) -> Tensor:
    """A share of the mean over the batch's replies. Each token carries its reply's."""
    return (scores[3] / tokens.length).sum() / loss.replies


def _places(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()

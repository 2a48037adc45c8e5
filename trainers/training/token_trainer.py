"""The trainer for losses on sampled tokens: GRPO, its relatives, and distillation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from conf.schema import Config
from data.episodes import Episode, group_example
from data.examples import Example
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import PolicyLoss, TokenBatch
from trainers.scoring.executor import Executor, Shard
from trainers.scoring.teacher import ModelTeacher, Reference, Teacher, require_exact_kl
from trainers.scoring.tokens import completion_log_probs, token_shard
from trainers.training.loop import Trainer


@dataclass
class EpisodeBatch:
    """Scored episodes, in one group for each prompt. A checkpoint between two updates stores the batch as JSON."""

    groups: list[list[Episode]]
    metrics: Metrics = field(default_factory=dict)  # logged under train/ with each step on this batch
    advantages: list[float] | None = None  # one for each episode; None lets `mode.loss` compute them
    step: int = 0  # the optimizer steps taken before it was scored
    # Log-probabilities of the tokens that get a forward pass. The first update stores those that later ones need.
    old: list[float] | None = None
    reference: list[float] | None = None

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    def examples(self, indices: Sequence[int]) -> list[Example]:
        """The episodes at these indices of `episodes`, as one example for each group."""
        episodes, owners = self.episodes, [number for number, group in enumerate(self.groups) for _ in group]
        groups = ([episodes[at] for at in run] for _, run in groupby(indices, key=owners.__getitem__))
        return list(map(group_example, groups))


@dataclass
class PreparedBatch:
    batch: EpisodeBatch
    loss: PolicyLoss  # set to this batch's size, since an epoch's last batch may be smaller
    shard: Shard
    tokens: TokenBatch  # on the CPU
    kept_tokens: int  # of the episodes that `mode.unfinished` keeps, with or without a forward pass
    skipped_entropy: float  # summed over the kept tokens that get no forward pass
    dropped_loss: float
    metrics: Metrics


@dataclass
class QueuedBatch:
    prepared: PreparedBatch
    scores: Tensor  # rows of log-probability, entropy, KL and, with a router loss, balance; a column for each token
    loss: Tensor
    norm: Tensor


class TokenTrainer(Trainer[EpisodeBatch, PreparedBatch, QueuedBatch]):
    def __init__(
        self, executor: Executor, loss: PolicyLoss, reference: Reference, config: Config, teacher: Teacher | None = None
    ) -> None:
        super().__init__(executor, config.train)
        self.loss, self.reference, self.mode, self.sampling = loss, reference, config.mode, config.sampling
        self.teacher, self._weighs_samples = teacher, config.weighs_samples
        if self.mode.kl == "exact":
            reference.use(lambda model: require_exact_kl(executor.scorer, model.scorer))
            self.teacher = ModelTeacher(reference, self.sampling.temperature)

    def examples(self, step: EpisodeBatch) -> Sequence[Example]:
        return step.examples(range(len(step.episodes)))

    def prepare(self, step: EpisodeBatch) -> PreparedBatch:
        episodes = step.episodes
        loss = replace(self.loss, batch_episodes=len(episodes))
        temperature, router_weight = self.sampling.temperature, self.mode.router_weight
        lengths = torch.tensor([len(episode.completion_ids) for episode in episodes])
        kept = torch.tensor([episode.finished for episode in episodes]) | (self.mode.unfinished == "train")
        kept &= lengths > 0  # an agent may fail before its first call of the model
        advantages, metrics = self._advantages(step, kept, lengths)
        forwarded = kept if loss.needs_every_token else kept & (advantages != 0)
        indices, kept_tokens = _indices(forwarded), int(lengths[kept].sum())
        if loss.needs_reference_scores:
            self._score_reference(step, indices)
        owner = torch.tensor(indices, dtype=torch.long).repeat_interleave(lengths[forwarded])  # each token's episode
        is_served = self._weighs_samples and self.sampling.engine != "builtin"
        sampler = [value for at in indices for value in episodes[at].logprobs] if is_served else None
        log_probs = (None if values is None else torch.tensor(values) for values in (step.old, step.reference, sampler))
        weights = loss.weights(lengths, kept_tokens)
        tokens = TokenBatch(owner, lengths[owner], advantages[owner], weights[owner], *log_probs)
        examples = step.examples(indices)
        shard = token_shard(self.executor, examples, temperature, training=True, with_balance=router_weight > 0)
        if self.teacher:
            shard = self.teacher.attach(shard, self.executor, examples, loss.mix)
        # The mean of -log p over sampled tokens estimates the entropy that a forward pass would have computed.
        skipped_entropy = -math.fsum(value for at in _indices(kept & ~forwarded) for value in episodes[at].logprobs)
        dropped_loss = loss.dropped_loss(advantages[~kept])
        return PreparedBatch(step, loss, shard, tokens, kept_tokens, skipped_entropy, dropped_loss, metrics)

    def _advantages(self, step: EpisodeBatch, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Metrics]:
        if step.advantages is not None:
            given = torch.tensor(step.advantages, dtype=torch.float64)
            return (self._less_kl(given, step, kept, lengths) if self.loss.has_kl_in_reward else given).float(), {}
        rewards = torch.tensor([math.nan if e.reward is None else e.reward for e in step.episodes], dtype=torch.float64)
        advantages, zero_std = self.loss.advantages(rewards.view(len(step.groups), -1))
        if not self.loss.has_kl_in_reward:
            return advantages.flatten(), {"frac_reward_zero_std": zero_std}
        rewards = self._less_kl(rewards, step, kept, lengths)
        advantages, penalized_zero_std = self.loss.advantages(rewards.view(len(step.groups), -1))
        return advantages.flatten(), {"frac_reward_zero_std": penalized_zero_std, "frac_raw_reward_zero_std": zero_std}

    def _less_kl(self, values: Tensor, step: EpisodeBatch, kept: Tensor, lengths: Tensor) -> Tensor:
        """RLOO has no KL term in its loss. It subtracts beta times each completion's KL from that episode's value."""
        self._score_reference(step, indices := _indices(kept))
        if step.old is None:
            step.old = completion_log_probs(self.executor, step.examples(indices), self.sampling.temperature).tolist()
        log_ratios = torch.tensor(step.old, dtype=torch.float64) - torch.tensor(step.reference, dtype=torch.float64)
        owners = kept.nonzero()[:, 0].repeat_interleave(lengths[kept])
        return values.index_add(0, owners, log_ratios, alpha=-self.mode.beta)

    def _score_reference(self, step: EpisodeBatch, indices: list[int]) -> None:
        if step.reference is None:
            given = (step.examples(indices), self.sampling.temperature)
            step.reference = self.reference.use(lambda model: completion_log_probs(model.executor, *given)).tolist()

    def queue(self, prepared: PreparedBatch, lr: float) -> QueuedBatch:
        tokens, loss_of = prepared.tokens.to(self.executor.ranks.device), partial(self._loss_of, prepared.loss)
        scores, norm = self._backward(prepared.shard, lambda micro, part: loss_of(part, tokens[micro.places]))
        prepared.shard.micro_batches = []  # frees a teacher's hidden states
        queued = QueuedBatch(prepared, scores, loss_of(scores, tokens), norm)
        self._update(lr, queued.loss, queued.norm)
        return queued

    def _loss_of(self, loss: PolicyLoss, scores: Tensor, tokens: TokenBatch) -> Tensor:
        policy_loss, weight = loss(scores, tokens), self.mode.router_weight
        return policy_loss + weight * _router_loss(loss, scores, tokens) if weight else policy_loss

    def read(self, queued: QueuedBatch) -> Metrics:
        prepared, scores = queued.prepared, queued.scores.cpu()
        batch, tokens = prepared.batch, prepared.tokens
        metrics = {
            name: value
            for name, value in prepared.loss.custom_metrics(scores, tokens).items()
            if name not in batch.metrics
        }
        metrics |= prepared.loss.metrics(scores, tokens, prepared.kept_tokens) | prepared.metrics
        metrics |= {"loss": queued.loss.item() + prepared.dropped_loss, "grad_norm": queued.norm.item()}
        if prepared.kept_tokens:
            metrics["entropy"] = (scores[1].sum().item() + prepared.skipped_entropy) / prepared.kept_tokens
        if self.mode.router_weight:
            metrics["router_loss"] = _router_loss(prepared.loss, scores, tokens).item()
        if batch.old is None and self.mode.updates > 1:
            batch.old = scores[0].tolist()
        return metrics


def _router_loss(loss: PolicyLoss, scores: Tensor, tokens: TokenBatch) -> Tensor:
    """These tokens' part of the mean load-balancing loss over episodes. Each token carries its episode's value."""
    return (scores[3] / tokens.length).sum() / loss.batch_episodes


def _indices(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()

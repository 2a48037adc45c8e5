"""The steps of `mode=grpo`: which of a batch's samples need a pass, and what their loss must know."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from conf.schema import Config
from data.examples import Example, Response
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import GroupLoss, Tokens
from trainers.scoring.executor import Executor, Share
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.tokens import against, reply_log_probs, require_exact_kl, token_share
from trainers.training.loop import Loop
from trainers.training.optimizer import gradient_norm

T = TypeVar("T")


class Reference(Protocol):
    def use(self, work: Callable[[LoadedModel], T]) -> T: ...


@dataclass
class Groups:
    """A batch of scored samples, prompt after prompt. It is plain data, as a checkpoint between updates holds it."""

    prompts: list[list[int]]
    replies: list[list[int]]
    finished: list[bool]
    rewards: list[float | None]
    sampler: list[list[float]]  # each token's log-probability, as the sampler saw it
    metrics: Metrics = field(default_factory=dict)
    # For the tokens that need a pass. The first update fills them in, where later ones need them.
    old: list[float] | None = None
    reference: list[float] | None = None

    def examples(self, wanted: Sequence[int]) -> list[Example]:
        """The wanted replies, each prompt's together."""
        groups = groupby(wanted, key=lambda at: at * len(self.prompts) // len(self.replies))
        return [Example(self.prompts[n], [Response(self.replies[at]) for at in own]) for n, own in groups]


@dataclass
class PreparedGroups:
    groups: Groups
    loss: GroupLoss  # for this many replies, as an epoch's last batch may have fewer
    share: Share
    tokens: Tokens  # on the CPU
    kept: int  # tokens of the replies that are not dropped, with or without a pass
    skipped_entropy: float  # the sum over those without one
    fixed_loss: float
    metrics: Metrics


@dataclass
class QueuedGroups:
    prepared: PreparedGroups
    scores: Tensor
    loss: Tensor
    norm: Tensor


class GroupTrainer(Loop[Groups, PreparedGroups, QueuedGroups]):
    looks_ahead = False  # the next samples come from the weights that this step gives

    def __init__(self, executor: Executor, loss: GroupLoss, reference: Reference, config: Config) -> None:
        super().__init__(executor, config.train)
        self.loss, self.reference, self.mode, self.sampling = loss, reference, config.mode, config.sampling
        if loss.is_exact:
            reference.use(lambda model: require_exact_kl(executor.scorer, model.scorer))

    def examples(self, step: Groups) -> Sequence[Example]:
        return step.examples(range(len(step.replies)))

    def prepare(self, step: Groups) -> PreparedGroups:
        loss = replace(self.loss, replies=len(step.replies))
        temperature, router_weight = self.sampling.temperature, self.mode.router_weight
        lengths = torch.tensor([len(reply) for reply in step.replies])
        kept = torch.tensor(step.finished) | (self.mode.unfinished == "train")
        advantages, metrics = self._advantages(step, kept, lengths)
        # Without a KL term or a router's loss, a reply with no advantage has no gradient.
        passed = kept if loss.beta or router_weight else kept & (advantages != 0)
        numbers, kept_tokens = _places(passed), int(lengths[kept].sum())
        if loss.needs_reference_scores:
            self._score_reference(step, numbers)
        reply = torch.tensor(numbers, dtype=torch.long).repeat_interleave(lengths[passed])
        sampler = [value for at in numbers for value in step.sampler[at]] if self.sampling.engine != "builtin" else None
        known = (None if values is None else torch.tensor(values) for values in (step.old, step.reference, sampler))
        tokens = Tokens(reply, lengths[reply], advantages[reply], loss.weights(lengths, kept_tokens)[reply], *known)
        share = token_share(
            self.executor, step.examples(numbers), temperature, training=True, with_balance=router_weight > 0
        )
        if loss.is_exact:
            share = self.reference.use(lambda model: against(share, self.executor, model.scorer, temperature))
        # The mean of -log p over drawn tokens estimates the entropy that a pass would have found.
        skipped_entropy = -math.fsum(value for at in _places(kept & ~passed) for value in step.sampler[at])
        return PreparedGroups(
            step, loss, share, tokens, kept_tokens, skipped_entropy, loss.of_dropped(advantages[~kept]), metrics
        )

    def _advantages(self, step: Groups, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Metrics]:
        rewards = torch.tensor([math.nan if reward is None else reward for reward in step.rewards], dtype=torch.float64)
        advantages, alike = self.loss.advantages(rewards.view(len(step.prompts), -1))
        if not self.loss.has_kl_in_reward:
            return advantages.flatten(), {"frac_reward_zero_std": alike}
        self._score_reference(step, numbers := _places(kept))
        if step.old is None:
            step.old = reply_log_probs(self.executor, step.examples(numbers), self.sampling.temperature).tolist()
        gaps = torch.tensor(step.old, dtype=torch.float64) - torch.tensor(step.reference, dtype=torch.float64)
        rewards.index_add_(0, kept.nonzero()[:, 0].repeat_interleave(lengths[kept]), gaps, alpha=-self.loss.beta)
        advantages, still_alike = self.loss.advantages(rewards.view(len(step.prompts), -1))
        return advantages.flatten(), {"frac_reward_zero_std": still_alike, "frac_raw_reward_zero_std": alike}

    def _score_reference(self, step: Groups, numbers: list[int]) -> None:
        if step.reference is None:
            given = (step.examples(numbers), self.sampling.temperature)
            step.reference = self.reference.use(lambda model: reply_log_probs(model.executor, *given)).tolist()

    def queue(self, prepared: PreparedGroups, lr: float) -> QueuedGroups:
        tokens, loss_of = prepared.tokens.to(self.executor.ranks.device), partial(self._loss_of, prepared.loss)
        scores = self.executor.backward(prepared.share, lambda micro, own: loss_of(own, tokens[micro.places]))
        prepared.share.micro_batches = []  # they may hold the reference's states
        queued = QueuedGroups(prepared, scores, loss_of(scores, tokens), gradient_norm(self.executor.scorer))
        self._update(lr, queued.loss, queued.norm)
        return queued

    def _loss_of(self, loss: GroupLoss, scores: Tensor, tokens: Tokens) -> Tensor:
        own, weight = loss(scores, tokens), self.mode.router_weight
        return own + weight * _router_loss(loss, scores, tokens) if weight else own

    def read(self, queued: QueuedGroups) -> Metrics:
        prepared, scores = queued.prepared, queued.scores.cpu()
        groups, tokens = prepared.groups, prepared.tokens
        metrics = {"loss": queued.loss.item() + prepared.fixed_loss, "grad_norm": queued.norm.item()}
        metrics |= prepared.metrics | prepared.loss.metrics(scores, tokens, prepared.kept)
        if prepared.kept:
            metrics["entropy"] = (scores[1].sum().item() + prepared.skipped_entropy) / prepared.kept
        if self.mode.router_weight:
            metrics["router_loss"] = _router_loss(prepared.loss, scores, tokens).item()
        if groups.old is None and self.mode.updates > 1:
            groups.old = scores[0].tolist()
        return metrics | {name: value for name, value in groups.metrics.items() if name not in metrics}


def _router_loss(loss: GroupLoss, scores: Tensor, tokens: Tokens) -> Tensor:
    """A share of the mean over the batch's replies. Each token carries its reply's."""
    return (scores[3] / tokens.length).sum() / loss.replies


def _places(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()

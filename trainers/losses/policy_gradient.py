"""The losses of `mode=grpo`, which learn from how a prompt's samples differ in reward. docs/grpo.md gives each.

Every loss is a sum over tokens, so a micro-batch's share of it needs only whole replies.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from conf.schema import Config, Mode
from data.batching.batches import to_device
from trainers.losses.custom import CustomLoss, TokenScores, import_loss, loss_metrics
from trainers.losses.objectives import Metrics, loss_name

LOSSES = ("grpo", "dr_grpo", "gspo", "cispo", "rloo")
_BY_SEQUENCE = ("gspo", "rloo")  # a whole reply has one ratio
_CISPO_CLIP_HIGH = 4.0
_LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class Tokens:
    """What is fixed for each reply token that a step passes through the policy."""

    reply: Tensor  # its number in the batch
    length: Tensor  # of that reply
    advantage: Tensor
    weight: Tensor  # of its term in the step's loss
    old: Tensor | None  # its log-probability before the batch's first update; None in that update
    reference: Tensor | None
    sampler: Tensor | None  # its log-probability to another engine that drew it

    def __getitem__(self, places: Tensor) -> Self:
        return replace(self, **{name: column[places] for name, column in self._columns().items()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: to_device(column, device) for name, column in self._columns().items()})

    def _columns(self) -> dict[str, Tensor]:
        return {item.name: column for item in fields(self) if (column := getattr(self, item.name)) is not None}


@dataclass(frozen=True)
class PolicyLoss:
    name: str
    mode: Mode
    custom: CustomLoss | None  # in place of the clipped objective, with the advantages and weights of grpo
    replies: int  # in a batch
    most_tokens: int  # of a reply

    @classmethod
    def of(cls, config: Config) -> "PolicyLoss":
        mode = config.mode
        name, custom = loss_name(mode, LOSSES), import_loss(mode) if mode.has_custom_loss else None
        return cls(name, mode, custom, config.train.batch_size * mode.samples, config.sampling.max_new_tokens)

    @property
    def clip_range(self) -> tuple[float, float]:
        """The lowest and the highest ratio that is not clipped."""
        default_high = _CISPO_CLIP_HIGH if self.name == "cispo" else self.mode.clip
        return 1 - self.mode.clip, 1 + (default_high if self.mode.clip_high is None else self.mode.clip_high)

    @property
    def needs_reference_scores(self) -> bool:
        return self.mode.beta > 0 and self.mode.kl != "exact"

    @property
    def has_kl_in_reward(self) -> bool:
        return self.name == "rloo" and self.needs_reference_scores

    def advantages(self, rewards: Tensor) -> tuple[Tensor, float]:
        """[prompts, samples] from such rewards, and the share of groups whose rewards are all equal.

        A NaN is no reward: it has no advantage and is in no mean.
        """
        counts = rewards.isfinite().sum(1, keepdim=True)
        # From the first reward, so that equal ones give exactly 0.
        rewards = rewards - rewards.gather(1, rewards.isfinite().int().argmax(1, keepdim=True))
        centred = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num()
        others = (counts - 1).clamp(min=1)
        deviation = (centred.square().sum(1, keepdim=True) / others).sqrt()
        advantages = centred * counts / others if self.name == "rloo" else centred  # against the others' mean
        if self.name not in ("dr_grpo", "rloo") if self.mode.scale_advantages is None else self.mode.scale_advantages:
            advantages = advantages / (deviation + _LEAST_DEVIATION)
        alike = (counts > 1) & deviation.isclose(torch.zeros_like(deviation))
        return advantages.float(), alike.float().mean().item()

    def weights(self, lengths: Tensor, kept_tokens: int) -> Tensor:
        """The weight of a token, for replies of these lengths."""
        if self.name in _BY_SEQUENCE:
            return 1 / (lengths * self.replies)
        total = self.replies * self.most_tokens if self.name == "dr_grpo" else max(kept_tokens, 1)
        return torch.ones(len(lengths)) / total

    def of_dropped(self, advantages: Tensor) -> float:
        """What dropped replies add to the loss, with no gradient: rloo counts each as a reply of ratio 1."""
        return -advantages.sum().item() / self.replies if self.name == "rloo" else 0.0

    def __call__(self, scores: Tensor, tokens: Tokens) -> Tensor:
        """These tokens' share of the step's loss. `scores` has rows for the log-probability, the entropy and the KL."""
        ratio, advantage = self._ratios(scores[0], tokens), tokens.advantage
        if self.custom:
            terms = self.custom(_for_custom(scores, tokens), self.mode)
        elif self.name == "cispo":
            terms = -ratio.detach().clamp(max=self.clip_range[1]) * advantage * scores[0]
        else:
            terms = -torch.minimum(ratio * advantage, ratio.clamp(*self.clip_range) * advantage)
        if tokens.sampler is not None:
            terms = terms * self._importance(scores[0], tokens)
        if self.mode.beta and not self.has_kl_in_reward:
            # rloo's penalty is on a reply's whole KL, also where that is exact.
            terms = terms + self.mode.beta * self._kl(scores, tokens) * (tokens.length if self.name == "rloo" else 1)
        return (terms * tokens.weight).sum()

    def metrics(self, scores: Tensor, tokens: Tokens, kept_tokens: int) -> Metrics:
        """Those of a whole step's tokens. Kept ones that had no pass have no advantage, and are not clipped."""
        ratio, advantage = self._ratios(scores[0], tokens), tokens.advantage
        low, high = (ratio < self.clip_range[0]) & (advantage < 0), (ratio > self.clip_range[1]) & (advantage > 0)
        clipped = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
        share = tokens.weight if self.name in _BY_SEQUENCE else 1 / max(kept_tokens, 1)
        named = {} if self.custom else {"cispo_clip_ratio": high} if self.name == "cispo" else clipped
        found = {name: (flags * share).sum() for name, flags in named.items()}
        if self.mode.beta and kept_tokens:
            found["kl"] = self._kl(scores, tokens).mean()
        if tokens.sampler is not None and len(ratio):
            gaps, weights = (_old(scores[0], tokens) - tokens.sampler).abs(), self._importance(scores[0], tokens)
            found |= {f"sampling/sampling_logp_difference/{name}": getattr(gaps, name)() for name in ("mean", "max")}
            for name in ("min", "mean", "max"):
                found[f"sampling/importance_sampling_ratio/{name}"] = getattr(weights, name)()
        custom = loss_metrics(self.custom, _for_custom(scores, tokens), self.mode) if len(ratio) else {}
        return custom | {name: value.item() for name, value in found.items()}

    def _ratios(self, log_probs: Tensor, tokens: Tokens) -> Tensor:
        """Each token's ratio of the present probability to the old one, or else that of its reply."""
        change = log_probs - _old(log_probs, tokens)
        if self.name not in _BY_SEQUENCE:
            return change.exp()
        sums = change.new_zeros(self.replies).index_add(0, tokens.reply, change.detach())[tokens.reply]
        # Each token carries the reply's ratio and its own part of that ratio's gradient, so that it can be weighted.
        own = log_probs - log_probs.detach()
        if self.name == "gspo":
            return (sums / tokens.length).exp() * (1 + own)
        return sums.exp() * (1 + own * tokens.length)

    def _importance(self, log_probs: Tensor, tokens: Tokens) -> Tensor:
        assert tokens.sampler is not None
        return (_old(log_probs, tokens) - tokens.sampler).exp().clamp(max=self.mode.importance_cap)

    def _kl(self, scores: Tensor, tokens: Tokens) -> Tensor:
        if tokens.reference is None:
            return scores[2]
        old = _old(scores[0], tokens)
        if self.has_kl_in_reward:
            return old - tokens.reference
        gap = tokens.reference - scores[0]
        # Schulman's k3, times the ratio, which makes its gradient that of the KL (DeepSeek-V3.2, arXiv 2512.02556).
        return (gap.exp() - gap - 1) * (scores[0] - old).exp()


def _for_custom(scores: Tensor, tokens: Tokens) -> TokenScores:
    return TokenScores(scores[0], _old(scores[0], tokens), tokens.advantage, tokens.length)


def _old(log_probs: Tensor, tokens: Tokens) -> Tensor:
    return log_probs.detach() if tokens.old is None else tokens.old

"""The policy-gradient losses of `mode=grpo`, which learn from differences in reward within a prompt's group.

docs/online-rl.md defines each loss. Each is a sum over tokens, so it splits into micro-batches of whole completions.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from conf.schema import Config, Mode
from data.batching.batches import to_device
from trainers.kernels.divergence import REVERSE_KL
from trainers.losses.custom import CustomLoss, TokenScores, import_loss, loss_metrics
from trainers.losses.objectives import Metrics, loss_name

LOSSES = ("grpo", "dr_grpo", "gspo", "cispo", "rloo")
_SEQUENCE_LEVEL = ("gspo", "rloo")  # these have one importance ratio for a whole completion
_CISPO_CLIP_HIGH = 4.0
_STD_EPSILON = 1e-4


@dataclass(frozen=True)
class TokenBatch:
    """The loss's constant inputs. Each tensor has one value for each completion token that gets a forward pass."""

    episode_index: Tensor  # the index of the token's episode in the batch
    length: Tensor  # of that episode's completion
    advantage: Tensor
    weight: Tensor  # of the token's term in the step's loss
    old: Tensor | None  # the log-probability before the batch's first update; None during that update
    reference: Tensor | None  # the reference's log-probability; None if the KL is exact or unused
    sampler: Tensor | None  # the log-probability that a server reported; None with the built-in sampler

    def __getitem__(self, index: Tensor) -> Self:
        return replace(self, **{name: column[index] for name, column in self._columns().items()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: to_device(column, device) for name, column in self._columns().items()})

    def _columns(self) -> dict[str, Tensor]:
        return {item.name: column for item in fields(self) if (column := getattr(self, item.name)) is not None}


@dataclass(frozen=True)
class PolicyLoss:
    """One of `LOSSES`, with its advantages, its normalization and its metrics."""

    name: str
    mode: Mode
    custom: CustomLoss | None  # replaces the clipped objective, but keeps the advantages and weights of grpo
    batch_episodes: int  # how many episodes the batch has
    max_new_tokens: int
    mix: float = REVERSE_KL  # the divergence in the third row of the scores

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
    def needs_every_token(self) -> bool:
        """An advantage of 0 gives no gradient, so its episode needs no pass unless the loss has other terms."""
        return bool(self.mode.beta or self.mode.router_weight or self.custom)

    @property
    def needs_reference_scores(self) -> bool:
        return self.mode.beta > 0 and self.mode.kl != "exact"

    @property
    def has_kl_in_reward(self) -> bool:
        return self.name == "rloo" and self.needs_reference_scores

    def advantages(self, rewards: Tensor) -> tuple[Tensor, float]:
        """The advantages for [prompts, samples] rewards, and the fraction of groups whose rewards are all equal.

        NaN marks a missing reward. It gets an advantage of 0, and is left out of its group's mean.
        """
        counts = rewards.isfinite().sum(1, keepdim=True)
        # Subtract each group's first reward, so that equal rewards give advantages of exactly 0.
        rewards = rewards - rewards.gather(1, rewards.isfinite().int().argmax(1, keepdim=True))
        centred = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num()
        others = (counts - 1).clamp(min=1)
        std = (centred.square().sum(1, keepdim=True) / others).sqrt()
        advantages = centred * counts / others if self.name == "rloo" else centred  # leave-one-out baseline
        scale = self.mode.scale_advantages
        if scale or (scale is None and self.name not in ("dr_grpo", "rloo")):
            advantages = advantages / (std + _STD_EPSILON)
        zero_std = (counts > 1) & std.isclose(torch.zeros_like(std))
        return advantages.float(), zero_std.float().mean().item()

    def weights(self, lengths: Tensor, kept_tokens: int) -> Tensor:
        """For each completion of these lengths, the weight of one of its tokens in the step's loss."""
        if self.name in _SEQUENCE_LEVEL:
            return 1 / (lengths * self.batch_episodes)
        total = self.batch_episodes * self.max_new_tokens if self.name == "dr_grpo" else max(kept_tokens, 1)
        return torch.ones(len(lengths)) / total

    def dropped_loss(self, advantages: Tensor) -> float:
        """The constant that dropped episodes add to the loss: rloo counts each one with a ratio of 1."""
        return -advantages.sum().item() / self.batch_episodes if self.name == "rloo" else 0.0

    def __call__(self, scores: Tensor, tokens: TokenBatch) -> Tensor:
        """These tokens' part of the step's loss. The rows of `scores` are log-probability, entropy and KL."""
        ratio, advantage = self._ratios(scores[0], tokens), tokens.advantage
        if self.custom:
            terms = self.custom(_custom_input(scores, tokens), self.mode)
        elif self.name == "cispo":
            terms = -ratio.detach().clamp(max=self.clip_range[1]) * advantage * scores[0]
        else:
            terms = -torch.minimum(ratio * advantage, ratio.clamp(*self.clip_range) * advantage)
        if tokens.sampler is not None:
            terms = terms * self._importance_weights(scores[0], tokens)
        if self.mode.beta and not self.has_kl_in_reward:
            # rloo penalizes the sum of a completion's KL and not the mean, also when the KL is exact.
            terms = terms + self.mode.beta * self._kl(scores, tokens) * (tokens.length if self.name == "rloo" else 1)
        return (terms * tokens.weight).sum()

    def metrics(self, scores: Tensor, tokens: TokenBatch, kept_tokens: int) -> Metrics:
        """The metrics of a whole step. Kept tokens without a forward pass count as not clipped."""
        ratio, advantage = self._ratios(scores[0], tokens), tokens.advantage
        low, high = (ratio < self.clip_range[0]) & (advantage < 0), (ratio > self.clip_range[1]) & (advantage > 0)
        clipped = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
        weight = tokens.weight if self.name in _SEQUENCE_LEVEL else 1 / max(kept_tokens, 1)
        masks = {} if self.custom else {"cispo_clip_ratio": high} if self.name == "cispo" else clipped
        logged = {name: (mask * weight).sum() for name, mask in masks.items()}
        if self.mode.beta and kept_tokens:
            logged["kl"] = self._kl(scores, tokens).mean()
        if tokens.sampler is not None and len(ratio):
            gaps = (_old_log_probs(scores[0], tokens) - tokens.sampler).abs()
            logged |= {f"sampling/sampling_logp_difference/{name}": getattr(gaps, name)() for name in ("mean", "max")}
            weights = self._importance_weights(scores[0], tokens)
            for name in ("min", "mean", "max"):
                logged[f"sampling/importance_sampling_ratio/{name}"] = getattr(weights, name)()
        return {name: value.item() for name, value in logged.items()}

    def custom_metrics(self, scores: Tensor, tokens: TokenBatch) -> Metrics:
        return loss_metrics(self.custom, _custom_input(scores, tokens), self.mode) if len(tokens.length) else {}

    def _ratios(self, log_probs: Tensor, tokens: TokenBatch) -> Tensor:
        """The importance ratio of the current policy to the old one: each token's own, or that of its completion."""
        log_ratio = log_probs - _old_log_probs(log_probs, tokens)
        if self.name not in _SEQUENCE_LEVEL:
            return log_ratio.exp()
        episode = tokens.episode_index
        sums = log_ratio.new_zeros(self.batch_episodes).index_add(0, episode, log_ratio.detach())[episode]
        # Each token gets its completion's ratio as a value, but only its own part of the ratio's gradient.
        gradient = log_probs - log_probs.detach()
        if self.name == "gspo":
            return (sums / tokens.length).exp() * (1 + gradient)
        return sums.exp() * (1 + gradient * tokens.length)

    def _importance_weights(self, log_probs: Tensor, tokens: TokenBatch) -> Tensor:
        """Truncated importance sampling, which corrects for the gap between the server's policy and the old one."""
        assert tokens.sampler is not None
        return (_old_log_probs(log_probs, tokens) - tokens.sampler).exp().clamp(max=self.mode.importance_cap)

    def _kl(self, scores: Tensor, tokens: TokenBatch) -> Tensor:
        if tokens.reference is None:
            return scores[2]
        old = _old_log_probs(scores[0], tokens)
        if self.has_kl_in_reward:
            return old - tokens.reference
        log_ratio = tokens.reference - scores[0]
        # Schulman's k3, times the ratio, which makes its gradient that of the KL (DeepSeek-V3.2, arXiv 2512.02556).
        return (log_ratio.exp() - log_ratio - 1) * (scores[0] - old).exp()


def _custom_input(scores: Tensor, tokens: TokenBatch) -> TokenScores:
    return TokenScores(scores[0], _old_log_probs(scores[0], tokens), tokens.advantage, tokens.length)


def _old_log_probs(log_probs: Tensor, tokens: TokenBatch) -> Tensor:
    return log_probs.detach() if tokens.old is None else tokens.old

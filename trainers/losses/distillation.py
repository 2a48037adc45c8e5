"""The loss of `mode=distill`: the mean over a step's completion tokens of the divergence from the teacher.

With a reward it adds to GRPO's loss, which has the same normalization.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from conf.schema import Config, Mode
from data.errors import UserError
from trainers.kernels.divergence import FORWARD_KL, REVERSE_KL
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import PolicyLoss, TokenBatch

DIVERGENCES = ("reverse_kl", "forward_kl", "jsd")


def mix_of(mode: Mode) -> float:
    """The divergence that `mode.loss` names, as the `mix` of trainers/kernels/divergence.py."""
    if mode.loss_name not in DIVERGENCES:
        raise UserError(f"mode.loss={mode.loss} is not a loss of {mode.name}. Choose one of: {', '.join(DIVERGENCES)}.")
    return {"reverse_kl": REVERSE_KL, "forward_kl": FORWARD_KL}.get(mode.loss_name, mode.mix)


@dataclass(frozen=True)
class DistillationLoss(PolicyLoss):
    teacher_weight: float = 1.0
    has_policy_terms: bool = False  # from a reward, or from `mode.beta`

    @classmethod
    def of(cls, config: Config) -> "DistillationLoss":
        mode, plain = config.mode, PolicyLoss.of(replace(config, mode=replace(config.mode, loss="grpo")))
        sizes, has_policy_terms = (
            (plain.batch_episodes, plain.max_new_tokens),
            config.learns_from_reward or mode.beta > 0,
        )
        return cls(plain.name, plain.mode, None, *sizes, mix_of(mode), config.teacher.weight, has_policy_terms)

    @property
    def needs_every_token(self) -> bool:
        return True

    def __call__(self, scores: Tensor, tokens: TokenBatch) -> Tensor:
        loss = self.teacher_weight * (scores[2] * tokens.weight).sum()
        return loss + super().__call__(scores, tokens) if self.has_policy_terms else loss

    def metrics(self, scores: Tensor, tokens: TokenBatch, kept_tokens: int) -> Metrics:
        if not self.has_policy_terms:
            return {}
        return super().metrics(scores, tokens, kept_tokens) | {"teacher_loss": (scores[2] * tokens.weight).sum().item()}

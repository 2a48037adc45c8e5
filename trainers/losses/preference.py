"""The offline losses: pure functions of scores that return one value for each pair or example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from conf.schema import Mode


@dataclass(frozen=True)
class Scores:
    policy: Tensor  # [responses] log-probability of the trained tokens
    reference: Tensor  # the same under the reference; zeros for a reference-free loss
    tokens: Tensor  # [responses] how many tokens are trained

    @property
    def log_ratio(self) -> Tensor:
        return self.policy - self.reference

    @property
    def mean_log_ratio(self) -> Tensor:
        """The log-ratio per token. Without a reference, this is the mean log-probability."""
        return self.log_ratio / self.tokens

    def __getitem__(self, index: Tensor) -> "Scores":
        return Scores(self.policy[index], self.reference[index], self.tokens[index])


PairLoss = Callable[[Scores, Scores, Mode], Tensor]
LabelLoss = Callable[[Scores, Tensor, Tensor, Mode], Tensor]


def _margin(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    return mode.beta * (chosen.log_ratio - rejected.log_ratio)


def _logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def nll(scores: Scores, mode: Mode) -> Tensor:
    """SFT's negative log-likelihood. Its sum is divided by the step's tokens."""
    return -scores.policy


def sigmoid(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """DPO (Rafailov et al., 2023, arXiv 2305.18290, eq. 7), with the label smoothing of conservative DPO."""
    return _logistic(_margin(chosen, rejected, mode), mode.label_smoothing)


def hinge(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """SLiC's hinge (Zhao et al., 2023, arXiv 2305.10425) on log-ratios, as in RSO (Liu et al., arXiv 2309.06657)."""
    return torch.relu(1 - _margin(chosen, rejected, mode))


def ipo(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """IPO (Azar et al., 2023, arXiv 2310.12036, eq. 17), on log-ratios averaged over tokens."""
    return (chosen.mean_log_ratio - rejected.mean_log_ratio - 1 / (2 * mode.beta)) ** 2


def robust(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """Robust DPO (Chowdhury et al., 2024, arXiv 2403.00409): unbiased when labels are flipped at a known rate."""
    margin, flipped = _margin(chosen, rejected, mode), mode.label_smoothing
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


def apo_zero(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """APO (D'Oosterlinck et al., 2024, arXiv 2408.06266, eq. 7), plus 1: the chosen rises, the rejected falls."""
    return torch.sigmoid(-mode.beta * chosen.log_ratio) + torch.sigmoid(mode.beta * rejected.log_ratio)


def apo_down(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """APO (D'Oosterlinck et al., 2024, arXiv 2408.06266, eq. 8), plus 1: both fall, the rejected further."""
    return torch.sigmoid(mode.beta * chosen.log_ratio) + torch.sigmoid(-_margin(chosen, rejected, mode))


def sppo_hard(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """SPPO (Wu et al., 2024, arXiv 2405.00675), with win probabilities of 1 and 0."""
    target = 1 / (2 * mode.beta)
    return (chosen.log_ratio - target) ** 2 + (rejected.log_ratio + target) ** 2


def nca_pair(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """Noise-contrastive alignment on pairs (Chen et al., 2024, arXiv 2402.05369)."""
    chosen_reward, rejected_reward = mode.beta * chosen.log_ratio, mode.beta * rejected.log_ratio
    return -logsigmoid(chosen_reward) - (logsigmoid(-chosen_reward) + logsigmoid(-rejected_reward)) / 2


def bco_pair(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """Binary classifier optimization (Jung et al., 2024, arXiv 2404.04656), without its running reward shift."""
    return -logsigmoid(mode.beta * chosen.log_ratio) - logsigmoid(-mode.beta * rejected.log_ratio)


def discopop(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """DiscoPOP (Lu et al., 2024, arXiv 2406.08414, eq. 5): logistic for a wrong pair, exponential for a right one."""
    margin = _margin(chosen, rejected, mode)
    gate = margin / mode.tau
    # One exponential for both factors, since exp(-margin) alone overflows where its weight is 0.
    return torch.exp(logsigmoid(gate) - margin) - torch.sigmoid(-gate) * logsigmoid(margin)


def sigmoid_norm(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """Length-normalised DPO (Lambert et al., 2024, arXiv 2411.15124)."""
    return -logsigmoid(mode.beta * (chosen.mean_log_ratio - rejected.mean_log_ratio))


def simpo(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """SimPO (Meng et al., 2024, arXiv 2405.14734). It has no reference."""
    margin = mode.beta * (chosen.mean_log_ratio - rejected.mean_log_ratio)
    return _logistic(margin - mode.gamma, mode.label_smoothing)


def orpo(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """ORPO's odds-ratio term (Hong et al., 2024, arXiv 2403.07691, eq. 7), with beta as its lambda.

    It has no reference. Its other term is the SFT term, at a weight of 1.
    """

    def log_odds(side: Scores) -> Tensor:
        mean = side.mean_log_ratio.clamp(max=-1e-7)  # a probability of 1 has infinite odds
        return mean - torch.log(-torch.expm1(mean))

    return -mode.beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


def kto(scores: Scores, desirable: Tensor, kl: Tensor, mode: Mode) -> Tensor:
    """KTO (Ethayarajh et al., 2024, arXiv 2402.01306), before its class weights."""
    gain = mode.beta * (scores.log_ratio - kl)
    return 1 - torch.sigmoid(torch.where(desirable, gain, -gain))


def apo_zero_unpaired(scores: Scores, desirable: Tensor, kl: Tensor, mode: Mode) -> Tensor:
    """APO-zero on single completions (D'Oosterlinck et al., 2024, arXiv 2408.06266): KTO with its KL held at 0."""
    return kto(scores, desirable, torch.zeros_like(kl), mode)


def bradley_terry(chosen: Scores, rejected: Scores, mode: Mode) -> Tensor:
    """A reward model's loss (Rafailov et al., 2023, arXiv 2305.18290, eq. 2). Its scores are rewards."""
    return -logsigmoid(chosen.policy - rejected.policy)


# `mode.loss` names one of these functions. The first in each list is its mode's default.
PAIR_LOSSES: list[PairLoss] = [
    *(sigmoid, hinge, ipo, robust, apo_zero, apo_down, sppo_hard, nca_pair, bco_pair, discopop, sigmoid_norm),
    *(simpo, orpo),
]
LABEL_LOSSES: list[LabelLoss] = [kto, apo_zero_unpaired]
REWARD_LOSSES: list[PairLoss] = [bradley_terry]
TARGET_LOSSES = [nll]
REFERENCE_FREE = [nll, simpo, orpo, bradley_terry]
LENGTH_NORMALIZED: list[PairLoss] = [ipo, sigmoid_norm, simpo, orpo]  # these compare means over tokens, not sums
WITH_SFT_TERM: list[PairLoss] = [orpo]  # at a weight of 1, besides `mode.sft_weight`
WITHOUT_KL: list[LabelLoss] = [apo_zero_unpaired]  # these need no mismatched rows


def needs_reference(loss: object) -> bool:
    """Whether the loss reads reference scores. A user's loss opts out with the attribute `reference_free`."""
    return loss not in REFERENCE_FREE and not getattr(loss, "reference_free", False)

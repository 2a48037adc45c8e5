"""The objectives of the offline modes. Each combines a view of the data, a collator, a loss and its metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conf.schema import Mode
from data.batching.batches import to_device
from data.batching.collators import Counts, Step, collate, collate_kto
from data.errors import UserError
from data.examples import Example
from trainers.losses import preference
from trainers.losses.custom import import_loss, loss_metrics
from trainers.losses.preference import Scores

Metrics = dict[str, float]


@dataclass(frozen=True)
class Totals:
    """The values of a whole step that each micro-batch's loss needs."""

    counts: Counts
    kl: Tensor  # KTO's reference point, a single number


@dataclass(frozen=True)
class Objective:
    view: str  # which parts of a row it trains on; see data.tokens.views
    collate: Callable[[list[Example], int], Step]
    loss: Callable[[Scores, Sequence[Example], Totals], Tensor]  # these examples' part of the step's loss
    metrics: Callable[[Scores, Sequence[Example], Totals], Metrics]
    uses_reference: bool = True
    # The reward margin of each pair or labelled example. It is negative where the policy is wrong.
    margins: Callable[[Scores, Sequence[Example], Totals], Tensor] | None = None
    router_weight: float = 0.0  # the weight of `router_loss`, which the trainer adds

    @property
    def min_batch_size(self) -> int:
        """The smallest usable batch size. KTO's KL estimate needs a second row to mismatch with."""
        return 2 if self.collate is collate_kto else 1


def make_objective(mode: Mode) -> Objective:
    if mode.algorithm and mode.has_implicit_reward and not mode.beta:  # the config's checks know only the mode's loss
        raise UserError(f"With mode.beta=0, {mode.loss_name} has no gradient. Set mode.beta, for example to 0.1.")
    objective = {"targets": _sft, "pairs": _pairwise, "labels": _kto}[mode.loss_input](mode)
    return replace(objective, router_weight=mode.router_weight)


def loss_name(mode: Mode, names: Sequence[str]) -> str:
    """The built-in loss that `mode.loss` names. Without a name, or with a custom loss, it is the first of `names`."""
    name = mode.loss if mode.loss and not mode.has_custom_loss else names[0]
    if name not in names:
        raise UserError(
            f"mode.loss={name} is not a loss of {mode.trains_as}. Choose one of: {', '.join(names)}; "
            "or name your own, as file.py:function."
        )
    return name


def _choose(mode: Mode, known: Sequence[Any]) -> Any:
    by_name = {loss.__name__: loss for loss in known}
    return import_loss(mode) if mode.has_custom_loss else by_name[loss_name(mode, list(by_name))]


def chosen_and_rejected(scores: Scores, examples: Sequence[Example]) -> tuple[Scores, Scores]:
    """The chosen and the rejected scores, each with one entry for every pair."""
    positions, start = [], 0
    for example in examples:
        positions += [(start + chosen, start + rejected) for chosen, rejected in example.pairs]
        start += len(example.responses)
    sides = to_device(torch.tensor(positions), scores.policy.device)
    return scores[sides[:, 0]], scores[sides[:, 1]]


def router_loss(balances: Tensor, examples: Sequence[Example], totals: Totals) -> Tensor:
    """These examples' part of the step's load-balancing loss: a mean over examples of the mean over their responses."""
    weights = [1 / len(example.responses) for example in examples for _ in example.responses]
    return (balances * to_device(torch.tensor(weights), balances.device)).sum() / totals.counts.examples


def accuracy(margins: Tensor) -> float:
    """The fraction of positive margins. A tie counts half, so a policy that equals its reference scores 0.5."""
    return ((margins.sign() + 1) / 2).mean().item()


def _rewards(scores: Scores, mode: Mode, uses_reference: bool) -> Tensor:
    if mode.trains_reward_model:
        return scores.policy
    return mode.beta * (scores.log_ratio if uses_reference else scores.mean_log_ratio)


def _side_metrics(chosen: Scores, rejected: Scores, mode: Mode, uses_reference: bool) -> Metrics:
    metrics = {}
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if len(side.policy):
            metrics[f"rewards/{name}"] = _rewards(side, mode, uses_reference).mean().item()
            if not mode.trains_reward_model:  # a reward model's scores are not log-probabilities
                metrics[f"logps/{name}"] = side.policy.mean().item()
    if len(chosen.policy) and len(rejected.policy):
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return metrics


def _sft_term(preferred: Tensor, totals: Totals) -> Tensor:
    """These completions' part of the step's SFT loss. `preferred` holds chosen or desirable log-probabilities."""
    return -preferred.sum() / max(totals.counts.preferred_tokens, 1)


def _sft(mode: Mode) -> Objective:
    example_loss = _choose(mode, preference.TARGET_LOSSES)

    def loss(scores: Scores, examples: Sequence[Example], totals: Totals) -> Tensor:
        return example_loss(scores, mode).sum() / totals.counts.tokens

    def metrics(scores: Scores, examples: Sequence[Example], totals: Totals) -> Metrics:
        return loss_metrics(example_loss, scores, mode) | {"logps/chosen": scores.policy.mean().item()}

    return Objective("targets", collate, loss, metrics, preference.needs_reference(example_loss))


def _pairwise(mode: Mode) -> Objective:
    pair_loss = _choose(mode, preference.REWARD_LOSSES if mode.trains_reward_model else preference.PAIR_LOSSES)
    uses_reference = preference.needs_reference(pair_loss)
    sft_weight = mode.sft_weight + (pair_loss in preference.WITH_SFT_TERM)

    def loss(scores: Scores, examples: Sequence[Example], totals: Totals) -> Tensor:
        chosen, rejected = chosen_and_rejected(scores, examples)
        main = pair_loss(chosen, rejected, mode).sum() / totals.counts.pairs
        return main + sft_weight * _sft_term(chosen.policy, totals)

    def reward_margins(chosen: Scores, rejected: Scores) -> Tensor:
        return _rewards(chosen, mode, uses_reference) - _rewards(rejected, mode, uses_reference)

    def margins(scores: Scores, examples: Sequence[Example], totals: Totals) -> Tensor:
        chosen, rejected = chosen_and_rejected(scores, examples)
        if pair_loss in preference.LENGTH_NORMALIZED:
            return mode.beta * (chosen.mean_log_ratio - rejected.mean_log_ratio)
        return reward_margins(chosen, rejected)

    def metrics(scores: Scores, examples: Sequence[Example], totals: Totals) -> Metrics:
        sides = chosen_and_rejected(scores, examples)
        logged = loss_metrics(pair_loss, *sides, mode) | _side_metrics(*sides, mode, uses_reference)
        return logged | {"rewards/accuracies": accuracy(reward_margins(*sides))}

    return Objective("pairs", collate, loss, metrics, uses_reference, margins)


def _kto(mode: Mode) -> Objective:
    label_loss = _choose(mode, preference.LABEL_LOSSES)
    uses_reference = preference.needs_reference(label_loss)
    estimates_kl = uses_reference and label_loss not in preference.WITHOUT_KL

    def labels(scores: Scores, examples: Sequence[Example]) -> Tensor:
        return to_device(torch.tensor([example.label for example in examples]), scores.policy.device)

    def loss(scores: Scores, examples: Sequence[Example], totals: Totals) -> Tensor:
        desirable = labels(scores, examples)
        weights = torch.where(desirable, mode.desirable_weight, mode.undesirable_weight)
        main = (weights * label_loss(scores, desirable, totals.kl, mode)).sum() / totals.counts.examples
        return main + mode.sft_weight * _sft_term(scores.policy * desirable, totals)

    def margins(scores: Scores, examples: Sequence[Example], totals: Totals) -> Tensor:
        gain = _rewards(scores, mode, uses_reference) - mode.beta * totals.kl
        return torch.where(labels(scores, examples), gain, -gain)

    def metrics(scores: Scores, examples: Sequence[Example], totals: Totals) -> Metrics:
        desirable = labels(scores, examples)
        logged = loss_metrics(label_loss, scores, desirable, totals.kl, mode)
        logged |= _side_metrics(scores[desirable], scores[~desirable], mode, uses_reference)
        logged["rewards/accuracies"] = accuracy(margins(scores, examples, totals))
        return logged | ({"kl": totals.kl.item()} if estimates_kl else {})

    return Objective("labels", collate_kto if estimates_kl else collate, loss, metrics, uses_reference, margins)

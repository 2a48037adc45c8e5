"""The statistics of a policy's samples beside the reference's: reward, KL and win rate, with their errors."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from pipeline.sampled.rollouts import Rollout
from trainers.objectives.objectives import Metrics


def wilson_interval(rate: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% score interval of a proportion (Wilson, 1927)."""
    centre = rate + z * z / (2 * count)
    spread = z * math.sqrt(rate * (1 - rate) / count + z * z / (4 * count * count))
    return (centre - spread) / (1 + z * z / count), (centre + spread) / (1 + z * z / count)


def sample_metrics(ours: Sequence[Rollout], theirs: Sequence[Rollout], log_ratios: Sequence[float]) -> Metrics:
    """The reward, KL, win rate and length of the policy's samples (`ours`) beside the reference's (`theirs`).

    Errors and intervals count prompts, as one prompt's samples are not independent.
    """

    def by_prompt(values: Sequence[float]) -> list[float]:
        groups: dict[int, list[float]] = {}
        for rollout, value in zip(ours, values, strict=True):
            groups.setdefault(rollout.index, []).append(value)
        return [fmean(group) for group in groups.values()]

    metrics = {}
    for name, values in (("reward", [rollout.score for rollout in ours]), ("kl", log_ratios)):
        means = by_prompt(values)
        metrics[name] = fmean(means)
        if len(means) > 1:
            metrics[f"{name}_stderr"] = stdev(means) / math.sqrt(len(means))
    wins = by_prompt(
        [0.5 if a.score == b.score else float(a.score > b.score) for a, b in zip(ours, theirs, strict=True)]
    )
    metrics["win_rate"] = fmean(wins)
    metrics["win_rate_low"], metrics["win_rate_high"] = wilson_interval(metrics["win_rate"], len(wins))
    metrics["reference_reward"] = fmean(rollout.score for rollout in theirs)
    metrics["length"] = fmean(len(rollout.reply_ids) for rollout in ours)
    metrics["finished"] = fmean(rollout.finished for rollout in ours)
    return metrics | {f"reward/{name}": fmean(rollout.terms[name] for rollout in ours) for name in ours[0].terms}

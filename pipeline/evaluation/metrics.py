"""The statistics of a policy's samples against the reference's: reward, KL and win rate, with standard errors.

Errors and intervals are computed over prompts, since one prompt's samples are not independent.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from data.episodes import Episode
from pipeline.reporting.intervals import wilson_interval
from trainers.losses.objectives import Metrics


def sample_metrics(policy: Sequence[Episode], reference: Sequence[Episode], log_ratios: Sequence[float]) -> Metrics:
    """The reward, KL, win rate and length of the policy's samples, against the reference's.

    A sample without a reward is left out of the metrics that need one, and a metric without samples is omitted.
    """
    metrics = _mean("reward", policy, [episode.reward for episode in policy]) | _mean("kl", policy, log_ratios)
    metrics |= _win_rate(policy, [_win_score(a.reward, b.reward) for a, b in zip(policy, reference, strict=True)])
    if means := _by_prompt(reference, [episode.reward for episode in reference]):
        metrics["reference_reward"] = fmean(means)
    metrics |= length_metrics(policy)
    if unscored := fmean(episode.reward is None for episode in policy):
        metrics["unscored"] = unscored
    for name in dict.fromkeys(name for episode in policy for name in episode.terms):
        metrics[f"reward/{name}"] = fmean(episode.terms[name] for episode in policy if name in episode.terms)
        if skipped := fmean(name not in episode.terms for episode in policy):
            metrics[f"unscored/{name}"] = skipped
    return metrics


def unrewarded_metrics(policy: Sequence[Episode], reference: Sequence[Episode], log_ratios: Sequence[float]) -> Metrics:
    """The metrics that need no reward: the KL, and each model's mean length and share of finished completions."""
    return _mean("kl", policy, log_ratios) | length_metrics(policy) | length_metrics(reference, "reference_")


def comparison_metrics(policy: Sequence[Episode], results: Sequence[tuple[float, float] | None]) -> Metrics:
    """A judge's win rate, from each sample's result in both orders, and how often the two orders disagree."""
    metrics = _win_rate(policy, [fmean(result) if result else None for result in results])
    if read := [result for result in results if result]:
        metrics["orders_disagree"] = fmean(first != second for first, second in read)
    return metrics | {"unreadable": fmean(result is None for result in results)}


def per_token(name: str, episodes: Sequence[Episode], sums: Sequence[float]) -> Metrics:
    """The mean over all tokens, from each episode's sum, and the standard error of that ratio."""
    totals, counts = _by_prompt(episodes, sums), _by_prompt(episodes, [len(e.completion_ids) for e in episodes])
    mean = sum(sums) / sum(len(episode.completion_ids) for episode in episodes)
    if len(totals) < 2:
        return {name: mean}
    spread = stdev(total - mean * count for total, count in zip(totals, counts, strict=True))
    return {name: mean, f"{name}_stderr": spread / fmean(counts) / math.sqrt(len(totals))}


def _mean(name: str, episodes: Sequence[Episode], values: Sequence[float | None]) -> Metrics:
    """The mean over prompts and its standard error, each if there are enough values for it."""
    means = _by_prompt(episodes, values)
    error = {f"{name}_stderr": stdev(means) / math.sqrt(len(means))} if len(means) > 1 else {}
    return ({name: fmean(means)} if means else {}) | error


def length_metrics(episodes: Sequence[Episode], prefix: str = "") -> Metrics:
    return {
        f"{prefix}length": fmean(len(episode.completion_ids) for episode in episodes),
        f"{prefix}finished": fmean(episode.finished for episode in episodes),
    }


def _win_score(policy: float | None, reference: float | None) -> float | None:
    if policy is None or reference is None:
        return None
    return 0.5 if policy == reference else float(policy > reference)


def _win_rate(policy: Sequence[Episode], results: Sequence[float | None]) -> Metrics:
    if not (wins := _by_prompt(policy, results)):
        return {}
    low, high = wilson_interval(fmean(wins), len(wins))
    return {"win_rate": fmean(wins), "win_rate_low": low, "win_rate_high": high}


def _by_prompt(episodes: Sequence[Episode], values: Iterable[float | None]) -> list[float]:
    """Each prompt's mean of the values that are not None."""
    groups: dict[int, list[float]] = {}
    for episode, value in zip(episodes, values, strict=True):
        if value is not None:
            groups.setdefault(episode.row.index, []).append(value)
    return [fmean(group) for group in groups.values()]

"""The statistics of a policy's samples beside the reference's: reward, KL and win rate, with their errors.

Errors and intervals count prompts, as one prompt's samples are not independent.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from data.episodes import Episode
from pipeline.reporting.intervals import wilson_interval
from trainers.losses.objectives import Metrics


def sample_metrics(ours: Sequence[Episode], theirs: Sequence[Episode], log_ratios: Sequence[float]) -> Metrics:
    """The reward, KL, win rate and length of the policy's samples (`ours`) beside the reference's (`theirs`).

    A sample without a reward is left out of the figures that need one, and a figure of no samples is left out.
    """
    metrics = _mean("reward", ours, [episode.reward for episode in ours]) | _mean("kl", ours, log_ratios)
    metrics |= _win_rate(ours, [_result(a.reward, b.reward) for a, b in zip(ours, theirs, strict=True)])
    if means := _by_prompt(theirs, [episode.reward for episode in theirs]):
        metrics["reference_reward"] = fmean(means)
    metrics |= _lengths(ours)
    if unscored := fmean(episode.reward is None for episode in ours):
        metrics["unscored"] = unscored
    for name in dict.fromkeys(name for episode in ours for name in episode.terms):
        metrics[f"reward/{name}"] = fmean(episode.terms[name] for episode in ours if name in episode.terms)
        if skipped := fmean(name not in episode.terms for episode in ours):
            metrics[f"unscored/{name}"] = skipped
    return metrics


def unrewarded_metrics(ours: Sequence[Episode], theirs: Sequence[Episode], log_ratios: Sequence[float]) -> Metrics:
    """What samples tell without a reward: the KL, and each model's length and share of replies that ended."""
    return _mean("kl", ours, log_ratios) | _lengths(ours) | _lengths(theirs, "reference_")


def comparison_metrics(ours: Sequence[Episode], results: Sequence[tuple[float, float] | None]) -> Metrics:
    """A judge's win rate, from each sample's result in both orders, and how often the two orders disagree."""
    metrics = _win_rate(ours, [fmean(result) if result else None for result in results])
    if read := [result for result in results if result]:
        metrics["orders_disagree"] = fmean(first != second for first, second in read)
    return metrics | {"unreadable": fmean(result is None for result in results)}


def _mean(name: str, episodes: Sequence[Episode], values: Sequence[float | None]) -> Metrics:
    """The mean over prompts and its standard error, as far as there are values for them."""
    means = _by_prompt(episodes, values)
    error = {f"{name}_stderr": stdev(means) / math.sqrt(len(means))} if len(means) > 1 else {}
    return ({name: fmean(means)} if means else {}) | error


def _lengths(episodes: Sequence[Episode], prefix: str = "") -> Metrics:
    return {
        f"{prefix}length": fmean(len(episode.completion_ids) for episode in episodes),
        f"{prefix}finished": fmean(episode.finished for episode in episodes),
    }


def _result(ours: float | None, theirs: float | None) -> float | None:
    if ours is None or theirs is None:
        return None
    return 0.5 if ours == theirs else float(ours > theirs)


def _win_rate(ours: Sequence[Episode], results: Sequence[float | None]) -> Metrics:
    if not (wins := _by_prompt(ours, results)):
        return {}
    low, high = wilson_interval(fmean(wins), len(wins))
    return {"win_rate": fmean(wins), "win_rate_low": low, "win_rate_high": high}


def _by_prompt(episodes: Sequence[Episode], values: Iterable[float | None]) -> list[float]:
    """Each prompt's mean of the values that there are."""
    groups: dict[int, list[float]] = {}
    for episode, value in zip(episodes, values, strict=True):
        if value is not None:
            groups.setdefault(episode.row.index, []).append(value)
    return [fmean(group) for group in groups.values()]

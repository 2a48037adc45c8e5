"""95% intervals of rates, and the count behind a held-out accuracy."""

import math
from collections import Counter
from collections.abc import Sequence

from data.examples import Example
from pipeline.runs.summary import AccuracyCount, Summary

ACCURACY = "rewards/accuracies"


def wilson_interval(rate: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """The 95% score interval of a proportion (Wilson, 1927)."""
    centre = rate + z * z / (2 * count)
    spread = z * math.sqrt(rate * (1 - rate) / count + z * z / (4 * count * count))
    return (centre - spread) / (1 + z * z / count), (centre + spread) / (1 + z * z / count)


def accuracy_counts(examples: Sequence[Example], sources: Sequence[str]) -> dict[str, AccuracyCount]:
    """The count behind each accuracy, by its metric's name: over all examples and, in a mix, over each source's."""
    counts = {ACCURACY: _count(examples)}
    for name in dict.fromkeys(sources) if len(set(sources)) > 1 else ():
        own = [example for example, source in zip(examples, sources, strict=True) if source == name]
        counts[f"{name}/{ACCURACY}"] = _count(own)
    return counts


def _count(examples: Sequence[Example]) -> AccuracyCount:
    """The pairs or labelled replies, and how many independent ones they are worth at least.

    At worst, those of one prompt are all right or all wrong. The accuracy is then a mean over prompts, weighted by
    their numbers of cases, and such a mean varies as one of (sum of weights)^2 / (sum of squared weights) cases does.
    """
    by_prompt: Counter[tuple[int, ...]] = Counter()
    for example in examples:
        by_prompt[tuple(example.prompt)] += len(example.pairs) or 1
    sizes = list(by_prompt.values())
    unit = "pairs" if examples[0].pairs else "labelled replies"
    return AccuracyCount(sum(sizes), unit, len(sizes), sum(sizes) ** 2 / sum(size * size for size in sizes))


def accuracy_interval(summary: Summary, name: str, value: float) -> tuple[float, float] | None:
    """The interval around a value of the held-out metric `name`, if that is an accuracy whose count was recorded."""
    if not (count := (summary.accuracy_counts or {}).get(name)):
        return None
    low, high = wilson_interval(value, count.independent)
    return max(low, 0.0), min(high, 1.0)


def describe_intervals(summary: Summary) -> str:
    """What the intervals count, for the reader."""
    if not (count := (summary.accuracy_counts or {}).get(ACCURACY)):
        return ""
    cases = f"Intervals are Wilson's, on {count.cases:,} held-out {count.unit}"
    if count.cases == count.prompts:
        return f"{cases}, each with its own prompt."
    return f"{cases} that count as {count.independent:,.0f}, since those of one prompt are not independent."

"""95% confidence intervals of rates, such as a held-out accuracy."""

import math

from pipeline.runs.summary import Summary

ACCURACY = "rewards/accuracies"


def wilson_interval(rate: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """The 95% score interval of a proportion (Wilson, 1927)."""
    centre = rate + z * z / (2 * count)
    margin = z * math.sqrt(rate * (1 - rate) / count + z * z / (4 * count * count))
    return (centre - margin) / (1 + z * z / count), (centre + margin) / (1 + z * z / count)


def accuracy_interval(summary: Summary, name: str, value: float) -> tuple[float, float] | None:
    """The interval around a value of the held-out metric `name`, if that is an accuracy whose count was recorded."""
    if not (count := (summary.accuracy_counts or {}).get(name)):
        return None
    low, high = wilson_interval(value, count.independent)
    return max(low, 0.0), min(high, 1.0)


def describe_intervals(summary: Summary) -> str:
    """A sentence that says which cases the intervals are based on."""
    if not (count := (summary.accuracy_counts or {}).get(ACCURACY)):
        return ""
    cases = f"Intervals are Wilson's, on {count.cases:,} held-out {count.unit}"
    if count.cases == count.prompts:
        return f"{cases}, each with its own prompt."
    return f"{cases} that count as {count.independent:,.0f}, since cases with the same prompt are not independent."

"""95% confidence intervals of held-out metrics."""

import math
from collections.abc import Sequence

from pipeline.runs.summary import Summary

ACCURACY = "rewards/accuracies"
Z_95 = 1.96


def wilson_interval(rate: float, count: float, z: float = Z_95) -> tuple[float, float]:
    """The 95% score interval of a proportion (Wilson, 1927)."""
    centre = rate + z * z / (2 * count)
    margin = z * math.sqrt(rate * (1 - rate) / count + z * z / (4 * count * count))
    return (centre - margin) / (1 + z * z / count), (centre + margin) / (1 + z * z / count)


def margin_of(errors: Sequence[float | None]) -> float:
    """Half the width of the 95% interval of a sum or a difference of independent values with these standard errors."""
    return math.inf if None in errors else Z_95 * math.hypot(*(error or 0 for error in errors))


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
    split = "training" if summary.on_training_rows else "held-out"
    cases = f"Intervals are Wilson's, on {count.cases:,} {split} {count.unit}"
    if count.cases == count.prompts:
        return f"{cases}, each with its own prompt."
    return f"{cases} that count as {count.independent:,.0f}, since cases with the same prompt are not independent."

"""The types that all kinds of reward term share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from data.episodes import Episode


@dataclass(frozen=True)
class Skipped:
    """A term's result for an episode that it does not apply to, or that a judge or a classifier failed to grade."""

    reason: str  # the summary counts skipped episodes by reason


@dataclass
class Grade:
    """One episode's results from all terms. Ranks exchange these, which are much smaller than episodes."""

    reward: float | None = None  # None if no term applies, or if a term failed
    terms: dict[str, float] = field(default_factory=dict)  # the values of the terms that apply, before their weights
    skipped: dict[str, str] = field(default_factory=dict)  # why each of the other terms gave no value
    extra: dict[str, Any] = field(default_factory=dict)  # what functions gave to `log_extra`


# Gives a number, None or Skipped for each episode, or an awaitable of those. `Rewards` checks what it returns.
RewardTerm = Callable[[Sequence[Episode]], Any]

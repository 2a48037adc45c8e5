"""What every kind of reward is given, and what it must answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from data.episodes import Episode


@dataclass(frozen=True)
class Skipped:
    """A term's answer for a reply that it does not apply to or, from a judge or a classifier, has failed to grade."""

    reason: str  # under which it is counted


@dataclass
class Grade:
    """What all the terms made of one reply."""

    reward: float | None = None  # None if no term applies, or one failed
    terms: dict[str, float] = field(default_factory=dict)  # of those that apply, before their weights
    skipped: dict[str, str] = field(default_factory=dict)  # why each of the others gave no value
    extra: dict[str, Any] = field(default_factory=dict)  # what functions gave to `log_extra`


# Gives a number, None or Skipped for each episode, or an awaitable of those. `Rewards` checks what it returns.
RewardTerm = Callable[[Sequence[Episode]], Any]

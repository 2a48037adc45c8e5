"""What every kind of reward is given, and what it must answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from data.errors import UserError, excerpt
from data.records import Record


@dataclass
class Reply:
    record: Record  # the prompt, as text or messages
    columns: dict[str, Any]  # the rest of its row
    text: str
    ids: list[int]  # the policy's tokens
    finished: bool


@dataclass(frozen=True)
class Skipped:
    """A term's answer for a reply that it does not apply to."""

    reason: str  # under which it is counted


@dataclass
class Grade:
    """What all the terms made of one reply."""

    reward: float | None = None  # None if no term applies
    terms: dict[str, float] = field(default_factory=dict)  # of those that apply, before their weights
    skipped: dict[str, str] = field(default_factory=dict)  # why each of the others does not
    extra: dict[str, Any] = field(default_factory=dict)  # what functions gave to `log_extra`


class RewardTerm(Protocol):
    def __call__(self, replies: Sequence[Reply]) -> Any:
        """A number, None or Skipped for each reply, or an awaitable of them. It may be a user's, so it is checked."""


def column_of(replies: Sequence[Reply], name: str, remedy: str) -> list[Any]:
    """Each reply's value in a column that all their rows must have."""
    for reply in replies:
        if reply.columns.get(name) is None:
            found = excerpt(list(reply.columns), 200)
            raise UserError(f"the row of {excerpt(reply.record.prompt)} has no {name!r}, only {found}. {remedy}")
    return [reply.columns[name] for reply in replies]


def answers_of(replies: Sequence[Reply], column: str) -> list[Any]:
    return column_of(replies, column, "Give every row its answer, or set the term's column.")

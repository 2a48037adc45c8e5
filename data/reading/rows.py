"""A row with its place, and the limits that every reader holds it to."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from data.errors import UserError, excerpt

MAX_ROW_CHARS = 16_000_000
GOOD_VOTES = "1 true yes 👍 up thumbsup thumbup upvote good like liked positive desirable"
MAX_DEPTH = 64
SAID = {"content", "value", "tool_calls", "function_call"}  # a message has one of these
SPEAKERS = ("system", "user", "human", "assistant", "gpt")  # the roles that mark an object as a message


class Row(NamedTuple):
    values: dict[str, Any]
    origin: str  # the file or dataset
    place: str  # "line 3" or "row 3"
    with_nulls: Mapping[str, Any] = {}  # the cells from whose objects Arrow's nulls were removed, as they are stored

    @property
    def where(self) -> str:
        return f"{self.origin}, {self.place}"


class SpelledNumber(float):
    """A number that remembers its spelling, so that a reply of 4.50 does not become 4.5."""

    spelling: str

    def __new__(cls, spelling: str, value: float | None = None) -> "SpelledNumber":
        number = super().__new__(cls, spelling if value is None else value)
        number.spelling = spelling
        return number


class Unreadable(NamedTuple):
    """A cell that holds no usable value. It is an error only if its column is read."""

    fault: str  # with the remedy


def column_name(name: object) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not SAID.isdisjoint(value)


def check_text(text: str, where: str) -> None:
    """Refuse a row that is too long, or that holds undecodable bytes."""
    if len(text) > MAX_ROW_CHARS:
        raise UserError(f"{where}: the row is over {MAX_ROW_CHARS:,} characters. Shorten or remove it.")
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: undecodable bytes after {excerpt(text[max(0, error.start - 30) : error.start])}. "
            "Save the file as UTF-8, or set the source's `encoding`."
        ) from None


def depth_of(value: object) -> int:
    """How many levels of lists and dicts a value has."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth

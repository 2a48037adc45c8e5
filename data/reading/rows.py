"""A row with its position in a file, and the limits that every reader enforces."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from data.errors import UserError, excerpt

MAX_ROW_CHARS = 16_000_000
MAX_WITH_IMAGES = 128_000_000  # counting data URLs
DATA_URL = re.compile(r"data:[\w/+.*-]*;base64,([\w+/=\s-]*)")
GOOD_VOTES = "1 true yes 👍 up thumbsup thumbup upvote good like liked positive desirable"
MAX_DEPTH = 64
CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}  # a message has one of these keys
MESSAGE_ROLES = ("system", "user", "human", "assistant", "gpt")  # the roles that mark an object as a message


class Row(NamedTuple):
    values: dict[str, Any]
    origin: str  # the file or dataset
    position: str  # "line 3" or "row 3"
    with_nulls: Mapping[str, Any] = {}  # the original cells of the columns whose Arrow nulls were removed

    @property
    def where(self) -> str:
        return f"{self.origin}, {self.position}"


class FormattedNumber(float):
    """A number that remembers its text, so that the completion 4.50 does not become 4.5."""

    text: str

    def __new__(cls, text: str, value: float | None = None) -> "FormattedNumber":
        number = super().__new__(cls, text if value is None else value)
        number.text = text
        return number


class UnreadableCell(NamedTuple):
    """A cell that holds no usable value. It is an error only if its column is read."""

    message: str  # the cause and the remedy


def column_name(name: object) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not CONTENT_KEYS.isdisjoint(value)


def check_text(text: str, where: str) -> None:
    """Raise UserError if a row is too long, or contains undecodable bytes."""
    if len(text) > MAX_ROW_CHARS and (len(text) > MAX_WITH_IMAGES or len(DATA_URL.sub("", text)) > MAX_ROW_CHARS):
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

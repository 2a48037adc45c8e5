"""Reads one cell as text, a label, a number or a list, however the file writes it."""

import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from data.errors import BadValue, excerpt
from data.reading.columnar import without_nulls
from data.reading.rows import GOOD_VOTES, MAX_DEPTH, FormattedNumber, column_name, depth_of
from data.reading.tables import parse_structure

_BAD = "0 -1 false no 👎 down thumbsdown thumbdown downvote bad dislike disliked negative undesirable"
LABELS = dict.fromkeys(GOOD_VOTES.split(), 1) | dict.fromkeys(_BAD.split(), 0)
CARRIED = "original_"  # starts the name of a column that describes an earlier version of its row
_NEVER_CALL = ("system", "user", "human")
# Word separators, the colons of :thumbsup:, and an emoji's variation selector and skin tone.
_NOISE = re.compile("[\\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")
_NO_SCORE = ("n/a", "na", "nan", "none", "null")
# The words of an image column's name, as in `input_image_url`.
IMAGE_ROLES = "input|prompt|question"
IMAGE_NOUNS = "image|img|picture|photo|screenshot"
IMAGE_FORMS = "url|uri|path|file|filename|byte|data|base64|b64|list"
_MEDIA = re.compile(rf"((decoded|{IMAGE_ROLES})_)?({IMAGE_NOUNS}|video|audio|pixel_value)s?(_?({IMAGE_FORMS}|\d+)s?)?")
_MEDIA_HOLDER = re.compile(
    rf"(^|_)({IMAGE_NOUNS}|figure|frame|video|audio)|^(file_?)?(file|name|path|url|attachment|media)s?$"
)
_RANKS = re.compile(r"(^|_)(rank|ranking|position|place|placement)s?(_|$)(?!.*(score|reward|rating))")


def is_blank(value: object) -> bool:
    """Whether a cell is empty. NaN is how pandas writes an empty one."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def is_empty(value: object) -> bool:
    """Whether a cell is blank, is "[]" or "{}", or is a list or a dict with only empty items."""
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return is_blank(value) or value in ("[]", "{}")


@lru_cache(1024)
def is_media(name: str) -> bool:
    """Whether a column or a key is named for images, video or audio."""
    return bool(_MEDIA.fullmatch(column_name(name)))


@lru_cache(1024)
def may_name_media(name: str) -> bool:
    """Whether a column is named for media or for files."""
    return bool(_MEDIA_HOLDER.search(words_of(name)))


@lru_cache(1024)
def is_rank(name: str) -> bool:
    """Whether a column's name says that it holds ranks, where the lowest is best. `ranking_score` does not."""
    return bool(_RANKS.search(words_of(re.sub(r"\(.*?\)", "", name))))


def score_direction(name: str) -> str:
    """A sentence that tells the user whether the highest or the lowest value in a score column is read as best."""
    if is_rank(name):
        return f"{excerpt(name)} is then read as ranks: the lowest is best."
    return f"{excerpt(name)} is then read as scores: the highest is best. If it holds ranks, rename it `rank`."


def words_of(name: str) -> str:
    """A name as its words in lower case, with underscores between them."""
    return column_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name))


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, FormattedNumber):
        return value.text
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadValue(f"expected text, found {excerpt(value)}. Write it as a string.")


def vote_word(value: object) -> str:
    """The form in which votes are compared: `Thumbs up` is `thumbsup`, and +1.0 is 1."""
    return _vote_word(str(value))


@lru_cache(1024)
def _vote_word(text: str) -> str:
    word = _NOISE.sub("", text.lower().replace("−", "-"))
    try:
        return f"{float(word.replace(',', '.')) + 0:g}"
    except ValueError:
        return word


def as_label(value: object) -> bool:
    if (word := vote_word(value)) not in LABELS:
        raise BadValue(f"unknown label {excerpt(value)}. Use 1/0, true/false or yes/no.")
    return bool(LABELS[word])


def as_number(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise BadValue(f"expected a finite number, found {excerpt(value)}. Write it like 7 or 0.5.")


def as_score(value: object) -> float:
    """A completion's score, or NaN if it was given none."""
    return math.nan if is_blank(value) or str(value).strip().lower() in _NO_SCORE else as_number(value)


def as_scores(value: object) -> list[float]:
    """A list of scores, also as pandas writes one into a table."""
    if isinstance(value, str):
        value = as_structure(re.sub(r"\bnan\b", "None", value))
    return list(map(as_score, as_list(value)))


def as_list(value: object) -> list[Any]:
    """A cell as a list, parsed if it is text, as a table's cells are: JSON, or as pandas writes a list."""
    if is_blank(value):
        return []
    if isinstance(found := parse_json(value), list) or isinstance(found := as_structure(value), list):
        return found
    raise BadValue(f"expected a list, found {excerpt(value)}. Write it as a JSON array.")


def as_structure(value: object) -> Any:
    """Parse a table cell that contains a list or a dict. Any other value is returned unchanged."""
    may_be_structure = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return found if may_be_structure and (found := parse_structure(str(value))) is not None else value


def as_options(value: object) -> dict[str, Any] | None:
    """A row's variables for the chat template."""
    if is_blank(value):
        return None
    if not isinstance(options := as_structure(value), dict):
        raise BadValue(f"chat_template_kwargs holds {excerpt(value)}. Write it as a JSON object.")
    for name, option in options.items():
        if isinstance(option, str) and option.casefold() == "false":  # a non-empty string is true in Jinja
            raise BadValue(f'chat_template_kwargs gives {name} the text "{option}". Write false without quotes.')
    return {str(name): option for name, option in options.items() if option is not None} or None


def without_padding(cells: dict[str, Any]) -> dict[str, Any]:
    """Remove the nulls that Arrow added for other rows' keys, from a row that was exported from Arrow as text.

    Such a row is recognised by a null that nobody writes: a parameter's schema, or a user or system turn's tool calls.
    """
    tools = cells.get("tools")
    is_padded = isinstance(tools, list) and any(None in (parameter_schemas(tool) or {}).values() for tool in tools)
    is_padded = is_padded or any(map(_opens_with_null_calls, cells.values()))
    return {name: _unpadded(cell) for name, cell in cells.items()} if is_padded else cells


def _unpadded(value: Any) -> Any:
    if isinstance(value, dict):
        return without_nulls({key: _unpadded(item) for key, item in value.items()})
    return [_unpadded(item) for item in value] if isinstance(value, list) else value


def _opens_with_null_calls(cell: object) -> bool:
    first: Any = cell[0] if isinstance(cell, list) and cell else None
    has_null_calls = isinstance(first, dict) and first.get("tool_calls", ()) is None
    return has_null_calls and first.get("role", first.get("from")) in _NEVER_CALL


def parameter_schemas(tool: Any) -> dict[str, Any] | None:
    """The schemas of a tool's parameters by name, or None if the tool has another form."""
    with suppress(AttributeError, KeyError, TypeError):
        if isinstance(schemas := tool.get("function", tool)["parameters"]["properties"], dict):
            return schemas
    return None


def parse_json(value: object) -> Any:
    """Parse a string as JSON. Any other value, and a string that is not JSON, is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        found = json.loads(value)
        if depth_of(found) <= MAX_DEPTH:
            return found
    except ValueError:
        return value
    except RecursionError:
        pass
    raise BadValue(f"{excerpt(value)} is nested more than {MAX_DEPTH} levels deep. Flatten or remove it.")

"""Checks on the columns that a layout does not read. The run stops if ignoring one would teach the wrong thing."""

import re
from collections.abc import Collection, Iterator
from functools import cache

from data.errors import BadValue, excerpt
from data.images import IMAGE_SUFFIXES
from data.layouts.columns import ALIASES, column_override
from data.layouts.layouts import TEXT_KEYS, dicts_in, score_key, unread_list_keys
from data.layouts.messages import exchanges_as_messages, unread_keys
from data.layouts.prompts import CONTEXT_COLUMNS, Cells, contains_all
from data.layouts.turns import is_transcript
from data.layouts.values import (
    CARRIED,
    as_structure,
    as_text,
    is_blank,
    is_empty,
    is_media,
    may_name_media,
    score_direction,
)
from data.reading.rows import column_name, is_message
from data.records import Content

_ABOUT_THE_ROW = re.compile(
    r"(^|_)(u?u?id|idx|index|key|hash|url|source|origin|dataset|subset|split|model|category|topic|domain|tag|type"
    r"|lang|language|license|author|annotator|rater|date|time|timestamp|at|note|comment|reason|score|rating)s?$"
)
_PROMPT_NAME = re.compile(r"prompt|question|query|instruction|context|input|problem|request")
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S|[?=]\s*$|[^\x00-\u024f]")
_NUMBERS = re.compile(r"\s*\[(?=.*\d)([-+.,eE\s\d]|None|null|nan|NaN)*\]\s*", re.DOTALL)
_NO_SCORE = re.compile(r"(^|_)(id|index)$|^(tool_calls?|function_call|content|value)$")
_MEDIA_FILE = re.compile(
    rf"\Adata:(image|video|audio)/|\.({'|'.join(IMAGE_SUFFIXES)}|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a)(\?\S*)?\Z",
    re.IGNORECASE,
)
_CONTEXT_NAMES = ("context", "contexts", "passage", "choices", "options")  # columns that a question may refer to
_CONTEXT_KEY = re.compile(r"\w|(\w+_)?(text|content|sentence|passage|context|choice|option|value)s?", re.IGNORECASE)


@cache
def is_prompt_name(column: str) -> bool | None:
    """Whether a column's name says that it holds a prompt, or None if the name does not tell."""
    name = column_name(column)
    if _ABOUT_THE_ROW.search(name):
        return False
    return True if _PROMPT_NAME.search(name) else None


def check_no_prompt(chosen: object, unread: Cells) -> None:
    """Raise BadValue if an unread column seems to hold the prompt of a pair.

    Without their prompt, two plain completions would be split at whatever words they happen to share.
    """
    if not isinstance(chosen, str) or is_transcript(chosen):
        return
    for column, value in unread.items():
        if (named := is_prompt_name(column)) is False:
            continue
        is_text = isinstance(value, str) and value.strip() and (named or _PROSE.search(value))
        if is_text or (isinstance(value, list) and value and isinstance(value[0], dict)):
            raise BadValue(
                f"the pair has no prompt column, and {excerpt(column)} holds {excerpt(value)}. If that is the "
                f"prompt, name it: {column_override('prompt', column)}. If each side holds it, set that key to none."
            )


def score_paths(values: Cells) -> Iterator[str]:
    """The dotted paths that may hold a list of scores: columns of numbers, and numeric keys in lists of dicts."""
    for column, value in values.items():
        if objects := dicts_in(value):
            keys = filter(None, (score_key(value), *(key for item in objects for key in _number_paths(item))))
            yield from (f"{column}.{key}" for key in keys)
        elif isinstance(value, list | str) and not column.lower().endswith("ids") and _NUMBERS.fullmatch(str(value)):
            yield column


def text_path(column: str, completions: object) -> str | None:
    """Guess the dotted path of the texts in a list of dicts, if they are under no known key."""
    objects = dicts_in(completions)
    if any(is_message(item) or not item.keys().isdisjoint(TEXT_KEYS) for item in objects):
        return None
    texts = [(len(text), key) for item in objects for key, text in item.items() if isinstance(text, str)]
    return f"{column}.{max(texts)[1]}" if texts else None


def check_completions(column: str, completions: object, unread: Cells, needs_scores: bool) -> None:
    """Raise BadValue if the texts or the scores of a list of completions seem to be in a place that is not read.

    A list without scores would be read as best first.
    """
    texts = text_path(column, completions)
    may_score = needs_scores and (texts or not score_key(completions))
    scores = next(score_paths({column: completions} | unread), None) if may_score else None
    mapping = " ".join(column_override(key, path) for key, path in (("responses", texts), ("scores", scores)) if path)
    advice = f"{mapping}. {score_direction(scores)}" if scores else f"{mapping}."
    if texts:
        raise BadValue(f"the completions in {excerpt(column)} have no `text`. If this is what they hold, set {advice}")
    if scores:
        raise BadValue(
            f"the completions have no scores, and {excerpt(scores)} holds numbers. If those are scores, name "
            f"them: {advice} If the list is best first, set that key to none."
        )


def check_no_media(unread: Cells) -> None:
    """Raise BadValue if a row has video, audio or unread images, because its text would be trained without them."""
    for column, value in unread.items():
        first = value[0] if isinstance(value, list) and value else value
        is_stored = isinstance(first, dict) and isinstance(first.get("bytes"), bytes)  # how `datasets` stores media
        is_file = isinstance(first, str) and may_name_media(column) and _MEDIA_FILE.search(first)
        is_named = is_media(column) or (is_file and not column.startswith(CARRIED))
        if is_stored or (is_named and not is_empty(value) and not isinstance(value, int | float)):
            raise BadValue(
                f"{excerpt(column)} holds media that cannot be trained on. Remove such rows. If the rest makes sense "
                "without them, set data.columns.images to the column of images, or to none."
            )


def prompt_parts(unread: Collection[str], settled: Collection[str]) -> dict[str, str]:
    """Map each unread column that may belong to the prompt to its `data.columns` key, unless the user set that key."""
    keys = {name: standard for standard in ("system", "tools") for name in (standard, *ALIASES[standard])}
    keys |= dict.fromkeys(_CONTEXT_NAMES, "prompt")
    return {column: key for column in unread if (key := keys.get(column_name(column))) and key not in settled}


def check_prompt_is_complete(prompt: Content, parts: dict[str, str], names: dict[str, str], values: Cells) -> None:
    """Raise BadValue if a row has a second system prompt or tool list, or context that its prompt lacks."""
    for column, key in parts.items():
        value = values[column]
        texts = value if isinstance(value, list) else [value]
        if key == "prompt":
            texts = list(_context_texts(as_structure(value), "context" not in column_name(column)))
        is_text = all(isinstance(text, str) for text in texts)
        if is_empty(value) or (is_text and contains_all(prompt, texts)):
            continue
        if key != "prompt" and key in names and value != values[names[key]]:
            raise BadValue(
                f"{excerpt(names[key])} and {excerpt(column)} differ. Join them in one column, or name the one to "
                f"read, as in {column_override(key, column)}."
            )
        prompt_column = next(
            (names[name] for name in ("prompt", "instruction", "question", "input") if name in names), None
        )
        if key == "prompt" and prompt_column:
            override = column_override("prompt", prompt_column)
            raise BadValue(
                f"{excerpt(column)} holds {excerpt(value)}, which the prompt lacks. To add it to the prompt, make it "
                f"a text column named `input`. To train without it, name the whole prompt: {override}."
            )


def _context_texts(value: object, takes_numbers: bool) -> Iterator[str]:
    """The texts in a cell, including those in lists and those under dict keys that are letters or names for text."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if _CONTEXT_KEY.fullmatch(str(key))]
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list) else ():
        is_number = takes_numbers and isinstance(item, int | float)
        yield from _context_texts(as_text(item) if is_number else item, takes_numbers)


def unread_inside(name: str, cell: object) -> Iterator[str]:
    """The unread keys inside a standard column's cell, as suffixes for the column's name, such as `[].name`."""
    if name == "input" and isinstance(cell, dict) and "messages" in cell:  # OpenAI's request
        known = ("messages", "functions", "parallel_tool_calls", *CONTEXT_COLUMNS)
        yield from (f".{key}" for key, value in cell.items() if key not in known and not is_blank(value))
    if name in ("responses", "answers"):
        yield from (f"[].{key}" for key in unread_list_keys(cell))
    elif _may_hold_more(cell):
        yield from (f"[].{key}" for key in unread_keys(exchanges_as_messages(cell) if name == "messages" else cell))


def _may_hold_more(cell: object) -> bool:
    """Whether a cell may hold a message with more than its role and its text."""
    if not isinstance(cell, list):
        return isinstance(cell, dict)
    return any(type(item) is not dict or len(item) != 2 or type(item.get("content")) is list for item in cell)


def _number_paths(item: Cells) -> Iterator[str]:
    """The dotted paths in a dict that hold a number. A rating or a score may be a number in a string."""
    for key, value in item.items():
        if _NO_SCORE.search(name := column_name(key)) or name in TEXT_KEYS:
            continue
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _number_paths(value))
        elif isinstance(value, int | float) or (name.endswith(("rating", "score")) and str(value)[:1].isdigit()):
            yield key

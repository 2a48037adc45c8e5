"""What a layout does not read of a row. Where training without it would teach the wrong thing, the run stops."""

import re
from collections.abc import Collection, Iterator
from functools import cache

from data.errors import BadValue, excerpt
from data.layouts.columns import ALIASES, setting
from data.layouts.layouts import TEXT_KEYS, objects_in, score_key, unread_beside_scores
from data.layouts.messages import unread_keys, without_exchanges
from data.layouts.prompts import CONTEXT_COLUMNS, Cells, holds
from data.layouts.turns import is_transcript
from data.layouts.values import as_structure, as_text, direction, is_blank, is_empty, is_media, may_name_media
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
    r"\Adata:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|heic|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a)(\?\S*)?\Z",
    re.IGNORECASE,
)
_MATERIAL = ("context", "contexts", "passage", "choices", "options")  # what a question may be about
_MATERIAL_KEY = re.compile(r"\w|(\w+_)?(text|content|sentence|passage|context|choice|option|value)s?", re.IGNORECASE)


@cache
def named_for_a_prompt(column: str) -> bool | None:
    """Whether a column's name says that it holds a prompt, or None if the name does not tell."""
    name = column_name(column)
    if _ABOUT_THE_ROW.search(name):
        return False
    return True if _PROMPT_NAME.search(name) else None


def check_no_prompt(chosen: object, unread: Cells) -> None:
    """Refuse a pair if an unread column seems to hold its prompt.

    Two plain replies without their prompt would be split at whatever words they happen to share.
    """
    if not isinstance(chosen, str) or is_transcript(chosen):
        return
    for column, value in unread.items():
        if (named := named_for_a_prompt(column)) is False:
            continue
        is_text = isinstance(value, str) and value.strip() and (named or _PROSE.search(value))
        if is_text or (isinstance(value, list) and value and isinstance(value[0], dict)):
            raise BadValue(
                f"the pair has no prompt column, and {excerpt(column)} holds {excerpt(value)}. If that is the "
                f"prompt, name it: {setting('prompt', column)}. If each side holds it, set that key to none."
            )


def score_paths(values: Cells) -> Iterator[str]:
    """The columns, and the keys of their objects, that hold a list of numbers."""
    for column, value in values.items():
        if objects := objects_in(value):
            keys = filter(None, (score_key(value), *(key for item in objects for key in _number_paths(item))))
            yield from (f"{column}.{key}" for key in keys)
        elif isinstance(value, list | str) and not column.lower().endswith("ids") and _NUMBERS.fullmatch(str(value)):
            yield column


def text_path(column: str, replies: object) -> str | None:
    """Where a list's objects seem to hold their texts, if that is under no known key."""
    objects = objects_in(replies)
    if any(is_message(item) or not item.keys().isdisjoint(TEXT_KEYS) for item in objects):
        return None
    texts = [(len(text), key) for item in objects for key, text in item.items() if isinstance(text, str)]
    return f"{column}.{max(texts)[1]}" if texts else None


def check_replies(column: str, replies: object, unread: Cells, needs_scores: bool) -> None:
    """Refuse a list of replies whose texts or scores seem to stand where they are not read.

    A list without its scores would be taken as best first.
    """
    texts = text_path(column, replies)
    may_score = needs_scores and (texts or not score_key(replies))
    scores = next(score_paths({column: replies} | unread), None) if may_score else None
    mapping = " ".join(setting(ours, path) for ours, path in (("responses", texts), ("scores", scores)) if path)
    told = f"{mapping}. {direction(scores)}" if scores else f"{mapping}."
    if texts:
        raise BadValue(f"the replies in {excerpt(column)} have no `text`. If this is what they hold, set {told}")
    if scores:
        raise BadValue(
            f"the replies have no scores, and {excerpt(scores)} holds numbers. If those judge the replies, name "
            f"them: {told} If the list is best first, set that key to none."
        )


def check_no_media(unread: Cells, mapped: str | None) -> None:
    """Refuse a row with images, videos or sounds, as its text would be trained without what it speaks of."""
    for column, value in unread.items():
        first = value[0] if isinstance(value, list) and value else value
        is_stored = isinstance(first, dict) and isinstance(first.get("bytes"), bytes)  # as `datasets` stores them
        is_file = isinstance(first, str) and may_name_media(column) and _MEDIA_FILE.search(first)
        is_named = column == mapped or is_media(column) or is_file
        if is_stored or (is_named and not is_empty(value) and not isinstance(value, int | float)):
            raise BadValue(
                f"{excerpt(column)} holds images or other media, and only text can be trained on. Remove such rows. "
                "If the text stands without them, set data.columns.images=none."
            )


def prompt_parts(unread: Collection[str], settled: Collection[str]) -> dict[str, str]:
    """The unread columns that may belong to the prompt, each with the key that settles it, unless the user set that."""
    keys = {name: ours for ours in ("system", "tools") for name in (ours, *ALIASES[ours])}
    keys |= dict.fromkeys(_MATERIAL, "prompt")
    return {column: key for column in unread if (key := keys.get(column_name(column))) and key not in settled}


def check_prompt_is_whole(prompt: Content, parts: dict[str, str], names: dict[str, str], values: Cells) -> None:
    """Refuse a row with a second system prompt or list of tools, or with material that its prompt lacks."""
    for column, key in parts.items():
        value = values[column]
        texts = value if isinstance(value, list) else [value]
        if key == "prompt":
            texts = list(_material(as_structure(value), "context" not in column_name(column)))
        is_text = all(isinstance(text, str) for text in texts)
        if is_empty(value) or (is_text and holds(prompt, texts)):
            continue
        if key != "prompt" and key in names and value != values[names[key]]:
            raise BadValue(
                f"{excerpt(names[key])} and {excerpt(column)} differ. Join them in one column, or name the one to "
                f"read, as in {setting(key, column)}."
            )
        own = next((names[name] for name in ("prompt", "instruction", "question", "input") if name in names), None)
        if key == "prompt" and own:
            raise BadValue(
                f"{excerpt(column)} holds {excerpt(value)}, which the prompt lacks. To add it to the prompt, make it "
                f"a text column named `input`. To train without it, name the whole prompt: {setting('prompt', own)}."
            )


def _material(value: object, takes_numbers: bool) -> Iterator[str]:
    """The texts in a cell: its own, its list's, and those that its objects hold under a letter or a name for text."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if _MATERIAL_KEY.fullmatch(str(key))]
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list) else ():
        is_number = takes_numbers and isinstance(item, int | float)
        yield from _material(as_text(item) if is_number else item, takes_numbers)


def unread_inside(name: str, cell: object) -> Iterator[str]:
    """The keys that are not read inside the cell of a standard column, each as it follows the column's name."""
    if name == "input" and isinstance(cell, dict) and "messages" in cell:  # OpenAI's request
        known = ("messages", "functions", "parallel_tool_calls", *CONTEXT_COLUMNS)
        yield from (f".{key}" for key, value in cell.items() if key not in known and not is_blank(value))
    if name in ("responses", "answers"):
        yield from (f"[].{key}" for key in unread_beside_scores(cell))
    elif _may_hold_more(cell):
        yield from (f"[].{key}" for key in unread_keys(without_exchanges(cell) if name == "messages" else cell))


def _may_hold_more(cell: object) -> bool:
    """Whether a cell may hold a message with more than its role and its text."""
    if not isinstance(cell, list):
        return isinstance(cell, dict)
    return any(type(item) is not dict or len(item) != 2 or type(item.get("content")) is list for item in cell)


def _number_paths(item: Cells) -> Iterator[str]:
    """The keys of an object, at any depth, that hold a number. A rating may be one in quotes."""
    for key, value in item.items():
        if _NO_SCORE.search(name := column_name(key)) or name in TEXT_KEYS:
            continue
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _number_paths(value))
        elif isinstance(value, int | float) or (name.endswith(("rating", "score")) and str(value)[:1].isdigit()):
            yield key

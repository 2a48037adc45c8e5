"""Finds a row's images, in its columns and among its messages' parts, and puts their marks into its record."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from data.errors import BadValue, Drop, excerpt
from data.image_store import MISSING
from data.images import IMAGE_SUFFIXES, MARK, OWN_IMAGES, SLOT, UNEVEN, digests_in, mark_of, replace_marks
from data.layouts.columns import ABSENT, column_override
from data.layouts.prompts import Cells
from data.layouts.turns import as_messages
from data.layouts.values import CARRIED, IMAGE_FORMS, IMAGE_NOUNS, IMAGE_ROLES, as_structure, is_empty, may_name_media
from data.reading.images import is_address, is_inline, source_in
from data.reading.rows import column_name, is_message
from data.records import Record

Convert = Callable[[dict[str, Any]], dict[str, Any]]  # from an image part
Digest = Callable[[Any], str]  # stores an image's source, and gives its hash

_NAME = re.compile(
    rf"(?:decoded_)?(?P<stem>(?:(?:{IMAGE_ROLES}|chosen|rejected)_)?(?:{IMAGE_NOUNS}))s?"
    rf"(?:_?(?:{IMAGE_FORMS})s?|_?(?P<number>\d+))?"
)
_IMAGE_FILE = re.compile(rf"\.({'|'.join(IMAGE_SUFFIXES)})(\?\S*)?\Z", re.IGNORECASE)
_CONTENT = ("content", "toolResult")
_ANOTHER = re.compile(rf"({IMAGE_NOUNS})s?(_?(url|path|file)s?)?\Z")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_IN_JSON = re.compile(r"""["'](image|image_url|input_image)["']""")
_CHOSEN, _REJECTED = {"chosen", "chosen_messages", "messages"}, {"rejected", "rejected_messages"}
_SLOTS = re.compile(SLOT)


def with_image_parts(value: Any, convert: Convert, *, is_content: bool = False) -> Any:
    """A cell with each image among its messages' content parts converted. A cell without any is returned as it is."""
    if isinstance(value, list):
        items = [
            convert(item)
            if is_content and is_image_part(item)
            else with_image_parts(item, convert, is_content=is_content)
            for item in value
        ]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, dict):
        is_content = is_content or is_message(value)  # a call's arguments are no content, whatever they look like
        keys = (key for key in (_CONTENT if is_content else value) if isinstance(value.get(key), list | dict))
        inner = ((key, with_image_parts(value[key], convert, is_content=is_content)) for key in keys)
        changed = {key: new for key, new in inner if new is not value[key]}
        return value | changed if changed else value
    return value


def is_image_part(item: object) -> bool:
    """Bedrock's and Qwen's parts have no type."""
    if not isinstance(item, dict):
        return False
    return item.get("type") in _PART_TYPES or (item.keys() == {"image"} and source_in(item) is not None)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _parsed(cell: object) -> object:
    """A table's cell may hold messages as JSON."""
    is_json = isinstance(cell, str) and cell[:1] == "[" and "content" in cell and _PART_IN_JSON.search(cell)
    return as_structure(cell) if is_json else cell


def _with_parts(values: Cells, convert: Convert) -> Cells:
    """The cells that have image parts, converted."""
    cells = ((name, _parsed(cell)) for name, cell in values.items() if not name.startswith(CARRIED))
    return {name: new for name, cell in cells if (new := with_image_parts(cell, convert)) is not cell}


def _sources(cell: object) -> list[Any]:
    cell = as_structure(cell)
    return list(filter(None, map(source_in, cell if isinstance(cell, list) else [cell])))


@lru_cache(1024)
def _name_of(column: str) -> re.Match[str] | None:
    return _NAME.fullmatch(column_name(column))


def holds_images(column: str, cell: object) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    if _name_of(column):
        return not is_empty(cell) and bool(_sources(cell))
    if column.startswith(CARRIED) or re.search("audio|video|sound|speech", column, re.IGNORECASE):
        return False
    if isinstance(first, dict):  # as `datasets` stores an image
        return first.keys() <= {"bytes", "path"} and is_inline(first.get("bytes"))
    if not isinstance(first, str):
        return False
    is_named = may_name_media(column) and _IMAGE_FILE.search(first)
    return first.startswith("data:image/") or bool(is_named or MARK.fullmatch(first))


@dataclass
class RowImages:
    """A row without its images, and those images."""

    values: Cells  # without the columns of images, and with text for each image part
    columns: list[str] = field(default_factory=list)  # that the images are taken from
    listed: list[str] = field(default_factory=list)  # the images that have yet to be placed
    rejected: list[str] | None = None  # those of a pair's rejected side, if it has its own
    has_parts: bool = False
    is_blank: bool = False  # whether it has a column for images, and none in it

    def __bool__(self) -> bool:
        return bool(self.listed or self.rejected or self.has_parts)

    def check_blank(self, record: Record) -> None:
        """Raise Drop if a row without images has a place for one."""
        if self.is_blank and _slots(record.prompt):
            raise Drop(MISSING) from ValueError(f"{SLOT} in a row without an image")

    def placed(self, record: Record) -> Record:
        """The record of `values` with every image's mark. Raises Drop."""
        chosen = _placed(record, self.listed)
        if self.rejected in (None, self.listed):
            return chosen
        if list(record.pairs) != [(0, 1)] or len(self.rejected or ()) != len(self.listed):
            raise Drop("sides with different numbers of images")
        chosen, rejected = as_messages(chosen), as_messages(_placed(record, self.rejected or []))
        first, *rest = rejected.completions[1]
        if (own := digests_in(rejected.prompt)) != digests_in(chosen.prompt):
            first = first | {OWN_IMAGES: own}
        adaptable = record.adaptable or isinstance(record.prompt, str)
        return replace(chosen, completions=[chosen.completions[0], [first, *rest]], adaptable=adaptable)


class ImageColumns:
    """`given` is the source's `columns.images`."""

    def __init__(self, given: str | None) -> None:
        self._ignores, self._mapped = given == ABSENT, given and column_name(given)

    def taken_from(self, values: Cells, digest: Digest | None) -> RowImages:
        """Without `digest` no image is read, and the result only shows the row's layout."""
        held = [] if self._ignores else self._held(values)

        def as_text(part: dict[str, Any]) -> dict[str, Any]:
            source = source_in(part) if digest else None
            return text_part("" if self._ignores else mark_of(digest(source)) if digest and source else SLOT)

        rest = {name: cell for name, cell in values.items() if name not in held} if held else values
        changed = _with_parts(rest, as_text)
        found = RowImages(rest | changed if changed else rest, has_parts=bool(changed) and not self._ignores)
        if not digest or not (held or found.has_parts):
            found.is_blank = not self._ignores and any(_name_of(name) and is_empty(values[name]) for name in values)
            return found
        rejected = [name for name in held if column_name(name).startswith("rejected_")]
        used = [_in_order(values, [name for name in held if name not in rejected]), _in_order(values, rejected)]
        listed, own = ([digest(source) for name in names for source in _sources(values[name])] for names in used)
        found.columns, found.listed, found.rejected = [*used[0], *used[1]], listed, own or None
        _separate_sides(found)
        return found

    def rewritten(self, values: Cells, convert: Callable[[Any], str]) -> Cells:
        """The cells that hold images, with other text for each image's source."""

        def part(given: dict[str, Any]) -> dict[str, Any]:
            source = source_in(given)
            return given if not source or (text := convert(source)) == source else {"type": "image", "image": text}

        def column(cell: object) -> object:
            sources = _sources(cell)
            if (texts := list(map(convert, sources))) == sources and isinstance(cell, str | list):
                return cell
            return texts if isinstance(as_structure(cell), list) else texts[0]

        if self._ignores:
            return {}
        return _with_parts(values, part) | {name: column(values[name]) for name in self._held(values)}

    def _held(self, values: Cells) -> list[str]:
        if not self._mapped:
            return [name for name, cell in values.items() if holds_images(name, cell)]
        names = (name for name in values if column_name(name) in (self._mapped, "rejected_images", "rejected_image"))
        return [name for name in names if not is_empty(values[name]) and _sources(values[name])]


def _in_order(values: Cells, names: list[str]) -> list[str]:
    """The columns to read. A row may give one image in several forms, such as `image` and `image_url`."""

    def remoteness(name: str) -> int:
        source = _sources(values[name])[0]
        return 0 if is_inline(source) or MARK.fullmatch(source) else 2 if is_address(source) else 1

    named = {name: found for name in names if (found := _name_of(name))}
    others = [
        n for n in names if n not in named and (not named or not remoteness(n) or _ANOTHER.search(column_name(n)))
    ]
    if len({found["stem"] for found in named.values()}) + len(others) > 1:
        first = next(iter(named or names))
        raise BadValue(
            f"the columns {excerpt([*named, *others], 200)} hold images. Join them in one list, or name the one to "
            f"read, as in {column_override('images', first)}."
        )
    by_number: dict[int, str] = {}
    for name in sorted(named, key=remoteness):
        by_number.setdefault(int(named[name]["number"] or -1), name)
    return [by_number[number] for number in sorted(by_number)] or names


def _separate_sides(row: RowImages) -> None:
    """Two whole conversations with different images would share no prompt, so their images are placed afterwards."""
    sides = [[name for name in row.values if column_name(name) in names][:1] for names in (_CHOSEN, _REJECTED)]
    if row.listed or not all(sides):
        return
    chosen, rejected = (MARK.findall(repr(row.values[name])) for (name,) in sides)
    if chosen and rejected and chosen != rejected:
        row.values = row.values | {name: _with_slots(row.values[name]) for (name,) in sides}
        row.listed, row.rejected = chosen, rejected


def _with_slots(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_slots(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_slots, value))
    return MARK.sub(SLOT, value) if isinstance(value, str) else value


def _slots(content: Any) -> int:
    return content.count(SLOT) if isinstance(content, str) else sum(m["content"].count(SLOT) for m in content)


def _placed(record: Record, digests: list[str]) -> Record:
    """Images fill the slots in order. Without any slot, they go before the first user turn's text."""
    marks, before = list(map(mark_of, digests)), _slots(record.prompt)
    counts = {before + _slots(completion) for completion in record.completions} or {before}
    if counts == {0}:
        present = {digest for content in (record.prompt, *record.completions) for digest in digests_in(content)}
        if present and not present.issuperset(digests):
            raise Drop(UNEVEN)
        record = record if present else replace(record, prompt=_opening_with("".join(marks), record.prompt))
    elif counts == {len(marks)}:
        completions = [replace_marks(completion, marks[before:], _SLOTS) for completion in record.completions]
        record = replace(record, prompt=replace_marks(record.prompt, marks, _SLOTS), completions=completions)
    else:
        raise Drop(UNEVEN if marks else MISSING) from ValueError(f"{max(counts)} places and {len(marks)} images")
    if record.whole and isinstance(record.prompt, str):  # a caption
        end = max((found.end() for found in MARK.finditer(record.prompt)), default=0)
        return Record(record.prompt[:end], [record.prompt[end:].lstrip()], adaptable=True)
    written = [m for m in as_messages(record).messages if m["role"] == "assistant"]
    if digests_in(written):
        raise Drop("an image in an assistant turn")
    return record


def _opening_with(marks: str, prompt: Any) -> Any:
    if isinstance(prompt, str):
        return marks + prompt
    at = next((at for at, message in enumerate(prompt) if message["role"] == "user"), None)
    if at is None:
        raise Drop("no user turn")
    return [*prompt[:at], prompt[at] | {"content": marks + prompt[at]["content"]}, *prompt[at + 1 :]]

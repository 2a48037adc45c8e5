"""Reads CSV and TSV. Finding the header and parsing a cell are shared with the workbook reader."""

import ast
import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from data.errors import BadValue, UserError, excerpt
from data.reading.rows import (
    CONTENT_KEYS,
    MAX_DEPTH,
    MAX_WITH_IMAGES,
    MESSAGE_ROLES,
    Row,
    check_text,
    column_name,
    depth_of,
    is_message,
)
from data.records import Content

log = logging.getLogger("preftune")

TITLE_LINES = 20
_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']((role|content|from|value)["'])?""")
_CONTENT_KEY = re.compile(rf"""["']({"|".join(sorted(CONTENT_KEYS))})["']\s*:""")
_ROLE_ENTRY = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(MESSAGE_ROLES)})["']""")
# A quoted string, or else a closing brace. NumPy prints no comma between two strings or two objects.
_STRING_OR_GAP = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\})(\s+(?=["'{]))?""")


def header_score(cells: Iterable[str], known: Collection[str]) -> tuple[int, bool]:
    """How much a line looks like the header: the number of known names in it, and whether it has any text."""
    named = {column_name(cell) for cell in cells} - {""}
    return len(named.intersection(known)), bool(named)


def is_header_of(cells: list[str], row: list[str], known: Collection[str]) -> bool:
    """Whether a line has a known name and names every column of a later row, which is then data whatever it says.

    A single cell may be a title. The first columns need no name, because pandas gives its index none.
    """
    named = {at for at, cell in enumerate(cells) if cell.strip()}
    if len(named) < 2 or not header_score(cells, known)[0]:
        return False
    return all(at in named or at < min(named) for at, cell in enumerate(row) if cell.strip())


def check_header(header: list[str], where: str) -> None:
    names = [column_name(name) for name in header if name.strip()]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{where}: two columns are named {excerpt(duplicates[0])}. Rename one.")


def _from_python(text: str) -> Any:
    """Parse a list or a dict as Python or NumPy prints it."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] + "," * bool(found[2]), text.strip()))


def parse_structure(text: str) -> Any:
    """Parse a list or a dict from a cell, as JSON or as pandas and `datasets` write it. None for any other text."""
    for parse in (json.loads, _from_python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, list | dict) and depth_of(value) < MAX_DEPTH:
                return value
    return None


def read_cell(text: str) -> Content:
    """A cell's text, or the messages that are written in it, whatever the order of their keys."""
    start = _OBJECTS.match(text)
    if not start:
        return text
    is_list, opens_as_message = bool(start[1]), bool(start[2])
    has_role = bool(_ROLE_ENTRY.search(text))
    if not has_role and not (is_list and opens_as_message):
        return text
    value = parse_structure(text)
    items = value if isinstance(value, list) else [value]
    if all(map(is_message, items)):
        return items
    if has_role and (opens_as_message or (is_list and value is None and _CONTENT_KEY.search(text))):
        raise BadValue(
            f"the cell {excerpt(text)} looks like messages, but cannot be read as such. "
            "Write it as JSON, or save the rows as JSON Lines, where a string is always text."
        )
    return text


def _records(lines: list[str], delimiter: str) -> dict[range, list[str]]:
    """The cells of each row, by the lines that it spans."""
    reader, records, start = csv.reader(lines, delimiter=delimiter), {}, 0
    with suppress(csv.Error):  # the error is reported when the row is read
        for cells in reader:
            records[range(start, reader.line_num)], start = cells, reader.line_num
    return records


def _find_header(lines: list[str], known: Collection[str], default_delimiter: str) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names, or else the most columns.

    A line inside a quoted cell is no header, and neither is a row of a table that starts above it.
    """
    parsed = {delimiter: _records(lines, delimiter) for delimiter in (default_delimiter, ",", ";", "\t", "|")}
    quoted = {number for records in parsed.values() for span in records for number in span[1:]}
    rows = {
        (span.start, delimiter): cells
        for delimiter, records in parsed.items()
        for span, cells in records.items()
        if span.start not in quoted
    }

    def score(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        return *header_score(rows[choice], known), -choice[0], len(rows[choice])

    best = max(rows, key=score, default=(0, default_delimiter))
    for (number, delimiter), cells in sorted(rows.items()):
        row = rows.get((best[0], delimiter), [])
        if number < best[0] and not any(cells[len(row) :]) and is_header_of(cells, row, known):
            return number, delimiter
    return best


def read_csv(stream: IO[str], origin: str, known: Collection[str], default_delimiter: str) -> Iterator[Row]:
    """Yield the rows of a delimited text file. `default_delimiter` is the one that its extension suggests."""

    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_WITH_IMAGES + 1), ""), 1):
            check_text(line, f"{origin}, line {number}")
            yield line

    csv.field_size_limit(MAX_WITH_IMAGES)
    rest = lines()
    if not (top := list(islice(rest, TITLE_LINES))):
        return
    skipped, delimiter = _find_header(top, known, default_delimiter)
    if any(line.strip() for line in top[:skipped]):
        log.warning(f"{origin}: the header is on line {skipped + 1}; the text above it is not read.")
    reader = csv.reader(chain(top[skipped:], rest), delimiter=delimiter, strict=True)
    line = skipped + 1
    try:
        header = next(reader)
        check_header(header, f"{origin}, line {line}")
        width = max((at + 1 for at, name in enumerate(header) if name.strip()), default=0)
        if width > 1 and all(name.startswith(" ") for name in header[1:width]):
            log.warning(f"{origin}: a space follows each {delimiter!r} of the header. In a cell, it is text.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                    if set(map(column_name, header)).isdisjoint(known) and width < len(cells):
                        raise BadValue(
                            f"{excerpt(cells, 200)} is under {excerpt(header)}, and neither has a known column. "
                            "Name the columns, as in data.columns.chosen=NAME; a title above them is then skipped."
                        )
                    raise BadValue(
                        f"{len(cells)} cells under {width} columns: {excerpt(cells)}. "
                        f"Give each column a cell, and put double quotes around text with {delimiter!r}."
                    )
                values = {name: read_cell(cell) for name, cell in zip(header, cells, strict=False) if name.strip()}
                yield Row(values, origin, f"line {line}")
            line = skipped + reader.line_num + 1
    except BadValue as error:
        raise UserError(f"{origin}, line {line}: {error}") from None
    except csv.Error as error:
        raise UserError(
            f"{origin}, line {line}: not a valid table row ({error}). "
            "Close each quoted cell, and double the quotes inside it."
        ) from None

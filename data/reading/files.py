"""Reads a data file as rows, each with its position in the file.

JSON and CSV are read with the standard library. The readers of `datasets` convert text (007, NA, dates) to other types,
and cannot name the line of an error.
"""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any

import chardet
import pyarrow as pa

from data.errors import UserError, excerpt, first_line
from data.reading.columnar import read_columnar
from data.reading.rows import MAX_DEPTH, FormattedNumber, Row, check_text, column_name, depth_of, is_message
from data.reading.sheets import read_workbook
from data.reading.tables import read_csv

log = logging.getLogger("preftune")

WORKBOOK = ".xlsx"
TABLES = (".csv", ".tsv", WORKBOOK)
FORMATS = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet", ".arrow")
_BLOCK = 1 << 20
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten or remove it."
_VALID, _INVALID = re.compile("[^\\x00-\\x7f\\udc80-\\udcff]"), re.compile("[\\udc80-\\udcff]")
# These are passed to chardet. charset-normalizer mistakes some short UTF-8 and Windows-1252 files for UTF-16.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


def file_format(path: Path) -> str | None:
    """A data file's suffix, without .gz, or None if it is not among FORMATS."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def read_file(
    path: Path, known: Collection[str] = (), encoding: str | None = None, sheets: list[str] | None = None
) -> Iterator[Row]:
    """Yield a file's rows. The `known` column names distinguish a table's header from a title above it."""
    kind = file_format(path)
    if kind is None:
        raise UserError(f"{path} is not a data file. Use one of {', '.join(FORMATS)}, gzipped or not.")
    try:
        if kind in (".parquet", ".arrow", WORKBOOK):
            with _open(path, "rb") as stream:
                if kind == WORKBOOK:
                    yield from read_workbook(stream, str(path), known, sheets)
                else:
                    yield from read_columnar(stream, str(path), kind)
            return
        encoding = encoding or _encoding(path)
        # Undecodable bytes become lone surrogates, so that the readers can name their line.
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as stream:
            if stream.read(1) != "\ufeff":  # an explicit encoding may not strip the BOM
                stream.seek(0)
            if kind in TABLES:
                yield from read_csv(stream, str(path), known, "\t" if kind == ".tsv" else ",")
            else:
                yield from _JsonReader(stream, str(path), known)
    except (OSError, EOFError, zlib.error, UnicodeError, LookupError, pa.ArrowException) as error:
        raise UserError(
            f"{path} cannot be read as {kind[1:]}: {first_line(error)}. "
            "Check that the file is complete and that its extension fits its content."
        ) from error


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _encoding(path: Path) -> str:
    """Detect a file's encoding from its first non-ASCII text, which may come after any number of ASCII rows."""
    with _open(path, "rb") as stream:
        first, blocks = stream.read(_BLOCK), iter(lambda: stream.read(_BLOCK), b"")
        sample = next(filterfalse(bytes.isascii, chain([first], blocks)), first) + stream.read(_BLOCK)
    encoding = chardet.detect(
        sample, max_bytes=2 * _BLOCK, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    as_utf8 = sample.decode(errors="surrogateescape")
    if encoding == "cp1252" and len(_VALID.findall(as_utf8)) > len(_INVALID.findall(as_utf8)):
        return "utf-8"  # with a damaged byte, which must be an error. Windows-1252 would garble every other accent.
    if encoding == "cp1252":
        log.warning(
            f"{path} is not valid UTF-8, so it is read as Windows-1252. If that is wrong, set the source's `encoding`; "
            "with utf-8, the error names the line of the first invalid byte."
        )
    return encoding or "utf-8"  # if nothing fits, reading as UTF-8 names the line of the first invalid byte


class _JsonReader:
    """Streams the rows of JSON Lines or of a JSON array, whatever the file is named.

    A row is an object, or a list of messages.
    """

    _space = re.compile(r"\s*")
    _decoder = json.JSONDecoder(parse_float=FormattedNumber, strict=True)

    def __init__(self, stream: IO[str], origin: str, known: Collection[str]) -> None:
        self.stream, self.origin, self.known = stream, origin, known
        self.text, self.at, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Row]:
        if self._peek() == "[":
            position, rows = f"line {self.line}", self._array()
            first = [*islice(rows, 1)]
            if first and self._is_turn(first[0].values):  # the array is one conversation, not a list of rows
                yield Row({"messages": [row.values for row in (*first, *rows)]}, self.origin, position)
            else:
                yield from first
                yield from rows
                if self._peek():
                    raise self._error("text follows the array; each row must be an object")
        while self._peek():
            yield self._row()

    def _is_turn(self, values: dict[str, Any]) -> bool:
        return is_message(values) and not any(column_name(name) in self.known for name in values)

    def _array(self) -> Iterator[Row]:
        self._advance(self.at + 1)
        while self._peek() != "]":
            yield self._row()
            if self._peek() == ",":
                self._advance(self.at + 1)
            elif self._peek() != "]":
                raise self._error("expected ',' or ']' after a row")
        self._advance(self.at + 1)

    def _row(self) -> Row:
        position = f"line {self.line}"
        where = f"{self.origin}, {position}"
        value: Any
        while True:
            try:
                value, end = self._decoder.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise UserError(f"{where}: {_TOO_DEEP}") from None
            except ValueError as error:
                # No JSON token spans lines, so an error before a line break is not caused by a partial read.
                problem = getattr(error, "pos", self.at)
                if self.text.find("\n", problem) < 0:
                    check_text(self.text[self.at :], where)
                    if self._fill():
                        continue
                lines_on = self.text.count("\n", self.at, problem)
                seen = f", seen on line {self.line + lines_on}" if lines_on else ""
                raise self._error(getattr(error, "msg", first_line(error)).removesuffix(" at") + seen) from None
        text = self.text[self.at : end]
        check_text(text, where)
        if not isinstance(value, dict):
            if not (isinstance(value, list) and value and is_message(value[0])):
                raise self._error("a row must be an object with named columns, or a list of messages")
            value = {"messages": value}
        if text.count("[") + text.count("{") > MAX_DEPTH and depth_of(value) > MAX_DEPTH:
            raise UserError(f"{where}: {_TOO_DEEP}")
        self._advance(end)
        return Row(value, self.origin, position)

    def _error(self, problem: str) -> UserError:
        found = self.text[self.at : self.at + 200].partition("\n")[0]
        return UserError(
            f"{self.origin}, line {self.line}: not a valid JSON row ({problem}). "
            f"Found {excerpt(found) if found else 'the end of the file'}. Fix or remove it."
        )

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            self._advance(self._space.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._fill():
                return self.text[self.at : self.at + 1]

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _fill(self) -> bool:
        """Read another block of the file into `text`, and return whether there was one."""
        more = self.stream.read(_BLOCK)
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

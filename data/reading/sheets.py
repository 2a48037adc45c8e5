"""Excel workbooks as rows. A cell gives the text that a clean CSV would hold."""

import logging
import re
import warnings
from collections.abc import Collection, Iterator
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cached_property
from itertools import islice
from typing import IO, Any

from data.errors import UserError, excerpt, first_line, located
from data.reading.rows import FormattedNumber, Row, UnreadableCell, check_text
from data.reading.tables import TITLE_LINES, check_header, header_score, is_header_of, read_cell

log = logging.getLogger("preftune")

_AS_TEXT = "Format the column as Text, and type the cell again."
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how a workbook writes a control character
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^]]*\]|[$€£¥ ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#,##0|0+)(?:\.(0+))?(%?)({_LITERAL})")
_XLSXWRITER = 124519  # the `calcId` of XlsxWriter, which pandas uses, and which stores 0 as every formula's result


def read_workbook(stream: IO[bytes], origin: str, known: Collection[str], wanted: list[str] | None) -> Iterator[Row]:
    """Yield the rows of the `wanted` sheets, or else of the one sheet that holds a table of known columns."""
    try:
        book = _Workbook(stream, origin, known)
        for name in book.choose(wanted):
            yield from book.rows(name)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on any error from its zip and XML parsers
        raise UserError(
            f"{origin} cannot be read as xlsx: {first_line(error)}. "
            "Check that the file is complete, and save it as an Excel workbook without a password."
        ) from error


class _Workbook:
    def __init__(self, stream: IO[bytes], origin: str, known: Collection[str]) -> None:
        self.stream, self.origin, self.known = stream, origin, known
        self.typed = self._load(results=False)

    @cached_property
    def results(self) -> Any:
        """The workbook with each formula replaced by its stored result."""
        return self._load(results=True)

    def _load(self, results: bool) -> Any:
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles that it could not write back
            book = openpyxl.load_workbook(self.stream, read_only=True, data_only=results, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store a size that leaves rows out
        return book

    def choose(self, wanted: list[str] | None) -> list[str]:
        """The names of the sheets to read."""
        sheets = {sheet.title: sheet for sheet in self.typed.worksheets}
        if wanted and len(sheets) > 1:
            if missing := [name for name in wanted if name not in sheets]:
                raise UserError(f"{self.origin} has no sheet {missing[0]!r}. Choose from {excerpt(list(sheets), 300)}.")
            return wanted
        headers = {name: self._header(name)[1] for name, sheet in sheets.items() if sheet.sheet_state == "visible"}
        counts = {name: header_score(header, self.known)[0] for name, header in headers.items() if any(header)}
        # A single known word can also occur in a sheet of notes.
        tables = [name for name, count in counts.items() if count >= min(2, max(counts.values()))]
        if len(tables) > 1:
            raise UserError(
                f"{self.origin} has several sheets that may hold the rows: {excerpt(tables, 300)}. Name those to "
                "read, as in 'data.sources.local.sheets=[NAME]' for data=local."
            )
        if others := [name for name in sheets if name not in tables and (name in counts or name not in headers)]:
            log.warning(f"{self.origin}: sheets that are not read: {excerpt(others, 300)}. Name any in `sheets`.")
        return tables

    def rows(self, name: str) -> Iterator[Row]:
        at, header = self._header(name)
        check_header(header, f"{self.origin}, sheet {name!r}, row {at}")
        if any(any(cells) for cells in islice(self._lines(name), at - 1)):
            log.warning(f"{self.origin}: the header of {name!r} is in row {at}; the text above it is not read.")
        for number, cells in islice(enumerate(self._lines(name), 1), at, None):
            if all(isinstance(cell, str) and not cell.strip() for cell in cells):
                continue
            row = Row({}, self.origin, f"sheet {name!r}, row {number}")
            check_text("".join(cell for cell in cells if isinstance(cell, str)), row.where)
            with located(row.where):
                row.values.update(_by_column(header, cells))
            yield row

    def _header(self, name: str) -> tuple[int, list[str]]:
        """The header's row number and names.

        It is the row with the most known names, unless that is a row of a table above it, or else the first with text.
        """
        filled = ((number, cells) for number, cells in enumerate(self._lines(name), 1) if any(cells))
        top = {
            number: [cell.strip() if isinstance(cell, str) else "" for cell in cells]
            for number, cells in islice(filled, TITLE_LINES)
        }
        best = max(top.items(), key=lambda line: header_score(line[1], self.known), default=(1, []))
        above = (line for line in top.items() if line[0] < best[0] and is_header_of(line[1], best[1], self.known))
        return next(above, best)

    def _lines(self, name: str) -> Iterator[list[Any]]:
        """The values of each row of a sheet. Formula results are parsed only up to the last row that has a formula."""
        computed = None
        for number, cells in enumerate(self.typed[name].iter_rows()):
            if any(cell.data_type == "f" for cell in cells):
                computed = computed or enumerate(self.results[name].iter_rows())
                stored = next(row for at, row in computed if at == number)
                yield [self._result(cell, result) for cell, result in zip(cells, stored, strict=True)]
            else:
                yield [_value(cell) for cell in cells]

    def _result(self, cell: Any, result: Any) -> object:
        is_missing = result.value is None and result.data_type == "n"
        is_placeholder = result.value == 0 and getattr(self.typed.calculation, "calcId", None) == _XLSXWRITER
        if cell.data_type == "f" and (is_missing or is_placeholder):
            return UnreadableCell(
                f"{cell.coordinate} is the formula {excerpt(cell.value)}, without a stored result. Open and save the "
                "workbook in a spreadsheet program, or store the cell as text if it is no formula."
            )
        return _value(result)


def _by_column(header: list[str], cells: list[Any]) -> dict[str, Any]:
    """A row's values by column name. A value without a header is named after its column's letter."""
    from openpyxl.utils import get_column_letter

    values = {name: "" for name in header if name}
    for at, cell in enumerate(cells):
        if at < len(header) and header[at]:
            values[header[at]] = read_cell(cell) if isinstance(cell, str) else cell  # type: ignore[assignment]
        elif cell != "":
            values[f"(column {get_column_letter(at + 1)})"] = cell
    return values


def _value(cell: Any) -> object:
    """A cell's text. A formatted number keeps its value too, for use as a score."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return UnreadableCell(f"{cell.coordinate} holds the error {value}. Fix its formula, or store the cell as text.")
    if isinstance(value, str):
        return _CONTROL.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # a spreadsheet shows 15 digits
        if cell.number_format.lower() in ("general", "@"):
            return digits
        if shown := _formatted(Decimal(digits), cell.number_format):
            return FormattedNumber(shown, value)
    elif shown := _iso(value, cell.number_format.lower()):
        return shown
    return UnreadableCell(
        f"{cell.coordinate} stores {value} in the format {excerpt(cell.number_format)}, "
        f"which may not be what was typed. {_AS_TEXT}"
    )


def _formatted(number: Decimal, number_format: str) -> str | None:
    """Format a number as Excel shows it. None unless the format has only zeros, separators, percent and literals."""
    sections = number_format.split(";")
    found = _NUMBER_FORMAT.fullmatch(re.sub(r"[_*].", "", sections[0]))  # ignores the padding codes
    if not found or (number < 0 and len(sections) > 1):
        return None
    before, whole, decimals, percent, after = found.groups(default="")
    scaled = abs(number).scaleb(2 if percent else 0)
    rounded = scaled.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP, Context(prec=400))
    digits = f"{rounded:,f}" if "," in whole else f"{rounded:f}".zfill(len(whole) + len(decimals) + bool(decimals))
    shown = re.sub(r'\[\$([^]-]*)[^]]*\]|["\\]', lambda mark: mark[1] or "", before + digits + percent + after)
    return "-" * (number < 0) + shown


def _iso(value: object, number_format: str) -> str | None:
    """A full date or a time of day in ISO format. None for a partial date, which Excel makes of input like 1/2."""
    codes = re.sub(r'"[^"]*"|\[[^]]*\]', "", number_format)
    precision = "seconds" if "s" in codes else "minutes"
    if isinstance(value, time):
        return value.isoformat(precision)
    if not isinstance(value, date) or "y" not in codes or "d" not in codes:
        return None
    if isinstance(value, datetime) and "h" in codes and value.time() != time():
        return value.isoformat(" ", precision)
    return value.strftime("%Y-%m-%d")

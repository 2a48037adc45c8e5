"""Rows that a Python caller passes in memory, stored as JSON Lines under a hash of their content.

A config names the rows by that hash alone, so the name is the same on every machine and after the run has moved. During
the call they are in an unnamed temporary file, which a crash cannot leave behind. A run copies them to rows/.
"""

import json
import logging
import mmap
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from conf.schema import Data
from data import pictures
from data.errors import UserError, excerpt
from data.migrate import shared_rows_folder
from data.reading.columnar import batches_of, read_batches
from data.reading.rows import MAX_DEPTH, FormattedNumber, Row, check_text, is_message
from data.storage import atomic_write, file_digest, is_disk_full, make_folder

log = logging.getLogger("preftune")

ROWS = "rows"
EVAL_SPLITS = ("validation", "test")
_NAME = re.compile(r"<(data|eval_data)>:([0-9a-f]{32})")
_ORIGIN, _PLACE = "`{}`", "row {} (counting from 0)"  # where a row is, for error messages
_KINDS = "Give a path, a Dataset, a DataFrame or a list of dicts."
_current_call: dict[str, mmap.mmap] = {}  # the rows of the current call, by digest
_runs: list[Path] = []  # the run folders whose rows the current job may read


def splits_of(data: Any) -> tuple[Any, Any]:
    """The training and the held-out rows of a dict of splits. Anything else is all for training."""
    if not _has_splits(data):
        return data, None
    if "train" not in data:
        raise UserError(
            f"data= has no split 'train', only {excerpt(list(data), 200)}. Give one, as in data=splits[NAME]."
        )
    held_out = next((name for name in EVAL_SPLITS if name in data), None)
    if unread := [name for name in data if name not in ("train", held_out)]:
        log.warning(f"data= has splits that are not read: {excerpt(unread, 200)}.")
    return data["train"], data[held_out] if held_out else None


def held_out_of(data: Any, keyword: str) -> Any:
    """The rows to evaluate on. Of a dict of splits, this is the held-out split or the only split."""
    if not _has_splits(data):
        return data
    if not (names := [name for name in EVAL_SPLITS if name in data]) and len(data) > 1:
        raise UserError(f"{keyword}= has the splits {excerpt(list(data), 200)}. Give the one to evaluate on.")
    return data[next(iter(names or data))]


def _has_splits(data: Any) -> bool:
    """Whether the data is a DatasetDict or a plain dict of splits, and not a dict of columns."""
    if not isinstance(data, Mapping) or not data:
        return False
    return "train" in data or all(hasattr(part, "column_names") for part in data.values())


def store_rows(data: Any, keyword: str) -> str:
    """Store the rows of the argument `keyword` until `forget_rows`, and return the source path that names them."""
    digest = xxhash.xxh3_128()
    try:
        with tempfile.TemporaryFile() as stream:
            for at, row in enumerate(_rows(data, keyword)):
                line = _line(row, f"{_ORIGIN.format(keyword)}, {_PLACE.format(at)}").encode("ascii")
                digest.update(line)
                stream.write(line)
            if not stream.tell():
                raise UserError(f"{keyword}= has no rows. If it is an iterator, it may have been read already.")
            stream.flush()
            _current_call[digest.hexdigest()] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise UserError(f"{keyword}= does not fit {tempfile.gettempdir()}. Set TMPDIR to a larger disk.") from None
    return f"<{keyword}>:{digest.hexdigest()}"


def forget_rows() -> None:
    _current_call.clear()


@contextmanager
def rows_of(runs: Iterable[Path]) -> Iterator[None]:
    """Let the block read the rows that these run folders hold."""
    count = len(_runs)
    _runs.extend(folder.absolute() for folder in runs)
    try:
        yield
    finally:
        del _runs[count:]


def keep_rows(data: Data, run: Path) -> None:
    """Copy the in-memory rows that a run's sources name to its rows/, and delete any others from there."""
    paths = [str(path) for source in data.sources.values() for path in (source.path, source.eval_path)]
    named = {rows.digest: rows for rows in map(InMemoryRows, filter(is_in_memory, paths))}
    for digest, rows in named.items():
        if not _has_digest(file := make_folder(run / ROWS, "run_dir") / f"{digest}.jsonl", digest):
            with atomic_write(file) as scratch, scratch.open("wb") as stream:
                stream.writelines(rows.lines())
    for file in run.glob(f"{ROWS}/{'[0-9a-f]' * 32}.jsonl"):
        if file.stem not in named:
            file.unlink()


def is_in_memory(path: str) -> bool:
    return bool(_NAME.fullmatch(path))


class InMemoryRows:
    """The rows that a source path names, from the current call or else from the copy in a run folder."""

    def __init__(self, path: str) -> None:
        keyword, self.digest = _NAME.findall(path)[0]
        self.origin = _ORIGIN.format(keyword)
        copies = (folder / f"{self.digest}.jsonl" for folder in (*(run / ROWS for run in _runs), shared_rows_folder()))
        content = _current_call.get(self.digest) or next(
            (file for file in copies if _has_digest(file, self.digest)), None
        )
        if content is None:
            raise UserError(
                f"{path} names rows that were given in Python, and their copy in the run's {ROWS}/ is missing or "
                f"damaged. Give them again, as in preftune.train(..., {keyword}=rows)."
            )
        self._content: mmap.mmap | Path = content

    def lines(self) -> Iterator[bytes]:
        if isinstance(self._content, Path):
            with self._content.open("rb") as stream:
                yield from stream
            return
        start = 0  # the mmap's own position would be shared by all readers
        while end := self._content.find(b"\n", start) + 1:
            yield self._content[start:end]
            start = end

    def __call__(self) -> Iterator[Row]:
        for at, line in enumerate(self.lines()):
            yield Row(json.loads(line, parse_float=FormattedNumber), self.origin, _PLACE.format(at))


def _has_digest(file: Path, digest: str) -> bool:
    return file.is_file() and file_digest(file) == digest


def _rows(data: Any, keyword: str) -> Iterable[Any]:
    """Iterate over the rows of a DataFrame, a Dataset, an Arrow stream or any iterable."""
    import pandas as pd
    from datasets import Dataset, IterableDataset

    if isinstance(data, pd.DataFrame):
        return _rows_of_frame(data, keyword)
    if isinstance(data, IterableDataset):
        log.warning(f"{keyword}= is a stream, and is read to its end first. For a part of it, give stream.take(COUNT).")
    if isinstance(data, Dataset | IterableDataset):
        is_computed = data.features is None or (isinstance(data, Dataset) and data.format["type"] == "custom")
        # A user's function computes such rows, and they may differ in their keys.
        return data if is_computed else _rows_of_batches(batches_of(data), keyword)
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        return _rows_of_batches(pa.RecordBatchReader.from_stream(data), keyword)
    if isinstance(data, Mapping):
        raise UserError(f"{keyword}= is a dict. {_KINDS} For a dict of columns, give pandas.DataFrame(columns).")
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise UserError(f"{keyword}={excerpt(data)} holds no rows. {_KINDS}")
    return data


def _rows_of_batches(batches: Iterable[pa.RecordBatch], keyword: str) -> Iterator[dict[str, Any]]:
    """The rows with their nulls, which a reward may read. Only messages and tools lose the nulls that Arrow added."""
    for row in read_batches(batches, _ORIGIN.format(keyword)):
        yield row.values | {name: cell for name, cell in row.with_nulls.items() if not _contains_chat(cell)}


def _contains_chat(value: Any) -> bool:
    """Whether a cell holds a message, a tool or a call, at any depth."""
    if not isinstance(value, dict):
        return isinstance(value, list) and any(map(_contains_chat, value))
    is_function = "name" in value and not value.keys().isdisjoint(("parameters", "input_schema", "arguments"))
    return is_function or is_message(value) or any(map(_contains_chat, value.values()))


def _rows_of_frame(frame: Any, keyword: str) -> Iterator[dict[str, Any]]:
    """A DataFrame's rows. An index that has a name is a column."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named)
    if duplicates := list(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{keyword}= has two columns named {excerpt(duplicates[0])}. Drop or rename one.")
    names = list(map(str, frame.columns))
    return (dict(zip(names, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def _line(row: Any, where: str) -> str:
    """A row as a line of JSON. As in a file, a list of messages is a row too."""
    if isinstance(row, list | tuple | np.ndarray) and len(row) and is_message(row[0]):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(f'{where} is {excerpt(row)}. Make each row a dict of its columns, such as {{"prompt": ...}}.')
    line = json.dumps({str(name): _jsonable(cell, f"{where}, column {name!r}", 2) for name, cell in row.items()})
    check_text(line, where)
    return line + "\n"


def _jsonable(value: Any, where: str, depth: int) -> Any:
    """Convert a cell to JSON types. pandas' missing values become None, and images data URLs."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if value != value else value
    if isinstance(value, Mapping | list | tuple) and depth > MAX_DEPTH:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten or remove it.")
    if isinstance(value, pictures.Picture):
        try:
            return pictures.data_url(pictures.encode(value))
        except OSError:  # its file is damaged, so its row will be counted as such
            return pictures.data_url(b"damaged")
    if isinstance(value, bytes) and pictures.format_of(value):
        return pictures.data_url(value)
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):  # as `datasets` stores media
        return {"bytes": pictures.data_url(value["bytes"])}
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item, where, depth + 1) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | time | timedelta | Decimal | PurePath | uuid.UUID):
        return str(value)
    if isinstance(value, np.floating):
        return _jsonable(float(str(value)), where, depth)  # gives 0.1, not 0.10000000149
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return _jsonable(value.tolist(), where, depth)
    raise UserError(
        f"{where} holds a value of the type {type(value).__name__}. Drop the column, or make it text, numbers, "
        "images, lists and dicts."
    )

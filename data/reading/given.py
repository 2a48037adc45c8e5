"""Rows that a Python caller holds in memory, stored as JSON Lines under a hash of their content.

A run names them as it would a file, so it can restart and be continued. The store is not in the cache, which may be
deleted at any time, and the name holds no path, so it is the same on every machine.
"""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from data.errors import UserError, excerpt
from data.reading.columnar import read_batches
from data.reading.files import read_file
from data.reading.rows import MAX_DEPTH, Row, check_text, is_message
from data.storage import file_digest, make_folder, user_path

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
EVAL_SPLITS = ("validation", "test")
_NAME = re.compile(r"<(data|eval_data)>:([0-9a-f]{32})")
_KINDS = "Give a path, a Dataset, a DataFrame or a list of dicts."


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
    """The rows to evaluate on: of a dict of splits, its held-out or its only one."""
    if not _has_splits(data):
        return data
    if not (names := [name for name in EVAL_SPLITS if name in data]) and len(data) > 1:
        raise UserError(f"{keyword}= has the splits {excerpt(list(data), 200)}. Give the one to evaluate on.")
    return data[next(iter(names or data))]


def _has_splits(data: Any) -> bool:
    """Whether it is a DatasetDict, or a plain dict like one. A dict of columns is not."""
    if not isinstance(data, Mapping) or not data:
        return False
    return "train" in data or all(hasattr(part, "column_names") for part in data.values())


def store_rows(data: Any, keyword: str) -> str:
    """Store the rows of the argument `keyword`, and return the path by which a source names them."""
    folder = make_folder(_store(), "XDG_DATA_HOME")
    scratch = folder / f".{uuid.uuid4().hex}.part"  # the file's name is known only at its end
    try:
        with scratch.open("w", encoding="ascii") as stream:
            stream.writelines(
                _line(row, f"{_origin(keyword)}, {_place(at)}") for at, row in enumerate(_rows(data, keyword))
            )
        if not scratch.stat().st_size:
            raise UserError(f"{keyword}= has no rows. If it is an iterator, it may have been read already.")
        digest = file_digest(scratch)
        scratch.replace(folder / f"{digest}.jsonl")
    except PermissionError as error:
        if error.filename != str(scratch):
            raise
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Set XDG_DATA_HOME to a writable folder."
        ) from None
    finally:
        scratch.unlink(missing_ok=True)
    return f"<{keyword}>:{digest}"


def is_given(path: str) -> bool:
    return bool(_NAME.fullmatch(path))


class GivenRows:
    """The stored rows that a path names."""

    def __init__(self, path: str) -> None:
        keyword, self.digest = _NAME.findall(path)[0]
        self.origin, self.file = _origin(keyword), _store() / f"{self.digest}.jsonl"
        if not self.file.is_file() or file_digest(self.file) != self.digest:
            raise UserError(
                f"{path} names rows that were given in Python, and their copy {self.file} is missing or damaged. "
                f"Give them again, as in preftune.train(..., {keyword}=rows)."
            )

    def __call__(self) -> Iterator[Row]:
        return (
            Row(row.values, self.origin, _place(at)) for at, row in enumerate(read_file(self.file, encoding="utf-8"))
        )


def _store() -> Path:
    home = user_path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    return home / "preftune" / f"rows-v{FORMAT_VERSION}"


def _origin(keyword: str) -> str:
    return f"`{keyword}`"


def _place(at: int) -> str:
    return f"row {at} (counting from 0)"


def _rows(data: Any, keyword: str) -> Iterable[Any]:
    """The rows of anything that holds some."""
    import pandas as pd
    from datasets import Dataset, IterableDataset

    if isinstance(data, pd.DataFrame):
        return _rows_of_frame(data, keyword)
    if isinstance(data, IterableDataset):
        log.warning(f"{keyword}= is a stream, and is read to its end first. For a part of it, give stream.take(COUNT).")
    if isinstance(data, Dataset | IterableDataset):
        is_computed = data.features is None or (isinstance(data, Dataset) and data.format["type"] == "custom")
        if is_computed:  # by the user's function, whose rows may differ in their keys
            return data
        tables = data.with_format("arrow").iter(batch_size=500)
        return _rows_of_batches(chain.from_iterable(table.to_batches() for table in tables), keyword)
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        return _rows_of_batches(pa.RecordBatchReader.from_stream(data), keyword)
    if isinstance(data, Mapping):
        raise UserError(f"{keyword}= is a dict. {_KINDS} For a dict of columns, give pandas.DataFrame(columns).")
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise UserError(f"{keyword}={excerpt(data)} holds no rows. {_KINDS}")
    return data


def _rows_of_batches(batches: Iterable[pa.RecordBatch], keyword: str) -> Iterator[dict[str, Any]]:
    return (row.values for row in read_batches(batches, _origin(keyword)))


def _rows_of_frame(frame: Any, keyword: str) -> Iterator[dict[str, Any]]:
    """A DataFrame's rows. An index that has a name is a column."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named)
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{keyword}= has two columns named {excerpt(twice[0])}. Drop or rename one.")
    names = list(map(str, frame.columns))
    return (dict(zip(names, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def _line(row: Any, where: str) -> str:
    """A row as a line of JSON. As in a file, a list of messages is a row too."""
    if isinstance(row, list | tuple | np.ndarray) and len(row) and is_message(row[0]):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(f'{where} is {excerpt(row)}. Make each row a dict of its columns, such as {{"prompt": ...}}.')
    line = json.dumps({str(name): _plain(cell, f"{where}, column {name!r}", 2) for name, cell in row.items()})
    check_text(line, where)
    return line + "\n"


def _plain(value: Any, where: str, depth: int) -> Any:
    """A cell in the types that JSON has. pandas' marks for an empty one become None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if value != value else value
    if isinstance(value, Mapping | list | tuple) and depth > MAX_DEPTH:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten or remove it.")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | time | timedelta | Decimal | PurePath | uuid.UUID):
        return str(value)
    if isinstance(value, np.floating):
        return _plain(float(str(value)), where, depth)  # as it is written: 0.1, not 0.10000000149
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return _plain(value.tolist(), where, depth)
    raise UserError(
        f"{where} holds a value of the type {type(value).__name__}. Drop the column, or make it text, numbers, "
        "lists and dicts."
    )

"""Reads Parquet and Arrow, and restores each row to what it was before it was stored.

Arrow gives every dict in a column the keys of all the others, as nulls. These nulls are removed, because a template
would print one tool's arguments in another tool's call. A reward gets the cells with their nulls.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from data.errors import UserError
from data.reading.rows import CONTENT_KEYS, GOOD_VOTES, MAX_ROW_CHARS, MESSAGE_ROLES, Row, check_text, is_message

Restorer = Callable[[Any], Any]
_POSITIVE_WORDS = {word for word in GOOD_VOTES.split() if not word.isdigit()}


def read_columnar(stream: IO[bytes], origin: str, kind: str) -> Iterator[Row]:
    from pyarrow import parquet

    if kind == ".parquet":
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(batch_size=_rows_at_once(file.schema_arrow))
    else:
        indexed = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if indexed else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
    return read_batches(batches, origin)


def _rows_at_once(schema: object) -> int:
    """Few, if they may hold images."""
    return 16 if re.search(r"binary|Image\(", str(schema)) else 1000


def _text_of(value: object) -> str:
    """A row's size leaves out its images."""
    if isinstance(value, dict | list):
        return "".join(map(_text_of, value.values() if isinstance(value, dict) else value))
    return "" if isinstance(value, bytes) else repr(value)


def batches_of(dataset: Any) -> Iterator[pa.RecordBatch]:
    """The Arrow batches of a Dataset or an IterableDataset."""
    for table in dataset.with_format("arrow").iter(batch_size=min(500, _rows_at_once(dataset.features))):
        yield from table.to_batches()


def read_batches(batches: Iterable[pa.RecordBatch], origin: str) -> Iterator[Row]:
    """Yield the rows of Arrow batches, numbered from 1."""
    number = 0
    for batch in batches:
        names, is_large = batch.schema.names, batch.nbytes > MAX_ROW_CHARS
        try:
            stored = [column.to_pylist() for column in batch.columns]
            columns = [_restored(*both, without_nulls) for both in zip(batch.columns, stored, strict=True)]
            with_nulls = {
                names[at]: _restored(batch.column(at), cells, None)
                for at, cells in enumerate(stored)
                if columns[at] is not cells
            }
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{origin}, after row {number}: a cell does not hold what its column's type says. Save the rows again."
            ) from error
        for name, classes in _misleading_classes(batch.schema).items():
            at = names.index(name)
            columns[at] = [classes.get(index) for index in columns[at]]
        for at, cells in enumerate(zip(*columns, strict=True)):
            number += 1
            whole = {name: column[at] for name, column in with_nulls.items()}
            row = Row(dict(zip(names, cells, strict=True)), origin, f"row {number}", whole)
            if is_large:
                check_text(_text_of(row.values), row.where)
            yield row


def _misleading_classes(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """The class names of each ClassLabel column whose class 0 is a positive vote, which its index would invert."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if name in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if any(re.sub(r"[ _-]", "", first.lower()) in _POSITIVE_WORDS for first in feature["names"][:1])
    }


def without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    """A dict without its nulls. A message without content keeps a null `content`, so that it is still a message."""
    kept = {key: item for key, item in entries.items() if item is not None}
    if CONTENT_KEYS.isdisjoint(kept) and is_message(entries) and kept.get("role", kept.get("from")) in MESSAGE_ROLES:
        kept["content"] = None
    return kept


def _restored(column: pa.Array, cells: list[Any], unpad: Restorer | None) -> list[Any]:
    """A column's cells as they were before Arrow stored them: the same list if none of them changes."""
    restore = _restorer(column, unpad)
    return list(map(restore, cells)) if restore else cells


def _restorer(array: pa.Array, unpad: Restorer | None) -> Restorer | None:
    """A function that restores one value of the array, or None if no value needs it. `unpad` removes a dict's nulls."""

    def unless_null(restore: Restorer) -> Restorer:
        return lambda value: None if value is None else restore(value)

    if isinstance(array.type, pa.JsonType):  # `datasets` stores mixed dicts as JSON, whose nulls are the user's
        return unless_null(json.loads)
    if isinstance(array, pa.MapArray):
        item = _restorer(array.items, unpad) or (lambda value: value)
        return unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        each = _restorer(array.flatten(), unpad)
        return each and unless_null(lambda items: list(map(each, items)))
    if isinstance(array, pa.StructArray):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        inner = {name: restore for name, child in children.items() if (restore := _restorer(child, unpad))}
        if inner or (unpad and any(child.null_count for child in children.values())):
            keep = unpad or dict
            return unless_null(lambda cell: {k: inner[k](v) if k in inner else v for k, v in keep(cell).items()})
    return None

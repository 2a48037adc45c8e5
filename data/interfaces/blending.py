"""OpenRLHF's `blending_datasets`, on the readers and the mixing that training uses."""

import json
import math
import os
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from conf.schema import Columns, Source
from data.corpus.mixing import mix
from data.errors import UserError, first_line
from data.layouts.detection import known_columns
from data.layouts.prompts import PROMPT_COLUMNS
from data.reading.files import TABLES, file_format
from data.reading.sources import open_split

_TEXT_COLUMNS = {*PROMPT_COLUMNS, "system", "output", "completion", "response", "chosen", "rejected", "text"}


def blending_datasets(
    datasets: str,
    probabilities: str | None = None,
    strategy: Any = None,
    seed: int = 42,
    max_count: float = 1e8,
    stopping_strategy: str = "all_exhausted",
    dataset_split: str = "train",
) -> Any:
    """Comma-separated sources as one Dataset: joined in order, or interleaved by `probabilities`."""
    names = [name.strip() for name in datasets.split(",")]
    if not all(names):
        raise UserError(f"{datasets=} has an empty name. Write sources with one comma between them.")
    shares = _shares(probabilities, len(names)) if probabilities else None
    args = getattr(strategy, "args", None)
    texts = _TEXT_COLUMNS | {getattr(args, key, None) or "" for key in ("input_key", "output_key")}
    limit = None if max_count is None or math.isinf(max_count) else int(max_count)
    parts = [_load(name, dataset_split, limit, texts) for name in names]
    try:
        return mix(parts, shares, seed, stopping_strategy)
    except ValueError as error:
        raise UserError(
            f"{datasets} cannot be blended: {first_line(error)}\n"
            "Give a column one type in every source, and stop at all_exhausted or first_exhausted."
        ) from error


def _shares(probabilities: str, sources: int) -> list[float]:
    try:
        shares = [float(share) for share in probabilities.split(",")]
    except ValueError:
        shares = []
    if len(shares) != sources or min(shares) < 0 or not math.isclose(sum(shares), 1, abs_tol=1e-8):
        raise UserError(f"{probabilities=} must be {sources} numbers, one for each source, that sum to 1.")
    return shares


def _load(name: str, split: str, limit: int | None, texts: set[str]) -> Dataset:
    path, _, subset = (name, "", "") if os.path.exists(name) else name.partition("@")  # noqa: PTH110
    source = Source(path=path.strip(), subset=subset.strip() or None)
    found = open_split(source, split, known_columns(Columns()) | texts)
    if isinstance(found.dataset, Dataset):
        return found.dataset if limit is None else found.dataset.select(range(min(limit, len(found.dataset))))
    if not (rows := list(islice(found.rows(), limit))):
        raise UserError(f"{name} gives no rows. Add some, raise max_count, or leave it out.")
    is_table = all(file_format(Path(origin)) in TABLES for origin in {row.origin for row in rows})
    columns = {}
    for column in dict.fromkeys(column for row in rows for column in row.values):
        cells = [row.values.get(column) for row in rows]
        try:
            columns[column] = pa.array(_typed(cells) if is_table and column not in texts else cells)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"{name}: the column {column!r} does not have one type: {first_line(error)}. "
                "Write all its values in one form."
            ) from None
    return Dataset(pa.table(columns))


def _typed(cells: list[Any]) -> list[Any]:
    """Convert a table's column to numbers or booleans, if every cell is written exactly as one. 007 stays text."""
    try:
        values = [json.loads(cell.lower()) for cell in cells]
    except (ValueError, AttributeError, RecursionError):
        return cells
    kinds = set(map(type, values))
    plain = all(json.dumps(value) == cell.lower() for value, cell in zip(values, cells, strict=True))
    return values if plain and (kinds <= {int, float} or kinds == {bool}) else cells

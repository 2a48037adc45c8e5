"""Rewrites the cells that hold a row's images, to keep the row in memory or to write it to a run's folder."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from data.errors import Drop
from data.image_store import exported
from data.images import mark_of
from data.layouts.images import ImageColumns
from data.layouts.prompts import Cells
from data.reading.images import ImageSources, is_inline
from data.reading.rows import Row


@dataclass
class ImageRewriter:
    columns: ImageColumns
    sources: ImageSources | None

    def with_marks(self, row: Row) -> Row:
        """The row with a mark for each image that it holds itself, so that it takes little memory."""
        if not (marked := self._rewritten(row, mark_of, only=is_inline)):
            return row
        with_nulls = {name: cell for name, cell in row.with_nulls.items() if name not in marked}
        return row._replace(values=row.values | marked, with_nulls=with_nulls)

    def exported(self, row: Row, run: Path) -> Cells:
        """The row's cells that hold images, as they are in a file of this run folder, which gets a copy of each."""
        return self._rewritten(row, partial(exported, run=run))

    def _rewritten(self, row: Row, name: Callable[[str], str], only: Callable[[Any], bool] = bool) -> Cells:
        def convert(source: Any) -> str:
            with suppress(Drop):
                if self.sources and only(source):
                    return name(self.sources.digest(source, row.origin))
            return source if isinstance(source, str) else ""

        return self.columns.rewritten(row.values, convert) if self.sources else {}

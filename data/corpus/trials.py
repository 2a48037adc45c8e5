"""Telling a short run on a large dataset, while the first rows are read, which keys spare it the rest."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from conf.schema import Data
from data.reading.rows import Row
from data.reading.sources import Split

log = logging.getLogger("preftune")

_FEW_ROWS = 2000  # so many cost too little to speak of
_SURPLUS = 10  # times the examples that are trained on
_HELD_OUT = 32


@dataclass
class Trial:
    examples: int  # the most that the run's steps take
    settings: Data
    _advised: bool = False

    def watching(self, split: Split) -> Split:
        """The same split, which gives the advice as soon as far more of its rows are read than the run takes."""

        def rows() -> Iterator[Row]:
            for count, row in enumerate(split.rows(), 1):
                if count == self._plenty:
                    self.note(count)
                yield row

        return replace(split, rows=rows)

    def note(self, rows: int) -> None:
        """Give the advice, once, if so many rows are far more than the run takes."""
        if self._advised or rows < self._plenty:
            return
        self._advised = True
        limits = {"max_examples": self.examples, "max_eval_examples": _HELD_OUT}
        keys = [f"data.{key}={limit}" for key, limit in limits.items() if getattr(self.settings, key) is None]
        if keys:
            log.warning(
                f"This run trains on at most {self.examples:,} examples, and prepares or evaluates far more rows. "
                f"For a quick trial on a sample, add {' '.join(keys)}"
            )

    @property
    def _plenty(self) -> int:
        return max(_FEW_ROWS, _SURPLUS * self.examples)

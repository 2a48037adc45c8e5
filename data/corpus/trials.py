"""Advises a short run on a large dataset to limit its examples, as soon as the surplus of rows is evident."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from conf.schema import Data
from data.reading.rows import Row
from data.reading.sources import DatasetSplit

log = logging.getLogger("preftune")

_FEW_ROWS = 2000  # fewer rows than this are too cheap to warn about
_SURPLUS = 10  # the ratio of rows to trained examples that triggers the advice
_HELD_OUT = 32


@dataclass
class TrialAdvisor:
    examples: int  # the most examples that the run trains on
    settings: Data
    _advised: bool = False

    def watching(self, split: DatasetSplit) -> DatasetSplit:
        """Wrap a split, so that the advice is given while its rows are still being read."""

        def rows() -> Iterator[Row]:
            for count, row in enumerate(split.rows(), 1):
                if count == self._threshold:
                    self.note(count)
                yield row

        return replace(split, rows=rows)

    def note(self, rows: int) -> None:
        """Give the advice, once, if `rows` is far more than the run trains on."""
        if self._advised or rows < self._threshold:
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
    def _threshold(self) -> int:
        return max(_FEW_ROWS, _SURPLUS * self.examples)

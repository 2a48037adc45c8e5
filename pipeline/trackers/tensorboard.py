"""TensorBoard: an event file for each attempt, in RUN/tensorboard/. This module needs the `tensorboard` extra."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from torch.utils.tensorboard import SummaryWriter

from pipeline.config.settings import settings
from pipeline.process.console import cell_text, printable
from pipeline.trackers.tracker import Rows, TrackedRun


class TensorBoardTracker:
    _writer: Any  # torch annotates its `file_writer` as None

    def start(self, run: TrackedRun) -> None:
        folder = run.folder / "tensorboard"
        first = 0
        if any(folder.glob("*tfevents*")):
            first = _first_new_step(run)
            time.sleep(1 - time.time() % 1)  # files are read by name, which orders only those of different seconds
        self._writer = SummaryWriter(folder, purge_step=first)  # hides earlier events from that step on
        given = {printable(name): _as_hparam(value) for name, value, _ in settings(run.config) if value is not None}
        # `add_hparams` would write them to a second run, apart from the metrics.
        self._writer.file_writer.add_summary(hparams_pb(given, trial_id=printable(run.name)), first)
        self.table(first, "settings", [{"key": name, "value": str(value)} for name, value in given.items()])
        for step, values in run.history.items():
            if step >= first:
                self.log(step, values)

    def log(self, step: int, values: dict[str, float]) -> None:
        with self._reopened_on_failure():
            for name, value in values.items():
                self._writer.add_scalar(printable(name), value, step)

    def table(self, step: int, name: str, rows: Rows) -> None:
        cells = [list(rows[0]), *([_as_code(cell_text(cell)) for cell in row.values()] for row in rows)]
        self._writer.file_writer.add_summary(text_pb(name, np.array(cells, dtype=object)), step)

    def flush(self) -> None:
        with self._reopened_on_failure():
            self._writer.flush()

    def finish(self, status: str) -> None:
        self._writer.close()

    @contextmanager
    def _reopened_on_failure(self) -> Iterator[None]:
        """One failed write, as on a full disk, ends the library's thread. Later events go to a new file."""
        try:
            yield
        except OSError:
            self._writer = SummaryWriter(self._writer.log_dir)
            raise


def _first_new_step(run: TrackedRun) -> int:
    """The first step that this attempt writes. The checkpoint's step is rewritten if metrics.jsonl has it."""
    if run.resume_step is None:
        return 0
    return run.resume_step if run.resume_step in run.history else run.resume_step + 1


def _as_hparam(value: object) -> float | str:
    return value if isinstance(value, int | float) else printable(str(value))


def _as_code(text: str) -> str:
    """The text as a block of code, since TensorBoard reads each cell as Markdown."""
    fence = "`" * max([3, *(len(marks) + 1 for marks in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"

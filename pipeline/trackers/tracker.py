"""What a tracker is, and what it is told about a run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from conf.schema import Config

PATIENCE_SECONDS = 20.0  # for a tracker to start

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class TrackedRun:
    config: Config
    folder: Path
    name: str
    group: str | None  # the sweep or the staged run that it is a part of
    restart_step: int | None  # of the checkpoint that this attempt goes on from
    history: dict[int, dict[str, float]]  # what metrics.jsonl keeps of earlier attempts, by step


NoteId = Callable[[str], None]  # takes the id with which a restart joins the same tracked run


class Tracker(Protocol):
    """Takes a copy of a run's metrics and tables. Its methods may wait and raise, as a `Courier` calls them."""

    def start(self, run: TrackedRun) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def table(self, step: int, name: str, rows: Rows) -> None: ...

    def flush(self) -> None:
        """Send what `log` has held back. It is called whenever no other call waits."""

    def finish(self, status: str) -> None: ...

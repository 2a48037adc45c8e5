"""The tracker protocol, and the description of a run that a tracker receives."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from conf.schema import Config

START_TIMEOUT = 20.0  # how long a run waits for a tracker to start

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class TrackedRun:
    config: Config
    folder: Path
    name: str
    group: str | None  # the sweep or staged run that this run belongs to
    resume_step: int | None  # the step of the checkpoint that this attempt resumes from
    history: dict[int, dict[str, float]]  # the metrics of earlier attempts, by step


SaveId = Callable[[str], None]  # stores the tracked run's id, with which a resumed run continues it


class Tracker(Protocol):
    """Receives a run's metrics and tables. Its methods may block and raise, since an `AsyncLogger` calls them."""

    def start(self, run: TrackedRun) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def table(self, step: int, name: str, rows: Rows) -> None: ...

    def flush(self) -> None:
        """Send what `log` has buffered. This is called whenever the queue of calls is empty."""

    def finish(self, status: str) -> None: ...

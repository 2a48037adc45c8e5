"""log.txt: a run's messages, and a line for each step. Every attempt appends to it."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from data.locks import lost_folder
from pipeline.process.console import printable

LOG = "log.txt"


class LogFile:
    """Lines are buffered until `start`, so that a refused run leaves its folder as it was."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG
        self._buffer: list[str] = []
        self._has_started = False

    def start(self) -> None:
        self._has_started = True
        self._flush()

    def write(self, text: str) -> None:
        lines = filter(None, printable(text).split("\n"))
        self._buffer += [f"{datetime.now():%Y-%m-%d %H:%M:%S}  {line.rstrip()}\n" for line in lines]
        if self._has_started:
            self._flush()

    def _flush(self) -> None:
        if lost_folder(self.path):
            return
        with suppress(OSError), self.path.open("a", encoding="utf-8") as stream:  # a failed write must not end the run
            stream.writelines(self._buffer)
            self._buffer = []

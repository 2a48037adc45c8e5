"""log.txt: what a run has said, and a line for each step. Every attempt adds to its end."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from data.locks import lost_folder
from pipeline.process.console import printable

LOG = "log.txt"


class LogFile:
    """Lines wait in memory until `begin`, so that a run which is refused leaves its folder as it was."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG
        self._waiting: list[str] = []
        self._has_begun = False

    def begin(self) -> None:
        self._has_begun = True
        self._flush()

    def write(self, text: str) -> None:
        lines = filter(None, printable(text).split("\n"))
        self._waiting += [f"{datetime.now():%Y-%m-%d %H:%M:%S}  {line.rstrip()}\n" for line in lines]
        if self._has_begun:
            self._flush()

    def _flush(self) -> None:
        if lost_folder(self.path):
            return
        with suppress(OSError), self.path.open("a", encoding="utf-8") as stream:  # a log must not end its run
            stream.writelines(self._waiting)
            self._waiting = []

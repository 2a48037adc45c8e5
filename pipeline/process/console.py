"""Messages, progress bars and tables. Only rank 0 prints, and user text is never interpreted as markup."""

import codecs
import io
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from pipeline.process.notebook import CellBars, in_notebook

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_INTERVAL = 10.0
_MAX_SILENCE = 3.0  # seconds
_COPY_WIDTH = 200
_IN_ASCII = str.maketrans({"⟦": "[[", "⟧": "]]"})
_NOTEBOOK_WIDTH = 120
_BITSANDBYTES_LOG = "bitsandbytes.backends.cpu.ops"
_copies: list[Callable[[str], None]] = []
_cells: list[CellBars] = []  # has one item while a job runs in a notebook
_bars: list["Bar"] = []  # the innermost is last
_printed = threading.Event()


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


# This writes to stdout in a notebook too, where rich would otherwise make each line a separate output.
console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False, quiet=not is_main_rank())
if in_notebook():
    console.width = _NOTEBOOK_WIDTH


def printable(text: str) -> str:
    """The text with terminal control characters escaped."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


@contextmanager
def copied_to(write: Callable[[str], None]) -> Iterator[None]:
    """Give `write` the plain text of each message and table while the block runs."""
    _copies.append(write)
    try:
        yield
    finally:
        _copies.remove(write)


@contextmanager
def messages_to_stderr() -> Iterator[None]:
    before, console.stderr = console.stderr, True
    try:
        yield
    finally:
        console.stderr = before


def _copy(text: str) -> None:
    _printed.set()
    for write in _copies:
        write(text)


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)
    _copy(printable(text))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None)
    for at, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if at else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell_text(cell))) for cell in row))
    say(f"\n{title}", "bold")
    console.print(table, crop=False)
    _copy("".join(segment.text for segment in console.render(table, console.options.update_width(_COPY_WIDTH))))


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.2e}"
    if value is None:
        return ""
    return f"{value:,}" if type(value) is int else str(value)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {record.getMessage()}", "yellow")


def route_warnings() -> None:
    """Show preftune's logged warnings on the console, and turn off other libraries' noise."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    _route_logs()


def _route_logs() -> None:
    log = logging.getLogger("preftune")
    if not any(isinstance(handler, _WarningHandler) for handler in log.handlers):
        log.addHandler(_WarningHandler())
    if log.level == logging.NOTSET:  # otherwise a quiet root logger would hide the warnings
        log.setLevel(logging.WARNING)
    # On a CPU with bf16, bitsandbytes asks the user to trust hub code for a kernel that preftune never calls.
    logging.getLogger(_BITSANDBYTES_LOG).setLevel(logging.ERROR)


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def allow_any_text() -> None:
    """Make stdout escape characters that its encoding lacks, instead of failing."""
    codecs.register_error("spell_out", _escape)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="spell_out")


@contextmanager
def caller_console() -> Iterator[None]:
    """Set up a Python caller's output like the command's, and restore its loggers and stdout after the block."""
    with ExitStack() as stack:
        for log in map(logging.getLogger, (None, "preftune", _BITSANDBYTES_LOG)):
            stack.callback(log.setLevel, log.level)
            stack.callback(log.handlers.__setitem__, slice(None), list(log.handlers))
        if isinstance(sys.stdout, io.TextIOWrapper):
            stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
        if in_notebook() and is_main_rank():
            _cells.append(CellBars())
            stack.callback(_cells.clear)
        allow_any_text()
        _route_logs()
        yield


class Bar:
    """A progress bar: live on a terminal or in a notebook, and an occasional plain line elsewhere."""

    def __init__(self, live: Progress | None, label: str, total: float, done: float) -> None:
        self.live, self.label, self.total, self.done, self._first = live, label, total, done, done
        self._note = ""
        self._started = self._printed = time.monotonic()
        if live:
            self._task = live.add_task(label, total=total, completed=int(done), note="")

    def __call__(self, amount: float = 1, note: str = "") -> None:
        """Advance by `amount`, and show `note` beside the count."""
        self.done, self._note = min(self.done + amount, self.total), note
        now = time.monotonic()
        if self.live:
            self.live.update(self._task, completed=self.done, note=note)
        elif _cells:
            _cells[0].draw()
        elif now - self._printed >= _LINE_INTERVAL or (note and self.done in (self._first + 1, self.total)):
            console.print(self.text(), soft_wrap=True)
            self._printed = now
            _printed.set()

    def text(self) -> str:
        """The count, the note and, once it can be estimated, the remaining time."""
        if not (self.done or _cells):
            return printable(f"{self.label}  {timedelta(seconds=round(time.monotonic() - self._started))} so far")
        parts = [f"{self.label} {self.done:.0f}/{self.total:.0f}", self._note]
        if self.done > self._first:
            left = (time.monotonic() - self._started) * (self.total - self.done) / (self.done - self._first)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return printable("  ".join(filter(None, parts)))


@contextmanager
def progress(label: str, total: float, done: float = 0) -> Iterator[Bar]:
    """Show a bar while the block runs. Bars may nest, as an evaluation does inside training."""
    if _cells:
        with _cells[0].showing(bar := Bar(None, label, total, done)):
            yield bar
        return
    if not console.is_terminal:
        with _innermost(bar := Bar(None, label, total, done)):
            yield bar
        return
    name = TextColumn("{task.description}", markup=False)
    counts = TextColumn("{task.completed:.0f}/{task.total:.0f}  {task.fields[note]}", markup=False)
    columns = (name, BarColumn(20), counts, TimeElapsedColumn(), TimeRemainingColumn())
    with (
        Progress(*columns, console=console, transient=True, speed_estimate_period=600) as live,
        _innermost(bar := Bar(live, label, total, done)),
    ):
        yield bar


@contextmanager
def _innermost(bar: Bar) -> Iterator[None]:
    _bars.append(bar)
    try:
        yield
    finally:
        _bars.remove(bar)


@contextmanager
def activity(label: str) -> Iterator[None]:
    """Name work that has no count. Whenever the block is silent for some seconds, the innermost work is printed."""
    # The stream is bound now, so that a reward that captures stdout never captures these lines.
    ended, output = threading.Event(), Console(file=console.file, quiet=console.quiet, force_jupyter=False)

    def break_silences() -> None:
        while not ended.is_set():
            if not _printed.wait(_MAX_SILENCE) and not (ended.is_set() or any(bar.live for bar in _bars)):
                with suppress(OSError):  # the job's own next message reports a closed or full output
                    output.out(_bars[-1].text(), highlight=False)
            _printed.clear()

    with ExitStack() as stack:
        stack.enter_context(_innermost(Bar(None, label, 0, 0)))
        if len(_bars) == 1 and not _cells:  # a notebook shows that its cell is running
            (thread := threading.Thread(target=break_silences, daemon=True)).start()
            for step in (thread.join, _printed.set, ended.set):
                stack.callback(step)
        yield

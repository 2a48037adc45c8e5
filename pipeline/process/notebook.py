"""Progress in a notebook: one output for a whole job, updated in place. It needs no widgets."""

import html
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

_SECONDS_BETWEEN_UPDATES = 0.5


class ProgressBar(Protocol):
    done: float
    total: float

    def text(self) -> str: ...


def in_notebook() -> bool:
    """Whether this process is an IPython kernel, as under Jupyter, Colab and VS Code."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class CellBars:
    """The active progress bars, stacked in one output. The last bar to end stays visible."""

    def __init__(self) -> None:
        self._bars: list[ProgressBar] = []
        self._output: Any = None
        self._drawn = 0.0

    @contextmanager
    def showing(self, bar: ProgressBar) -> Iterator[None]:
        self._bars.append(bar)
        self.draw(at_once=len(self._bars) == 1)
        try:
            yield
        finally:
            self.draw(at_once=len(self._bars) == 1)
            self._bars.pop()

    def draw(self, *, at_once: bool = False) -> None:
        if not at_once and time.monotonic() - self._drawn < _SECONDS_BETWEEN_UPDATES:
            return
        lines = [
            f'<div><progress value="{bar.done}" max="{bar.total}"></progress> {html.escape(bar.text())}</div>'
            for bar in self._bars
        ]
        forms = {"text/html": "".join(lines), "text/plain": "\n".join(bar.text() for bar in self._bars)}
        if self._output:
            self._output.update(forms, raw=True)
        else:
            self._output = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
        self._drawn = time.monotonic()

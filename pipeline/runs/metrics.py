"""metrics.jsonl, to which one line is appended for each step."""

import json
from pathlib import Path

from data.errors import UserError, first_line
from data.locks import require_held
from data.storage import finite, write_text


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


class MetricsFile:
    """A step's line is buffered while more of its metrics are expected, and is then appended in one write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line: dict[str, float] = {}  # of the last step that was logged
        self._is_buffered = False
        self._offset: int | None = None  # the byte offset of that line, if it is in the file

    def roll_back(self, step: int, saved: dict[str, float] | None) -> None:
        """Truncate the file after `step`. `saved` is the checkpoint's copy of that step's line.

        The kept lines are rewritten, which makes them strict JSON.
        """
        kept: list[str] = []
        for text in self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []:
            if self.line.get("step", -1) >= step:
                break
            try:
                line = json.loads(text)
                if line["step"] > step:
                    break
                kept.append(_as_text(line))
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{self.path} is damaged: {first_line(error)}. Restore or remove it.") from None
            self.line = line
        if kept:
            write_text(self.path, "".join(kept))
            self._offset = sum(map(len, kept[:-1]))
        else:
            require_held(self.path)
            self.path.unlink(missing_ok=True)
        if saved and saved["step"] > self.line.get("step", -1):
            self.line, self._offset, self._is_buffered = saved, None, True

    def add(self, step: int, metrics: dict[str, float]) -> None:
        if step != self.line.get("step"):
            self.flush()
            self.line, self._offset = {"step": step}, None
        self.line = self.line | metrics
        self._is_buffered = True

    def flush(self) -> None:
        """Append the buffered line. If the file has a line for the same step, as after resuming, replace that line."""
        if not self._is_buffered:
            return
        require_held(self.path)
        with self.path.open("ab") as stream:
            if self._offset is None:
                self._offset = stream.tell()
            else:
                stream.truncate(self._offset)
            stream.write(_as_text(self.line).encode())
        self._is_buffered = False


def _as_text(line: dict[str, float]) -> str:
    """A line in ASCII. A metric that is not finite is left out."""
    return json.dumps(finite(line, omit=True) | {"step": int(line["step"])}) + "\n"

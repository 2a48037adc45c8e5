"""The file of `task=generate` or `task=score`. It grows a chunk of rows at a time, and the summary records how far."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import xxhash

from data.episodes import Episode
from data.errors import UserError
from data.locks import require_held
from pipeline.process.console import Bar, progress, say
from pipeline.process.launch import Interrupted
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.stored import ROW_FILES
from pipeline.runs.summary import Metrics, Written

_BLOCK = 1 << 20


class RowFile:
    """All ranks call its methods, and rank 0 writes. Making it starts the run, and undoes any unrecorded write."""

    def __init__(self, run: Run) -> None:
        self.run, self.path, self._digest = run, run.folder / ROW_FILES[run.config.task], xxhash.xxh3_128()
        run.raise_if_finished()
        run.summary.written = self.written = run.ranks.on_main(self._kept)
        if self.written.rows:
            run.summary.rewards, run.summary.warnings = run.last_attempt.rewards, run.last_attempt.warnings
            say(f"Resuming after {self.written.rows:,} rows.")
        run.start()
        if run.ranks.main:
            self.path.touch()
            os.truncate(self.path, self.written.size)

    def _kept(self) -> Written:
        earlier = self.run.last_attempt.written
        if not (earlier and earlier.rows and self.path.exists()):
            return Written()
        with self.path.open("rb") as stream:
            for start in range(0, earlier.size, _BLOCK):
                self._digest.update(stream.read(min(_BLOCK, earlier.size - start)))
        if self._digest.hexdigest() != earlier.digest:
            raise UserError(
                f"{self.path} has changed since it was written. Restore it, or move it away to start again."
            )
        return earlier

    @contextmanager
    def writing(self, total: int) -> Iterator[Bar]:
        """Show the progress through `total` rows, and at the end record the means."""
        run = self.run
        try:
            with progress("Rows", total, self.written.rows) as bar:
                yield bar
        except (UserError, Interrupted) as error:
            if self.written.rows:
                error.add_note(f"{self.written.rows:,} rows are done. {run.how_to_resume}")
            raise
        run.summary.eval = metrics = self._means()
        run.log(0, prefixed("eval", metrics))
        say(f"{self.written.rows:,} rows gave {self.written.lines:,} lines in {self.path}")

    def append(self, lines: Sequence[dict[str, Any]], groups: Sequence[Sequence[Episode]]) -> None:
        """Add the lines of the next rows. `groups` has each of these rows' episodes."""
        before, text = self.written, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        content = text.encode(errors="backslashreplace")  # which is JSON's escape for half of a surrogate pair
        if self.run.ranks.main:
            require_held(self.path)
            with self.path.open("ab") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            self._digest.update(content)
        totals = Counter(before.totals)
        totals.update(_totals(groups))
        sizes = (before.rows + len(groups), before.lines + len(lines), before.size + len(content))
        self.run.summary.written = self.written = Written(*sizes, self._digest.hexdigest(), dict(totals))
        self.run.write_summary()

    def _means(self) -> Metrics:
        totals = Counter(self.written.totals)
        metrics = {name: totals[name] / totals["episodes"] for name in ("length", "finished") if totals["episodes"]}
        if count := totals["scored_rows"]:
            metrics["reward"] = mean = totals["reward"] / count
        if count > 1:
            metrics["reward_stderr"] = math.sqrt(max(totals["squares"] / count - mean**2, 0) / (count - 1))
        return metrics


def _totals(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    """The reward is averaged within a row first, since a row's episodes are not independent."""
    episodes = [episode for group in groups for episode in group]
    means = [fmean(own) for group in groups if (own := [e.reward for e in group if e.reward is not None])]
    totals = {"episodes": len(episodes), "length": sum(len(episode.completion_ids) for episode in episodes)}
    totals |= {"finished": sum(episode.finished for episode in episodes), "scored_rows": len(means)}
    return {**totals, "reward": math.fsum(means), "squares": math.fsum(mean**2 for mean in means)}

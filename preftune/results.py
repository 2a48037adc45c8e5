"""A run folder, as Python callers see it."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from data.errors import UserError
from data.storage import user_path


@dataclass(frozen=True, repr=False)
class Run:
    """A snapshot of a run. A staged run has the results of its last stage that has started."""

    folder: Path  # absolute
    summary: dict[str, Any]  # summary.json
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    config: dict[str, Any]  # config.yaml
    model_path: Path | None  # each of these three is None if the run has not written it
    adapter_path: Path | None
    best_path: Path | None
    stages: dict[str, "Run"]  # by name and in order; empty for a run without stages
    weights_path: Path | None = None  # the run's best model, else its final one, else a checkpoint
    rows_path: Path | None = None  # the file that task=generate or task=score writes

    def __repr__(self) -> str:
        facts = [self.summary[name] for name in ("task", "mode", "status") if name in self.summary]
        return f"<Run {self.folder}: {', '.join(facts)}>"

    def _repr_html_(self) -> str:
        """The run's report, for a notebook's cell."""
        from pipeline.calling.cell import report_frame

        return report_frame(self.folder)


@dataclass(frozen=True)
class Comparison:
    folder: Path  # absolute; it holds report.html
    rows: list[dict[str, Any]]  # the table: for each run, the settings that differ and its metrics
    best: Path | None  # the run that is clearly ahead, if one is
    note: str  # the outcome in words

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        from pipeline.runs.stored import COMPARISON

        stored = json.loads((folder / COMPARISON).read_bytes())
        return cls(folder.resolve(), stored["rows"], stored["best"] and Path(stored["best"]), stored["note"])

    def _repr_html_(self) -> str:
        from pipeline.calling.cell import page_frame

        return page_frame((self.folder / "report.html").read_text(encoding="utf-8"))


def load(run_dir: str | os.PathLike[str]) -> Run:
    """Read a run's folder, finished or not. It writes nothing, and imports no torch."""
    from pipeline.runs.ref import RunRef
    from pipeline.runs.stored import ROW_FILES, StoredRun, stage_folders, stage_names

    folder = user_path(run_dir).resolve()
    if stages := {stage.name: load(stage) for stage in stage_folders(folder)}:
        name, last = [*stages.items()][-1]
        if name != stage_names(folder)[-1]:  # an earlier stage's model is not the run's result
            status = "interrupted" if last.summary["status"] == "finished" else last.summary["status"]
            last = Run(folder, last.summary | {"status": status}, last.metrics, last.config, None, None, None, {})
        else:
            last = replace(last, weights_path=stages[RunRef.named(folder, "run_dir").folder.name].weights_path)
        return replace(last, folder=folder, stages=stages)
    if not (folder / "summary.json").exists():
        raise UserError(_why_no_run(folder))
    stored = StoredRun.read(folder)
    summary = json.loads((folder / "summary.json").read_bytes())
    model, adapter, best = (path if (path := folder / name).is_dir() else None for name in ("model", "adapter", "best"))
    best = best if stored.config.train.keeps_best else None  # any other best/ is the user's
    weights = found.path if (found := RunRef(folder).weights(verify=False)) else None
    rows = folder / ROW_FILES[stored.config.task] if stored.summary.written else None
    return Run(folder, summary, stored.lines, asdict(stored.config), model, adapter, best, {}, weights, rows)


def _why_no_run(folder: Path) -> str:
    from pipeline.runs.stored import LOCK, STAGES, job_folders

    if not folder.exists():
        return f"{folder} does not exist. Give the run_dir of a run."
    if (folder / LOCK).exists() or (folder / STAGES).exists():
        return f"The run in {folder} has not reached training, so it has nothing to read yet."
    if (folder.parent / "summary.json").exists():
        return f"{folder} is a part of a run. Load {folder.parent}."
    if jobs := job_folders(folder):
        return f"{folder} holds several runs. Load one of them, such as {jobs[0]}."
    return f"{folder} holds no run. Give the run_dir of one."

"""`task=compare`: one table and one page for any runs. Importing this loads no torch."""

import json
from dataclasses import replace
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from data.storage import finite, make_folder, user_path, write_text
from pipeline.reporting.comparison import BEST_MARK, sorted_jobs, sweep_table
from pipeline.reporting.report import render, write_report
from pipeline.runs.folders import new_folder
from pipeline.runs.metric_names import unknown_metric
from pipeline.runs.stored import COMPARISON, StoredRun, is_run, job_folders, read_sweep, stage_folders


def compare(config: Config) -> Path:
    """Returns the folder that holds the page and the table."""
    found = {run.folder.resolve(): run for name in config.runs or () for run in _runs_at(name)}
    if len(runs := list(found.values())) < 2:
        raise UserError("task=compare needs two runs or more. Name them or a sweep's root, as in 'runs=[A,B]'.")
    if config.metric and not any(run.curve(config.metric) for run in runs):
        raise unknown_metric(config.metric, {name: None for run in runs for name in run.last_metrics if name != "step"})
    for run in runs if config.metric else ():
        run.config = replace(run.config, metric=config.metric, metric_best=config.metric_best)
    folder = user_path(config.run_dir) if config.run_dir else new_folder(config.task)
    if is_run(folder) or (
        job_folders(folder) and not (folder / COMPARISON).exists() and (folder / "report.html").exists()
    ):
        raise UserError(f"{folder} has a report of its own. Set run_dir to a new folder for the comparison.")
    labels = _labels(list(found))
    table = sweep_table("Runs", runs, labels)
    rows = [dict(zip(table.header, row, strict=True)) for row in table.rows]
    best = [str(path) for path, row in zip(found, rows, strict=True) if row.pop("", "") == BEST_MARK]
    page, stored = (
        render(folder, "sweep", runs, labels),
        {"rows": rows, "best": next(iter(best), None), "note": table.note},
    )
    table.show()
    write_report(make_folder(folder, "run_dir"), page)
    write_text(folder / COMPARISON, json.dumps(finite(stored), indent=1) + "\n")
    return folder


def _runs_at(name: str) -> list[StoredRun]:
    """A run, a staged run's last stage that has started, or the jobs of a sweep."""
    folder = user_path(name)
    if stages := stage_folders(folder):
        return [StoredRun.read(stages[-1])]
    if (folder / "summary.json").exists():
        return [StoredRun.read(folder)]
    if jobs := read_sweep(folder):
        return sorted_jobs(jobs)
    raise UserError(f"runs names {name}, which holds no run and no sweep. Name the folder that a run printed.")


def _labels(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    ends = (
        ["/".join(path.parts[-size:]) for path in folders] for size in range(1, max(len(f.parts) for f in folders) + 1)
    )
    return next(labels for labels in ends if len(set(labels)) == len(labels))

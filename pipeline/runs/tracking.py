"""Forwards a run's metrics and tables to all its trackers, which are defined in pipeline/trackers/."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from conf.schema import Config
from data.errors import UserError, first_line
from pipeline.runs.stored import STAGES, read_lines
from pipeline.runs.summary import Summary
from pipeline.trackers import tracker
from pipeline.trackers.async_logger import AsyncLogger, Call
from pipeline.trackers.privacy import tracked_config
from pipeline.trackers.tracker import Rows, TrackedRun, Tracker
from pipeline.trackers.wandb import WandbTracker, wandb_mode

_PACKAGES = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny sqlalchemy alembic"}


def require_trackers(config: Config) -> None:
    """Raise a UserError if a tracker's packages cannot be imported."""
    _disable_telemetry(config)
    for name in config.trackers or ():
        try:
            module = import_module(f"pipeline.trackers.{name}")
            if name == "mlflow":
                module.import_store()
        except Exception as error:  # a package that is incompatible with the installed protobuf raises other errors
            raise UserError(
                f"The tracker {name} cannot be imported: {first_line(error)}. "
                f"Run pip install {_PACKAGES[name]}, or leave it out of trackers."
            ) from None


class Trackers:
    """All trackers of a run. `sweep` is the root folder of the run's sweep, if it has one."""

    def __init__(self, sweep: Path | None) -> None:
        self._sweep = sweep
        self._loggers: list[AsyncLogger] = []
        self._history: dict[int, dict[str, float]] = {}
        self._log_samples = False

    def start(self, config: Config, folder: Path, summary: Summary, resume_step: int | None) -> None:
        """Start the trackers, and store their run ids in the summary so that a resumed run continues the same runs."""
        _disable_telemetry(config)
        chosen = dict(_configured(config, summary))
        if not chosen:
            return
        self._history, self._log_samples = _history(folder, resume_step), config.log_samples
        folder = folder.resolve()
        staged = folder.parent if (folder.parent / STAGES).exists() else None
        name = f"{staged.name}/{folder.name}" if staged else folder.name
        group, shown = self._sweep or staged, tracked_config(config)
        run = TrackedRun(shown, folder, name, group.name if group else None, resume_step, self._history)
        self._loggers = [AsyncLogger(title, each, run) for title, each in chosen.items()]
        deadline = time.monotonic() + tracker.START_TIMEOUT
        for logger in self._loggers:
            logger.wait_for_start(deadline)

    def log(self, step: int, values: dict[str, float]) -> None:
        known = self._history.get(step, {})  # a resumed run evaluates its checkpoint's step again
        if new := {name: value for name, value in values.items() if known.get(name) != value}:
            self._submit("log", lambda each: each.log(step, new))

    def table(self, step: int, name: str, rows: Rows) -> None:
        """Forward a table of prompts and completions, if `log_samples` is set."""
        if self._log_samples and (copy := [dict(row) for row in rows]):
            self._submit("log a table", lambda each: each.table(step, name, copy))

    def finish(self, status: str) -> None:
        loggers, self._loggers, now = self._loggers, [], time.monotonic()
        for logger in loggers:
            logger.submit_finish(status)
        for logger in loggers:
            logger.wait_for_end(now, 3 * tracker.START_TIMEOUT)

    def _submit(self, action: str, call: Call) -> None:
        for logger in self._loggers:
            logger.submit(action, call)


def _disable_telemetry(config: Config) -> None:
    """Turn off the libraries' telemetry. They read these variables on import."""
    if "mlflow" in (config.trackers or ()):
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if wandb_mode(config) != "disabled":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def _configured(config: Config, summary: Summary) -> Iterator[tuple[str, Tracker]]:
    """The trackers that the config asks for, each with its name."""
    if wandb_mode(config) != "disabled":
        yield "wandb", WandbTracker(summary.wandb_id, partial(setattr, summary, "wandb_id"))
    if "tensorboard" in (config.trackers or ()):
        from pipeline.trackers.tensorboard import TensorBoardTracker

        yield "TensorBoard", TensorBoardTracker()
    if "mlflow" in (config.trackers or ()):
        from pipeline.trackers.mlflow import MlflowTracker

        yield "MLflow", MlflowTracker(summary.mlflow_id, partial(setattr, summary, "mlflow_id"))


def _history(folder: Path, resume_step: int | None) -> dict[int, dict[str, float]]:
    """The metrics up to the step that the run resumes from, by step."""
    if resume_step is not None:
        with suppress(UserError, KeyError, TypeError, AttributeError):  # the run itself reports a damaged file
            by_step = {line.pop("step"): line for line in read_lines(folder / "metrics.jsonl")}
            return {step: values for step, values in by_step.items() if step <= resume_step}
    return {}

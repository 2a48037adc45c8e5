"""A run's trackers, as one. The trackers themselves are in pipeline/trackers/."""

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
from pipeline.trackers.courier import Call, Courier
from pipeline.trackers.privacy import tracked_config
from pipeline.trackers.tracker import Rows, TrackedRun, Tracker
from pipeline.trackers.wandb import WandbTracker, wandb_mode

_PACKAGES = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny sqlalchemy alembic"}


def require_trackers(config: Config) -> None:
    """Refuse a tracker whose packages are missing."""
    _silence_libraries(config)
    for name in config.trackers or ():
        try:
            module = import_module(f"pipeline.trackers.{name}")
            if name == "mlflow":
                module.import_store()
        except Exception as error:  # a package that does not suit the installed protobuf raises other errors
            raise UserError(
                f"The tracker {name} cannot be imported: {first_line(error)}. "
                f"Run pip install {_PACKAGES[name]}, or leave it out of trackers."
            ) from None


class Trackers:
    """Passes a run's metrics and tables on. `sweep` is the root of the sweep that the run is a job of."""

    def __init__(self, sweep: Path | None) -> None:
        self._sweep = sweep
        self._couriers: list[Courier] = []
        self._history: dict[int, dict[str, float]] = {}
        self._takes_samples = False

    def start(self, config: Config, folder: Path, summary: Summary, restart_step: int | None) -> None:
        """Begin tracking, and note in the summary the ids with which a restart joins the same tracked runs."""
        _silence_libraries(config)
        chosen = dict(_chosen(config, summary))
        if not chosen:
            return
        self._history, self._takes_samples = _history(folder, restart_step), config.log_samples
        folder = folder.resolve()
        staged = folder.parent if (folder.parent / STAGES).exists() else None
        name = f"{staged.name}/{folder.name}" if staged else folder.name
        group, shown = self._sweep or staged, tracked_config(config)
        run = TrackedRun(shown, folder, name, group.name if group else None, restart_step, self._history)
        self._couriers = [Courier(title, each, run) for title, each in chosen.items()]
        deadline = time.monotonic() + tracker.PATIENCE_SECONDS
        for courier in self._couriers:
            courier.wait_for_start(deadline)

    def log(self, step: int, values: dict[str, float]) -> None:
        known = self._history.get(step, {})  # a restart evaluates the step of its checkpoint again
        if new := {name: value for name, value in values.items() if known.get(name) != value}:
            self._send("log", lambda each: each.log(step, new))

    def table(self, step: int, name: str, rows: Rows) -> None:
        """Pass on prompts and replies, under `log_samples`."""
        if self._takes_samples and (copy := [dict(row) for row in rows]):
            self._send("log a table", lambda each: each.table(step, name, copy))

    def finish(self, status: str) -> None:
        couriers, self._couriers, now = self._couriers, [], time.monotonic()
        for courier in couriers:
            courier.send_last(status)
        for courier in couriers:
            courier.wait_for_end(now, 3 * tracker.PATIENCE_SECONDS)

    def _send(self, what: str, call: Call) -> None:
        for courier in self._couriers:
            courier.send(what, call)


def _silence_libraries(config: Config) -> None:
    """Turn off what the libraries would report to their makers. Each reads its variable as early as its import."""
    if "mlflow" in (config.trackers or ()):
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if wandb_mode(config) != "disabled":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def _chosen(config: Config, summary: Summary) -> Iterator[tuple[str, Tracker]]:
    """The trackers that the config asks for, each with its name."""
    if wandb_mode(config) != "disabled":
        yield "wandb", WandbTracker(summary.wandb_id, partial(setattr, summary, "wandb_id"))
    if "tensorboard" in (config.trackers or ()):
        from pipeline.trackers.tensorboard import TensorBoardTracker

        yield "TensorBoard", TensorBoardTracker()
    if "mlflow" in (config.trackers or ()):
        from pipeline.trackers.mlflow import MlflowTracker

        yield "MLflow", MlflowTracker(summary.mlflow_id, partial(setattr, summary, "mlflow_id"))


def _history(folder: Path, restart_step: int | None) -> dict[int, dict[str, float]]:
    """The metrics that a restart keeps, by step."""
    if restart_step is not None:
        with suppress(UserError, KeyError, TypeError, AttributeError):  # the run itself reports a damaged file
            by_step = {line.pop("step"): line for line in read_lines(folder / "metrics.jsonl")}
            return {step: values for step, values in by_step.items() if step <= restart_step}
    return {}

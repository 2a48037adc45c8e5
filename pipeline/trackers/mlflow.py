"""MLflow, through a client of its own, so that a user's active run stays as it is. It needs the `mlflow` extra."""

import json
import os
import re
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import mlflow
import xxhash
from filelock import FileLock
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from pipeline.config.settings import settings
from pipeline.process.console import printable
from pipeline.trackers.tracker import NoteId, Rows, TrackedRun

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}
_LONGEST_NAME, _LONGEST_VALUE, _LARGEST_BATCH = 250, 6000, 1000  # MLflow's limits
_TABLES, _MOST_TABLES = "mlflow.loggedArtifacts", 100  # the tag that lists the tables for its UI, and how many fit


def tracking_uri() -> str:
    """The store that the user has named, or else mlflow.db in the working directory."""
    if mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(Path("mlflow.db").resolve())).render_as_string()


def import_store() -> None:
    """Import what a SQLite store needs and mlflow-skinny does not bring."""
    if tracking_uri().startswith("sqlite:"):
        import_module("alembic")  # which needs SQLAlchemy


def allowed_name(name: str) -> str:
    """The name, or if MLflow would refuse it, one with `_` for each such character and a hash to keep it apart."""
    parts = [re.sub(r"[^\w.\- ]|^\.\.?$|^\.\.|^$", "_", part) for part in name.split("/")]
    allowed = "/".join(parts)
    if allowed == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{allowed[: _LONGEST_NAME - 9]}-{xxhash.xxh32_hexdigest(ascii(name).encode())}"


class MlflowTracker:
    """MLflow cannot delete a value, so a restart sends only those that the tracked run lacks or has otherwise."""

    def __init__(self, run_id: str | None, note_id: NoteId) -> None:
        self._id, self._note_id, self._uri = run_id, note_id, tracking_uri()
        self._earlier: dict[tuple[str, int], float] = {}  # by name and step
        self._waiting: list[Metric] = []

    def start(self, run: TrackedRun) -> None:
        # Jobs that start together would each make a new database's tables.
        is_sqlite = self._uri.startswith("sqlite:")
        with FileLock(run.config.cache_folder / "mlflow.lock") if is_sqlite else nullcontext():
            self._client = mlflow.MlflowClient(self._uri)
            tracked = self._join() or self._create(run)
        self._id = tracked.info.run_id
        self._note_id(tracked.info.run_id)
        given = {allowed_name(name): printable(str(value))[:_LONGEST_VALUE] for name, value, _ in settings(run.config)}
        first = tracked.data.params  # which cannot change, though a restart may change a key that is free
        self._client.log_batch(
            self._id,
            params=[Param(name, value) for name, value in given.items() if name not in first],
            tags=[RunTag(name, value) for name, value in given.items() if first.get(name, value) != value],
            synchronous=True,
        )
        for name in tracked.data.metrics:
            points = sorted(self._client.get_metric_history(self._id, name), key=lambda point: point.timestamp)
            self._earlier |= {(name, point.step): point.value for point in points}
        for step, values in run.history.items():
            self.log(step, values)

    def _join(self) -> Any:
        """The earlier attempts' tracked run, unless it was deleted or is in another store."""
        if not self._id:
            return None
        try:
            tracked = self._client.get_run(self._id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if tracked.info.lifecycle_stage != "active":
            return None
        self._client.update_run(self._id, status="RUNNING")
        return tracked

    def _create(self, run: TrackedRun) -> Any:
        tags = {"folder": run.folder.resolve(), "group": run.group}
        named = {f"preftune.{name}": printable(str(value)) for name, value in tags.items() if value}
        return self._client.create_run(self._experiment_id(), tags=named, run_name=printable(run.name))

    def _experiment_id(self) -> str:
        name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if number and not name:
            return number
        name = name or "preftune"
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another job of the sweep may have made it meanwhile
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return found.experiment_id

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            if self._earlier.pop((key := allowed_name(name), step), None) != value:
                self._waiting.append(Metric(key, value, now, step))

    def table(self, step: int, name: str, rows: Rows) -> None:
        """Write the artifact NAME/step-N.json. `log_table` would add a restart's rows to the first attempt's."""
        cells = [[printable(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows]
        path = f"{name}/step-{step}.json"
        self._client.log_dict(self._id, {"columns": list(rows[0]), "data": cells}, path)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(_TABLES, "[]"))
        if (entry := {"path": path, "type": "table"}) not in listed:
            self._client.set_tag(self._id, _TABLES, json.dumps([*listed, entry][-_MOST_TABLES:]))

    def flush(self) -> None:
        """Send the values that wait, many in a request. If that fails, they wait for the next time."""
        while batch := self._waiting[:_LARGEST_BATCH]:
            self._client.log_batch(self._id, metrics=batch, synchronous=True)
            del self._waiting[: len(batch)]

    def finish(self, status: str) -> None:
        try:
            self.flush()
        finally:
            self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))

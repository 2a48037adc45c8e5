"""MLflow, through a separate client that leaves the user's active run alone. It needs the `mlflow` extra."""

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
from pipeline.trackers.tracker import Rows, SaveId, TrackedRun

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}
_MAX_NAME, _MAX_VALUE, _MAX_BATCH = 250, 6000, 1000  # MLflow's limits
_TABLES_TAG, _MAX_TABLES = "mlflow.loggedArtifacts", 100  # the tag that lists the tables for its UI, and how many fit


def tracking_uri() -> str:
    """The store that the user has named, or else mlflow.db in the working directory."""
    if mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(Path("mlflow.db").resolve())).render_as_string()


def import_store() -> None:
    """Import the packages that a SQLite store needs and mlflow-skinny does not install."""
    if tracking_uri().startswith("sqlite:"):
        import_module("alembic")  # which needs SQLAlchemy


def allowed_name(name: str) -> str:
    """The name if MLflow accepts it. Otherwise invalid characters become `_`, and a hash keeps the name unique."""
    parts = [re.sub(r"[^\w.\- ]|^\.\.?$|^\.\.|^$", "_", part) for part in name.split("/")]
    allowed = "/".join(parts)
    if allowed == name and len(name) <= _MAX_NAME:
        return name
    return f"{allowed[: _MAX_NAME - 9]}-{xxhash.xxh32_hexdigest(ascii(name).encode())}"


class MlflowTracker:
    """MLflow cannot delete a value, so a resumed run sends only values that are new or different."""

    def __init__(self, run_id: str | None, save_id: SaveId) -> None:
        self._id, self._save_id, self._uri = run_id, save_id, tracking_uri()
        self._earlier: dict[tuple[str, int], float] = {}  # by name and step
        self._buffer: list[Metric] = []

    def start(self, run: TrackedRun) -> None:
        # Without the lock, jobs that start together would each create a new database's tables.
        is_sqlite = self._uri.startswith("sqlite:")
        with FileLock(run.config.cache_folder / "mlflow.lock") if is_sqlite else nullcontext():
            self._client = mlflow.MlflowClient(self._uri)
            tracked = self._resume() or self._create(run)
        self._id = tracked.info.run_id
        self._save_id(tracked.info.run_id)
        given = {allowed_name(name): printable(str(value))[:_MAX_VALUE] for name, value, _ in settings(run.config)}
        first = tracked.data.params  # parameters are immutable, so a key that changes on resuming becomes a tag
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

    def _resume(self) -> Any:
        """Reopen the tracked run of earlier attempts. Returns None if it was deleted or is in another store."""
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
                self._buffer.append(Metric(key, value, now, step))

    def table(self, step: int, name: str, rows: Rows) -> None:
        """Write the artifact NAME/step-N.json. `log_table` would append a resumed run's rows to the earlier ones."""
        cells = [[printable(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows]
        path = f"{name}/step-{step}.json"
        self._client.log_dict(self._id, {"columns": list(rows[0]), "data": cells}, path)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(_TABLES_TAG, "[]"))
        if (entry := {"path": path, "type": "table"}) not in listed:
            self._client.set_tag(self._id, _TABLES_TAG, json.dumps([*listed, entry][-_MAX_TABLES:]))

    def flush(self) -> None:
        """Send the buffered values in batches. After a failure they stay buffered for the next flush."""
        while batch := self._buffer[:_MAX_BATCH]:
            self._client.log_batch(self._id, metrics=batch, synchronous=True)
            del self._buffer[: len(batch)]

    def finish(self, status: str) -> None:
        try:
            self.flush()
        finally:
            self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))

"""Trackers, which get a copy of a run's metrics and tables. Weights & Biases is the one so far."""

import logging
import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from conf.schema import Config
from data.errors import first_line
from pipeline.runs.summary import Summary

log = logging.getLogger("preftune")

PATIENCE_SECONDS = 20


class Tracker(Protocol):
    """Takes a copy of a run's metrics and tables. Nothing that goes wrong in one may block or end a run."""

    def start(self, config: Config, folder: Path, run_id: str | None) -> str | None:
        """Begin tracking, and return the id with which a restart joins the same tracked run."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def table(self, step: int, name: str, rows: list[dict[str, Any]]) -> None: ...

    def finish(self, status: str) -> None: ...


class WandbTracker:
    """Logs to Weights & Biases if `wandb.mode` asks for it. A sweep's jobs form a group."""

    def __init__(self, sweep: str | None) -> None:
        self.sweep = sweep
        self._run: Any = None

    def start(self, config: Config, folder: Path, run_id: str | None) -> str | None:
        if config.wandb.mode == "disabled" or os.environ.get("WANDB_MODE") == "disabled":
            return run_id
        import wandb

        identity = run_id or uuid.uuid4().hex[:12]
        mode = "offline" if os.environ.get("WANDB_MODE") == "offline" else config.wandb.mode

        def begin(mode: Any, run_id: str) -> None:
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                raise PermissionError("no API key is set; `wandb login` sets one")
            self._run = wandb.init(
                project=config.wandb.project,
                entity=config.wandb.entity,
                id=run_id,
                resume="allow" if mode == "online" else None,
                name=folder.name,
                group=self.sweep,
                config=asdict(config),
                dir=str(folder),
                mode=mode,
                reinit="create_new",
                settings=wandb.Settings(init_timeout=PATIENCE_SECONDS, console="off", silent=mode == "offline"),
            )
            # wandb drops a step below its last, and a restart repeats those after its checkpoint.
            self._run.define_metric("*", step_metric="step")

        started = self._attempt(f"start {mode}", lambda: begin(mode, identity))
        if not started and mode == "online":
            log.warning(f"Logging offline instead. Upload later with `wandb sync {folder}/wandb/offline-*`.")
            # wandb keeps an id for itself once a start has failed.
            self._attempt("start offline", lambda: begin("offline", f"{identity}-offline"))
        return identity

    def log(self, step: int, values: dict[str, float]) -> None:
        if not self._run:
            return
        logged = self._attempt("log", lambda: self._run.log({"step": step} | values))
        if not logged:
            self._run = None

    def table(self, step: int, name: str, rows: list[dict[str, Any]]) -> None:
        if self._run and rows:
            import wandb

            def send() -> None:
                table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
                self._run.log({"step": step, name: table})

            self._attempt("log a table", send)

    def finish(self, status: str) -> None:
        run, self._run = self._run, None
        if run is None:
            return

        def end() -> None:
            run.summary["status"] = status
            run.finish(exit_code=int(status != "finished"))

        # `finish` waits for the network without a limit.
        thread = threading.Thread(target=self._attempt, args=("finish", end), daemon=True)
        thread.start()
        thread.join(3 * PATIENCE_SECONDS)
        if thread.is_alive():
            log.warning("wandb has not finished its upload. `wandb sync` sends the rest from the run folder.")

    @staticmethod
    def _attempt(what: str, action: Callable[[], None]) -> bool:
        """Run `action` and return whether it worked. A failure is only a warning."""
        try:
            action()
        except Exception as error:
            log.warning(f"wandb could not {what}: {first_line(error)}. metrics.jsonl has every metric.")
            return False
        return True


class Trackers:
    """All of a run's trackers, as one. `sweep` is the root of the sweep that the run is a job of."""

    def __init__(self, sweep: Path | None) -> None:
        self._wandb = WandbTracker(sweep.name if sweep else None)

    def start(self, config: Config, folder: Path, summary: Summary, restart_step: int | None) -> None:
        """Begin tracking, and note in the summary the ids with which a restart joins the same tracked runs."""
        summary.wandb_id = self._wandb.start(config, folder, summary.wandb_id)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._wandb.log(step, values)

    def table(self, step: int, name: str, rows: list[dict[str, Any]]) -> None:
        self._wandb.table(step, name, rows)

    def finish(self, status: str) -> None:
        self._wandb.finish(status)

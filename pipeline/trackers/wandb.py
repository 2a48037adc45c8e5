"""Weights & Biases, which falls back to logging offline."""

import logging
import os
import uuid
from dataclasses import asdict
from typing import Any

from conf.schema import Config
from data.errors import first_line
from pipeline.trackers import tracker
from pipeline.trackers.tracker import Rows, SaveId, TrackedRun

log = logging.getLogger("preftune")

# wandb would also upload the host, the command line, the git state, the code, the packages and the terminal's output.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def wandb_mode(config: Config) -> str:
    """`wandb.mode`, which the variable WANDB_MODE can lower to offline or disabled but never raise."""
    limit = os.environ.get("WANDB_MODE", "")
    return limit if config.wandb.mode != "disabled" and limit in ("disabled", "offline") else config.wandb.mode


class WandbTracker:
    def __init__(self, run_id: str | None, save_id: SaveId) -> None:
        self._id = run_id or uuid.uuid4().hex[:12]
        save_id(self._id)

    def start(self, run: TrackedRun) -> None:
        mode = wandb_mode(run.config)
        try:
            self._init(run, mode, self._id)
        except Exception as error:
            if mode != "online":
                raise
            log.warning(f"wandb could not start online: {first_line(error)}.")
            log.warning(f"Logging offline instead. Upload later with `wandb sync {run.folder}/wandb/offline-*`.")
            self._init(run, "offline", f"{self._id}-offline")  # wandb cannot reuse the id of a failed start

    def _init(self, run: TrackedRun, mode: Any, run_id: str) -> None:
        import wandb

        if mode == "online" and not wandb.login(prompt=False, verify=False):
            raise PermissionError("no API key is set; `wandb login` sets one")
        self._run = wandb.init(
            project=run.config.wandb.project,
            entity=run.config.wandb.entity,
            id=run_id,
            resume="allow" if mode == "online" else None,
            name=run.name,
            group=run.group,
            config=asdict(run.config),
            dir=str(run.folder),
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(init_timeout=tracker.START_TIMEOUT, silent=mode == "offline", **_PRIVATE),
        )
        # wandb drops any step below its latest, but a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step} | values)

    def table(self, step: int, name: str, rows: Rows) -> None:
        import wandb

        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        self._run.log({"step": step, name: table})

    def flush(self) -> None:
        """wandb's own process does the sending."""

    def finish(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status != "finished"))

"""The run folder: who may write to it, and its config, metrics and summary. Only rank 0 writes."""

import json
import logging
import platform
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import date
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from torch.optim import Optimizer

from conf.schema import Config
from data.errors import UserError, first_line
from data.image_store import images_of
from data.locks import lost_folder
from data.reading.in_memory import ROWS, keep_rows, rows_of
from data.storage import finite, make_folder, remove_scratch, user_path, write_text
from pipeline.config.settings import keys_that_may_change, settings
from pipeline.process.console import cell_text, copied_to, say
from pipeline.process.launch import Interrupted, cause_of, forbid_exit
from pipeline.runs import inputs, migrate, outputs, space, stored
from pipeline.runs.attempts import START_DATE, Attempt, archive_attempt, next_attempt
from pipeline.runs.folders import lock_folder, new_folder, remove_folder, require_shared, resume_hint
from pipeline.runs.log_file import LogFile
from pipeline.runs.metric_names import builtin_metrics, require_possible_metric, unknown_metric
from pipeline.runs.metrics import MetricsFile
from pipeline.runs.state import TrainState
from pipeline.runs.summary import DEFAULTS_VERSION, Summary, as_json
from pipeline.runs.tracking import Trackers, require_trackers
from trainers.agents.driver import Driver
from trainers.distributed.ranks import Ranks
from trainers.runtime.plugins import forget_user_code
from trainers.sampling.server_teacher import ServerTeacher
from trainers.training.checkpoints import Checkpoint, Checkpoints, FindMissing
from trainers.training.writing import BackgroundWrite

log = logging.getLogger("preftune")


class AlreadyFinished(Exception):
    """The folder already holds this run, and it has finished."""


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("preftune", "torch", "transformers", "accelerate", "datasets", "peft"):
        with suppress(metadata.PackageNotFoundError):  # a checkout runs without being installed
            found[name] = metadata.version(name)
    return found


class Run:
    """A job's config, ranks and folder, and all that it writes there."""

    def __init__(self, attempt: Attempt, checkpoints: Checkpoints, sweep: Path | None = None) -> None:
        self.config = config = attempt.config
        self.checkpoints, self.folder, self.ranks = checkpoints, checkpoints.folder.parent, checkpoints.ranks
        self.sweep, self.tracker = sweep, Trackers(sweep)
        self.last_attempt = before = attempt.previous  # the last attempt's summary; blank if there was none
        self.final = Checkpoints(self.folder / stored.FINAL, self.ranks, keep=1)
        self.best = Checkpoints(self.folder / stored.BEST_CHECKPOINT, self.ranks, keep=1)
        self.writing = BackgroundWrite(self.ranks)
        path = config.continue_from  # it names the parent, which this run forks
        self.parent = self.ranks.on_main(lambda: stored.read_finished_run(path)) if path else None
        built = self.parent.summary if self.parent else before  # whose models this run must rebuild
        self.summary = Summary(
            task=config.task,
            mode=config.mode.name,
            world_size=self.ranks.size,
            versions=_versions(),
            inputs=dict(before.inputs),
            wandb_id=before.wandb_id,
            mlflow_id=before.mlflow_id,
            build_version=built.build_version,
            defaults_version=before.defaults_version if attempt.has_saved_work else DEFAULTS_VERSION,
            date=before.date or built.date or self.ranks.gather(date.today().isoformat())[0],
        )
        self.started = False  # nothing is written to the folder until `start`
        self.is_dry_run = False  # whether it only checks a stage, and will never start
        self.checkpoint: Checkpoint | None = None  # that `start` has found to resume from
        self.log_file = LogFile(self.folder)
        self.on_exit = ExitStack()  # resources to close, however the run ends
        self._superseded = attempt.supersedes
        self._replaceable_inputs = set() if attempt.has_saved_work else set(before.inputs)  # no work depends on them
        self._metrics = MetricsFile(self.folder / "metrics.jsonl")
        self._unchecked_metric = (
            config.metric if config.task == "train" and (config.train.keeps_best or not config.callbacks) else None
        )

    @property
    def today(self) -> date:
        """The day on which the run began."""
        return date.fromisoformat(str(self.summary.date))

    @cached_property
    def agent(self) -> Driver | None:
        """What runs the episodes, if the run has tools, an environment or an agent."""
        if not self.config.agent:
            return None
        driver = Driver(self.config.agent, self.ranks.rank)
        self.on_exit.callback(driver.close)
        return driver

    @cached_property
    def teacher_server(self) -> ServerTeacher | None:
        """The teacher, if it is on a server and the task asks it."""
        if not self.config.teacher.url or self.config.task not in ("train", "eval"):
            return None
        server = ServerTeacher(self.config, self.ranks)
        self.on_exit.callback(server.close)
        return server

    @property
    def has_edited_code(self) -> bool:
        """Whether any of the user's code that has been imported differs from the last attempt's."""
        return bool(self._edited_since(self.last_attempt))

    @property
    def how_to_resume(self) -> str:
        return resume_hint(self.config.run_dir or self.sweep or self.folder)

    def record_input(self, key: str, fingerprint: str, name: str) -> None:
        """Record an input's fingerprint. A change is refused if the run has saved work, and else restarts it."""
        recorded = self.summary.inputs.setdefault(key, fingerprint)
        if recorded != fingerprint and key not in self._replaceable_inputs:
            raise UserError(
                f"{name} changed since the run in {self.folder} began, which would alter its result. "
                "Restore it, or choose another run_dir."
            )
        self._replaceable_inputs.discard(key)
        if recorded != fingerprint:
            self.summary.inputs[key], self._superseded = fingerprint, True
            if self.started:
                self._write_records()

    def raise_if_finished(self) -> None:
        """Raise AlreadyFinished if an earlier attempt finished this run, with the same models and intact outputs."""
        config, ranks, earlier = self.config, self.ranks, self.last_attempt
        models = inputs.model_files(config)
        if self.summary.stamps is None:  # before any weights are read, so that no later change is missed
            self.summary.stamps = ranks.on_main(lambda: {key: inputs.metadata_digest(models[key]) for key in models})
            self.summary.revisions = ranks.on_main(lambda: inputs.revisions(models))
        if not earlier.is_finished:
            return
        ranks.on_main(lambda: outputs.require_outputs(config, earlier, self.checkpoints))
        for key, files in models.items():
            if key in earlier.inputs and self.summary.stamps[key] != (earlier.stamps or {}).get(key):
                fingerprint = inputs.current_fingerprint(config, earlier, files, ranks)
                self.record_input(key, fingerprint, f"The model at {key}={files.path}")
        for key in self._edited_since(earlier):
            log.warning(f"The code of {key} has changed since the run finished. To use it, choose another run_dir.")
        if ranks.main:
            self._repair_config()
            self._remove_scratch()
        if config.train.keeps_best:  # the last attempt may have been killed before it did this
            self.best.clear()
        raise AlreadyFinished

    def start(self, missing_for: FindMissing | None = None) -> None:
        """Begin to write to the folder, and roll it back to the last intact checkpoint if there is one."""
        if self.started:
            return
        self.raise_if_finished()
        self.checkpoint = checkpoint = self.checkpoints.latest(find_missing=missing_for)
        state = TrainState.parse(checkpoint.state) if checkpoint else None
        if state:
            self.summary = state.summary.updated_by(self.summary)
            for key in self._edited_since(state.summary):
                self.warn(f"The code of {key} changed after step {state.step}, so the result mixes its two versions.")
            self.require_metric("eval", [*(state.summary.eval or ()), *(state.summary.benchmarks or ())])
        self.summary.code = inputs.code_digests(self.config) or None
        self.started = True
        self._write_records()
        if self.ranks.main:
            self.log_file.start()
            self._remove_scratch()
        step, line = (state.step, state.metrics) if state else (-1, None)
        self.ranks.on_main(lambda: keep_rows(self.config.data, self.folder))
        self.ranks.on_main(lambda: self._metrics.roll_back(step, line))
        if self.ranks.main:
            self.tracker.start(self.config, self.folder, self.summary, state.step if state else None)
        self.write_summary()

    def _remove_scratch(self) -> None:
        own = (self.checkpoints.folder, self.final.folder, self.best.folder, self.folder / ROWS)
        for folder in (self.folder, *own, *self.folder.glob(f"{stored.ROUNDS}/*")):
            remove_scratch(folder)

    def _edited_since(self, before: Summary) -> list[str]:
        """The keys that name a function of the user's whose code has changed since that summary."""
        now = inputs.code_digests(self.config)
        return [key for key, digest in migrate.comparable_digests(before.code or {}, now).items() if now[key] != digest]

    def _write_records(self) -> None:
        """Write config.yaml and summary.json, after archiving the files of a superseded attempt."""
        if self._superseded:
            archive = self.ranks.on_main(lambda: archive_attempt(self.folder, self.config))
            say(f"An attempt with other settings or inputs saved no checkpoint. Its files are now in {archive}.")
            self.last_attempt, self._superseded = Summary(), False
        if self.ranks.main:
            self._write_config()
            self.write_summary()
            (self.folder / START_DATE).unlink(missing_ok=True)

    def _write_config(self) -> None:
        write_text(self.folder / "config.yaml", yaml.safe_dump(asdict(self.config), sort_keys=False))

    def _repair_config(self) -> None:
        """Rewrite a finished run's config.yaml if it is damaged, or names earlier stages where they no longer are."""
        with suppress(UserError):
            config = stored.read_config(self.folder / "config.yaml")
            if config == stored.with_stages_moved(config, self.folder):
                return
        self._write_config()

    def warn(self, message: str) -> None:
        """Log a warning that affects the result, and keep it in the summary."""
        log.warning(message)
        self.summary.warnings = list(dict.fromkeys([*(self.summary.warnings or []), message]))

    def warn_once(self, opening: str, rest: str = "") -> None:
        """Warn, unless the summary has a warning with the same opening."""
        if not any(warning.startswith(opening) for warning in self.summary.warnings or []):
            self.warn(opening + rest)

    def write_summary(self) -> None:
        """Bring summary.json up to date, once the run has started."""
        if self.ranks.main and self.started:
            values = finite(as_json(self.summary), omit=True)
            write_text(self.folder / "summary.json", json.dumps(values, indent=1) + "\n")

    def end(self, status: str, error: str | None = None) -> None:
        self.flush_metrics()
        if status == "finished" and self.ranks.main:
            self.summary.outputs = outputs.output_sizes(self.folder, self.config)
        self.summary.status, self.summary.error = status, error
        self.write_summary()

    def log(self, step: int, metrics: dict[str, float], *, more: bool = False) -> None:
        """Add to a step's line of metrics.jsonl. With `more`, the line waits for the step's other metrics."""
        if part := next(iter(metrics), "").partition("/")[0]:
            self.require_metric(part, [name.removeprefix(f"{part}/") for name in metrics])
        if metrics and self.ranks.main:
            self._metrics.add(step, metrics)
            line = "  ".join([f"step {step}", *(f"{name} {cell_text(value)}" for name, value in metrics.items())])
            self.log_file.write(line.replace("\n", "\\n"))
            self.tracker.log(step, metrics)
        if not more:
            self.flush_metrics()

    def require_metric(self, part: str, names: Collection[str]) -> None:
        """Refuse `metric` if it has this prefix, such as eval, and is not among the first names logged with it."""
        metric = self._unchecked_metric or ""
        if part == "train" and metric.startswith("round/"):  # what the rewards have logged is known by now
            part, names = "round", self.summary.logged or {}
        if not metric.startswith(f"{part}/"):
            return
        self._unchecked_metric = None
        # One batch may lack a metric that later ones have. An evaluation lacks only the share of unscored samples.
        later = [name for name in builtin_metrics(self.config) if part != "eval" or "/unscored" in name]
        known = self.ranks.gather([*(f"{part}/{name}" for name in names), *later])[0]
        if metric not in known:
            raise unknown_metric(metric, dict.fromkeys(known))

    def flush_metrics(self) -> None:
        self._metrics.flush()

    def write_lines(self, name: str, rows: list[dict[str, Any]]) -> None:
        if self.ranks.main:
            make_folder((self.folder / name).parent, "run_dir")
            write_text(self.folder / name, "".join(json.dumps(finite(row)) + "\n" for row in rows))

    def require_space(self, model: nn.Module, saves: int, *, with_optimizer: bool) -> None:
        """Refuse to train if the disk cannot hold the result and `saves` more checkpoints."""
        self.writing.wait()
        space.require_space(self.config, self.checkpoints, model, saves, with_optimizer=with_optimizer)

    def save(
        self,
        state: TrainState,
        model: nn.Module,
        optimizer: Optimizer | None,
        into: Checkpoints | None = None,
        *,
        wait: bool = False,
    ) -> None:
        """Save a checkpoint once the one before it is complete. Without `wait`, `self.writing` may finish it later."""
        self.writing.wait()
        name = f"step-{state.step}" + (f"-round-{state.round.round}" if state.round else "")
        state = replace(state, summary=self.summary, config=asdict(self.config), metrics=self._metrics.line or None)
        background, peak_gb = None if wait else self.writing, self.summary.memory.peak_gb if self.summary.memory else 0
        (into or self.checkpoints).save(name, model, optimizer, as_json(state), background, peak_gb * 1e9)


@contextmanager
def open_run(
    config: Config, folder: Path | None, ranks: Ranks, sweep: Path | None = None, after: ExitStack | None = None
) -> Iterator[Run]:
    """Lock the folder for this run, and record how the run ends. `sweep` is the root folder of the run's sweep.

    With `after`, the folder stays locked until that stack closes.
    """
    require_possible_metric(config)
    ranks.on_main(lambda: require_trackers(config))
    chosen = ranks.on_main(lambda: folder or new_folder(config.mode.name if config.task == "train" else config.task))
    checkpoints = Checkpoints(chosen / "checkpoints", ranks, config.train.keep_checkpoints)
    forget_user_code()
    with ExitStack() as own:
        held = after or own
        ranks.on_main(lambda: lock_folder(chosen, held))
        attempt = ranks.on_main(lambda: next_attempt(config, checkpoints))
        attempt.config = replace(attempt.config, cache_dir=config.cache_dir)  # each machine has its own
        checkpoints.keep = attempt.config.train.keep_checkpoints
        run = Run(attempt, checkpoints, sweep)
        held.enter_context(copied_to(run.log_file.write))
        held.enter_context(rows_of(_runs_in_use(run)))
        for each in (*([run.parent.folder] if run.parent else []), chosen):
            held.enter_context(images_of(config.cache_folder, each))
        try:
            require_shared(chosen, ranks)
            if ranks.main and not (chosen / "summary.json").exists():
                write_text(chosen / START_DATE, run.today.isoformat())
            with forbid_exit(), run.on_exit:
                yield run
            run.end("finished")
        except BaseException as error:
            if run.summary.is_finished or lost_folder(chosen):  # it finishes if a signal comes while it saves
                raise
            stopped = isinstance(error, Interrupted | KeyboardInterrupt)
            if not stopped:
                _add_checkpoint_notes(run, error)
            run.log_file.write(cause_of(error) or "".join(traceback.format_exception(error)))
            if run.started:
                with suppress(OSError):  # a full disk must not hide the cause
                    run.end("interrupted" if stopped else "failed", first_line(error))
            elif folder is None and ranks.main and not (chosen / stored.SERVER_LOG).exists():
                remove_folder(chosen)  # this command has just made it, and it is still empty
            elif ranks.main and not stopped:  # a run that was refused has not begun
                (chosen / START_DATE).unlink(missing_ok=True)
            raise
        finally:
            run.tracker.finish(run.summary.status)
            if run.summary.mlflow_id and not lost_folder(chosen):  # a slow server may have sent the id late
                with suppress(OSError):
                    run.write_summary()


def _runs_in_use(run: Run) -> Iterator[Path]:
    """The folders of this run, of the run that it continues, and of the run whose model it loads."""
    yield run.folder
    if run.parent:
        yield run.parent.folder
    with suppress(OSError, ValueError):  # a bad path is reported when the model is opened
        if source := stored.enclosing_run(user_path(str(run.config.model.path)).resolve()):
            yield from (source, *stored.stage_folders(source))


def _add_checkpoint_notes(run: Run, error: BaseException) -> None:
    """If the run has a checkpoint, note on the error how to resume, and which changes need a new folder."""
    cause, saved = cause_of(error), run.checkpoints.saved()
    if not cause or not saved or "another run_dir" in cause:
        return
    if not run.config.run_dir:
        error.add_note(f"The last checkpoint is {saved[-1]}. {run.how_to_resume}")
    fixed = {name for name, _, _ in settings(run.config)} - keys_that_may_change(run.config)
    if any("." in name and name in cause for name in fixed):
        error.add_note("The checkpoints depend on the current settings, so changing one needs another run_dir.")

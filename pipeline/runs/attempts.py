"""What the last attempt left in a run's folder, and whether a command may resume it. Only rank 0 calls this."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import count
from pathlib import Path

from conf.schema import Config, Mode
from data.errors import UserError
from data.storage import checkpoint_folders
from pipeline.config.conversion import config_from_values
from pipeline.config.layers import merge_stored_run
from pipeline.config.rules import sources
from pipeline.config.settings import differences
from pipeline.runs import migrate, stored
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Summary
from trainers.training.checkpoints import Checkpoints

log = logging.getLogger("preftune")

START_DATE = ".began"  # this file holds the run's date until summary.json does
_RECORDS = ("config.yaml", "summary.json")
_MODELS = ("model", "adapter")
_TABLES = ("examples.jsonl", "replies.jsonl", "reference_replies.jsonl", stored.HELD_OUT)
_RESULTS = ("metrics.jsonl", "checkpoints", stored.ROUNDS, *_MODELS, *_TABLES)


@dataclass
class Attempt:
    """One execution of a run's command. A run that is resumed has several."""

    config: Config  # the command's. If work is saved, the keys that it does not give have their stored values.
    previous: Summary = field(default_factory=Summary)  # of the last attempt; on a fresh start, only a date and ids
    has_saved_work: bool = False  # if so, the settings and the inputs must not change
    supersedes: bool = False  # whether the last attempt's files are of other settings, and must be moved away


def next_attempt(config: Config, checkpoints: Checkpoints) -> Attempt:
    """The attempt that this config makes in the checkpoints' run folder. A folder that it cannot use is refused."""
    folder = checkpoints.folder.parent
    stored.require_known_format(folder)
    task = stored.summary_or_blank(folder).task
    if task == "plan" or (task == "inspect" and config.task == "train"):  # a plan is recomputed each time
        return Attempt(config, supersedes=config.task != task)
    state = TrainState.parse(last) if (last := checkpoints.last_state()) else None
    results = _result_files(folder, config)
    if not (summary := _previous_summary(folder, results, state)):
        path = folder / "config.yaml"
        if path.exists() and path.stat().st_size and differences(stored.read_config(path), config):
            raise UserError(f"{folder} holds a config.yaml that is not this run's. Choose another run_dir.")
        return Attempt(config, Summary(date=_start_date(folder)))
    has_work = has_saved_work(folder)
    try:
        copies = stored_configs(folder, state, config)
    except UserError:
        if _has_result(folder):
            raise
        if state and migrate.has_first_defaults(summary):
            config = migrate.with_first_defaults(config)
        known = {"task": (summary.task, config.task), "mode": (summary.mode, config.mode.name)}
        changes = [f"{name} was {was}, not {now}" for name, (was, now) in known.items() if was != now]
        if not has_work:
            changes = ["config.yaml"]
        elif not changes:
            log.warning(f"{folder / 'config.yaml'} is damaged, so the settings are assumed to be unchanged.")
    else:
        if has_work and copies[0].task == config.task:
            config = merge_stored_run(copies[0], config)
        changes = min((_changes(copy, config) for copy in copies), key=len)
    if changes and has_work:
        raise UserError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:8])}.\n"
            "Restore them to resume it, or choose another run_dir."
        )
    if changes:
        return Attempt(config, supersedes=bool(results))
    summary.date = summary.date or migrate.start_date(folder, (*_RECORDS, *_RESULTS))
    blank = Summary(wandb_id=summary.wandb_id, mlflow_id=summary.mlflow_id, date=summary.date)
    return Attempt(config, summary if results or has_work else blank, has_work)


def has_saved_work(folder: Path) -> bool:
    """Whether the run has finished, or has saved weights or rows."""
    written = stored.summary_or_blank(folder).written
    return _has_result(folder) or bool(checkpoint_folders(folder / "checkpoints") or (written and written.rows))


def stored_configs(folder: Path, state: TrainState | None, given: Config | None = None) -> list[Config]:
    """The readable copies of a run's config: first the checkpoint's, which has a checksum, and then config.yaml."""
    copies = [config_from_values(state.config)] if state and state.config else []
    try:
        copies.append(stored.read_config(folder / "config.yaml"))
    except UserError:
        if not copies:
            raise
    return [stored.with_stages_moved(copy, folder, given) for copy in copies]


def archive_attempt(folder: Path, config: Config) -> Path:
    """Move an attempt's files to a new folder under attempts/, and return that folder."""
    archive = next(path for number in count(1) if not (path := folder / "attempts" / str(number)).exists())
    archive.mkdir(parents=True)
    weights = [name for name in (stored.BEST_CHECKPOINT, stored.FINAL) if checkpoint_folders(folder / name)]
    # The records move last, because a folder that has results and no records is refused.
    for name in (*_result_files(folder, config), *weights, *_RECORDS):
        if (folder / name).exists():
            (folder / name).rename(archive / name)
    return archive


def _has_result(folder: Path) -> bool:
    return stored.summary_or_blank(folder).is_finished or any((folder / name).exists() for name in _MODELS)


def _result_files(folder: Path, config: Config) -> list[str]:
    """The folder's files that a run wrote. A samples.jsonl or a best/ is the user's, unless a run would write it."""
    has_samples = config.writes_samples or Mode(stored.summary_or_blank(folder).mode).samples_each_step
    names = [*_RESULTS, *([stored.SAMPLES] if has_samples else []), *([stored.BEST] if config.train.keeps_best else [])]
    tasks = {config.task, stored.summary_or_blank(folder).task}
    names += [name for task, name in stored.ROW_FILES.items() if task in tasks]
    return [name for name in names if (folder / name).exists()]


def _previous_summary(folder: Path, results: list[str], state: TrainState | None) -> Summary | None:
    """summary.json, or the last checkpoint's copy if the file is lost. None if no attempt has started."""
    path = folder / "summary.json"
    try:
        return stored.read_summary(folder)
    except UserError:
        if state:
            log.warning(f"{path} is damaged or missing, so the last checkpoint's copy is used.")
            return state.summary
        if path.exists() and (results or path.stat().st_size):
            raise
    if results:
        raise UserError(f"{folder} holds a {results[0]} that is not this run's. Move it, or choose another run_dir.")
    return None


def _changes(was: Config, now: Config) -> list[str]:
    """The differences that could alter the result. They include the keys that select the best model, if it is kept."""
    was, now = (replace(each, data=replace(each.data, sources=sources(each))) for each in (was, now))
    keys = ("metric ", "metric_best ", "train.eval_every ") if now.train.keeps_best else ()
    return differences(was, now) + [text for text in differences(was, now, all_keys=True) if text.startswith(keys)]


def _start_date(folder: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError):
        return date.fromisoformat((folder / START_DATE).read_text()).isoformat()
    return None

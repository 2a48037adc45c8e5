"""What an earlier attempt left in a run's folder, and how much of it binds the next. Only rank 0 calls this."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import count
from pathlib import Path

from conf.schema import Config, Mode
from data.errors import UserError
from pipeline.config.conversion import config_from_values
from pipeline.config.settings import differences
from pipeline.runs import migrate
from pipeline.runs.state import TrainState
from pipeline.runs.stored import (
    BEST,
    BEST_CHECKPOINT,
    FINAL,
    HELD_OUT,
    SAMPLES,
    read_config,
    read_summary,
    require_known_format,
    with_stages_moved,
)
from pipeline.runs.summary import Summary
from trainers.training.checkpoints import Checkpoints

log = logging.getLogger("preftune")

BEGAN = ".began"  # holds the run's date until summary.json does
_RECORDS = ("config.yaml", "summary.json")
_MODELS = ("model", "adapter")
_RESULTS = (
    "metrics.jsonl",
    "checkpoints",
    "rounds",
    *_MODELS,
    "examples.jsonl",
    "replies.jsonl",
    "reference_replies.jsonl",
    HELD_OUT,
)


@dataclass
class Earlier:
    summary: Summary  # blank, but for a date and a tracker's id, if the run starts afresh
    binds: bool = False  # it finished or saved weights, so its settings and inputs must stay
    superseded: bool = False  # its files are of other settings, and make way for this attempt's


def find_earlier(config: Config, folder: Path, checkpoints: Checkpoints) -> Earlier:
    """The attempt that this one continues. A folder that it cannot go on in is refused."""
    require_known_format(folder)
    results = _results(folder, config)
    stored = checkpoints.last_state()
    saved = TrainState.parse(stored) if stored else None
    summary = _summary(folder, results, saved)
    if summary is None:
        if (folder / "config.yaml").exists() and _is_foreign(config, folder):
            raise UserError(f"{folder} holds a config.yaml that is not this run's. Choose another run_dir.")
        return Earlier(Summary(date=_noted_date(folder)))
    has_model = any(name in results for name in _MODELS)
    binds = summary.status == "finished" or has_model or bool(checkpoints.saved())
    try:
        changes = _changes(config, folder, saved)
    except UserError:
        if summary.status == "finished" or has_model:
            raise
        changes = _changes_of_kind(config, summary) if binds else ["config.yaml"]
        if binds and not changes:
            log.warning(f"{folder / 'config.yaml'} is damaged, so the settings are taken to be the ones it began with.")
    if changes and binds:
        raise UserError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:8])}.\n"
            "Restore them to go on with it, or choose another run_dir."
        )
    if changes:
        return Earlier(Summary(), superseded=bool(results))
    summary.date = summary.date or migrate.first_day(folder, (*_RECORDS, *_RESULTS))
    blank = Summary(wandb_id=summary.wandb_id, mlflow_id=summary.mlflow_id, date=summary.date)
    return Earlier(summary if results or binds else blank, binds)


def set_aside(folder: Path, config: Config) -> Path:
    """Move an attempt's files to a new folder under attempts/, and return that."""
    places = (folder / "attempts" / str(number) for number in count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    weights = [name for name in (BEST_CHECKPOINT, FINAL) if any((folder / name).glob("step-*"))]
    for name in (*_results(folder, config), *weights, *_RECORDS):  # the records last: results without them are refused
        if (folder / name).exists():
            (folder / name).rename(place / name)
    return place


def _results(folder: Path, config: Config) -> list[str]:
    """The folder's files that are a run's. A samples.jsonl or a best/ is the user's, unless a run would write it."""
    modes = [config.mode]
    with suppress(UserError):
        modes.append(Mode(read_summary(folder).mode))
    has_samples = any(mode.samples_each_step for mode in modes)
    names = [*_RESULTS, *([SAMPLES] if has_samples else []), *([BEST] if config.train.keeps_best else [])]
    return [name for name in names if (folder / name).exists()]


def _summary(folder: Path, results: list[str], saved: TrainState | None) -> Summary | None:
    """summary.json, or the last checkpoint's copy if that is lost. None if no attempt has started."""
    exists = (folder / "summary.json").exists()
    try:
        return read_summary(folder)
    except UserError:
        if saved:
            log.warning(f"{folder / 'summary.json'} is damaged or missing. The last checkpoint's copy takes its place.")
            return saved.summary
        if exists and (results or (folder / "summary.json").stat().st_size):
            raise
    if results:
        raise UserError(f"{folder} holds a {results[0]} that is not this run's. Move it, or choose another run_dir.")
    return None


def _changes(config: Config, folder: Path, saved: TrainState | None) -> list[str]:
    """How the settings differ from the attempt's. A checkpoint's copy stands in for a damaged config.yaml."""
    if saved and saved.config and not _differences(config_from_values(saved.config), config):
        return []
    return _differences(stored_config(folder, saved), config)


def _differences(was: Config, now: Config) -> list[str]:
    """Those that could alter the result. Where the best is kept, so can the keys that it is chosen by."""
    choosing = ("metric ", "metric_best ", "train.eval_every ") if now.train.keeps_best else ()
    return differences(was, now) + [text for text in differences(was, now, all_keys=True) if text.startswith(choosing)]


def stored_config(folder: Path, saved: TrainState | None) -> Config:
    """A run's config.yaml, or a checkpoint's copy if that cannot be read."""
    try:
        return with_stages_moved(read_config(folder / "config.yaml"), folder)
    except UserError:
        if saved and saved.config:
            return config_from_values(saved.config)
        raise


def _changes_of_kind(config: Config, summary: Summary) -> list[str]:
    """The changes that a summary alone can show."""
    pairs = {"task": (summary.task, config.task), "mode": (summary.mode, config.mode.name)}
    return [f"{name} was {was}, not {now}" for name, (was, now) in pairs.items() if was != now]


def _is_foreign(config: Config, folder: Path) -> bool:
    """Whether a lone config.yaml holds anything but these settings."""
    path = folder / "config.yaml"
    return bool(path.stat().st_size and differences(read_config(path), config))


def _noted_date(folder: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError):
        return date.fromisoformat((folder / BEGAN).read_text()).isoformat()
    return None

"""Reading a run folder, finished or not. Importing this loads no torch."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from conf.schema import FALLBACK_TEMPLATE, Config
from data.errors import UserError, first_line
from data.storage import user_path
from data.tokens.extensions import without_extension
from data.tokens.installing import CHATML
from pipeline.config.conversion import config_from_values
from pipeline.config.keys import GENERATIONS
from pipeline.config.settings import settings
from pipeline.runs import migrate
from pipeline.runs.summary import FORMAT_VERSION, RoundSummary, Summary, parse_summary

BEST, BEST_CHECKPOINT, FINAL = "best", "best-checkpoint", "final"
SERVER_LOG = "vllm.log"
HELD_OUT = "held_out.jsonl"
SAMPLES = "samples.jsonl"  # of mode=grpo, and of an agent's evaluation
COMPARISON = "comparison.json"
ROW_FILES = {"generate": GENERATIONS, "score": "scores.jsonl"}  # by task
STAGES, STAGES_VERSION = "stages.json", 1
LOCK = ".lock"
ROUNDS = "rounds"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError, OmegaConfBaseException)


def round_folder(number: int) -> str:
    """Where a round's files are, within the run's folder."""
    return f"{ROUNDS}/{number}"


@contextmanager
def _parsing(path: Path, expected: str, remedy: str | None = None) -> Iterator[None]:
    """Turn a failure to parse the file into an error that names the cause and the remedy."""
    try:
        yield
    except UserError:
        raise
    except _UNREADABLE as error:
        cause = "it is empty" if path.is_file() and not path.stat().st_size else first_line(error)
        remedy = remedy or f"move {path.parent} away"
        raise UserError(f"{path} is not {expected}: {cause}. Restore it, or {remedy}.") from None


def require_known_format(folder: Path) -> None:
    """Refuse a folder that a later release wrote. A damaged summary passes this check."""
    version = FORMAT_VERSION
    with suppress(*_UNREADABLE):
        version = json.loads((folder / "summary.json").read_bytes())["format_version"]
    if version != FORMAT_VERSION:
        raise UserError(f"{folder} is a run folder of format {version}. Upgrade preftune to open it.")


def read_summary(folder: Path) -> Summary:
    require_known_format(folder)
    with _parsing(path := folder / "summary.json", "a run's summary"):
        stored = json.loads(path.read_bytes())
        if not stored.keys() >= {"format_version", "status"}:
            raise ValueError("it names no format or no status")
        return parse_summary(migrate.summary(stored))


def summary_or_blank(folder: Path) -> Summary:
    """The run's summary or, if it cannot be read, that of a training run that has done nothing."""
    with suppress(UserError):
        return read_summary(folder)
    return Summary()


def read_config(path: Path) -> Config:
    """A run's config.yaml. Keys that were added after the file was written take their defaults."""
    with _parsing(path, "a run's config"):
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
        if not isinstance(values, dict):
            raise ValueError("it holds no settings")
        return config_from_values(migrate.config(values))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects in a run's JSON Lines file. A last line that a killed process left incomplete is skipped."""
    if not path.exists():
        return []
    lines = path.read_bytes().split(b"\n")[:-1]
    try:
        return [migrate.metrics_line(json.loads(line)) for line in lines]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {first_line(error)}. Restore or remove it.") from None


@dataclass
class StoredRun:
    folder: Path
    config: Config
    summary: Summary
    lines: list[dict[str, Any]] = field(default_factory=list)  # of metrics.jsonl

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        summary, config = read_summary(folder), with_stages_moved(read_config(folder / "config.yaml"), folder)
        return cls(folder, config, summary, read_lines(folder / "metrics.jsonl"))

    def curve(self, name: str) -> list[tuple[int, float]]:
        """A metric's logged values, each with its step."""
        return [(line["step"], line[name]) for line in self.lines if name in line]

    @property
    def last_metrics(self) -> dict[str, float]:
        """Each metric's last value. A held-out metric that the last evaluation lacks is stale, and is left out."""
        found = {name: (line["step"], value) for line in self.lines for name, value in line.items()}
        last = max((step for name, (step, _) in found.items() if name.startswith("eval/")), default=0)
        return {name: value for name, (step, value) in found.items() if step == last or not name.startswith("eval/")}

    @property
    def template(self) -> str | None:
        """The value of `data.template` that reproduces the chat template that the run added, if it added one."""
        is_chatml = without_extension(self.summary.added_template or "").endswith(CHATML)  # or else the model's own
        return self.config.data.template or (FALLBACK_TEMPLATE if is_chatml else None)

    @property
    def rounds(self) -> list[RoundSummary]:
        """The rounds that were measured on held-out samples."""
        return [entry for entry in self.summary.rounds or [] if "kl" in entry.eval]


def stage_names(root: Path) -> list[str]:
    """The stages that a staged run's root lists, in order. Any other folder has none."""
    if not (path := root / STAGES).exists():
        return []
    with _parsing(path, "a list of stages", "remove it and repeat the command"):
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) != STAGES_VERSION:
            raise UserError(f"{root} is a staged run of format {version}. Upgrade preftune to open it.")
        names = stored["stages"]
        if not isinstance(names, list) or not names or not all(re.fullmatch(r"[\w-]+", name) for name in names):
            raise ValueError("its stages are not a list of names")
        return names


def stage_folders(root: Path) -> list[Path]:
    """The folders of a staged run's stages that have started, in order. Any other folder has none."""
    return [root / name for name in stage_names(root) if (root / name / "summary.json").exists()]


def is_run(folder: Path) -> bool:
    """Whether this is the folder of a run, with stages or without."""
    return (folder / STAGES).is_file() or all((folder / name).is_file() for name in ("summary.json", "config.yaml"))


def enclosing_run(path: Path) -> Path | None:
    """The run folder that is this path or contains it, as a run contains model/ and exports/step-N/model/."""
    return next(filter(is_run, (path, *path.parents[:3])), None)


def last_stage(folder: Path, key: str) -> Path:
    """A staged run's last stage, which must have started, or else `folder`. `key` is the setting that names it."""
    if not (started := stage_folders(folder)):
        return folder
    if started[-1].name != (last := stage_names(folder)[-1]):
        raise UserError(f"The stage {last} of {folder} has not started. For an earlier one, set {key}={started[-1]}.")
    return started[-1]


def job_folders(root: Path) -> list[Path]:
    """The folders of a sweep's jobs that have started, including any that has lost its summary.

    For a staged job, it is the folder of the last stage that has started.
    """
    started = [path for path in root.glob("*/metrics.jsonl") if path.with_name(LOCK).exists()]
    staged = [folder for path in root.glob(f"*/{STAGES}") for folder in stage_folders(path.parent)[-1:]]
    return sorted({*(path.parent for path in (*root.glob("*/summary.json"), *started)), *staged})


def read_sweep(root: Path) -> list[StoredRun]:
    return as_jobs(root, [StoredRun.read(folder) for folder in job_folders(root)])


def as_jobs(root: Path, runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A sweep's runs, where a staged job's last run represents all its stages.

    That run's config gains, under `stage`, the earlier stages' settings that differ between the jobs, unless its own
    settings already show the same difference.
    """
    jobs = deepcopy(list(runs))
    staged = [job for job in jobs if job.folder.parent != root]
    values = [dict(_settings_by_stage(job.folder.parent)) for job in staged]
    for job in staged:
        job.config.stages = names = stage_names(job.folder.parent)
        if job.folder.name != names[-1] and job.summary.is_finished:
            job.summary.status = "interrupted"
        for key, section, relative in _models_of_earlier_stages(job.config, job.folder):
            section.path = relative
            (job.summary.stamps or {}).pop(key, None)  # each job has its own model at this key
    for stage, key in dict.fromkeys(pair for found in values for pair in found):
        rows = [(job, found) for job, found in zip(staged, values, strict=True) if (stage, key) in found]
        varies = len({repr(found[stage, key]) for _, found in rows}) > 1
        if varies and any(found[stage, key] != found.get((job.folder.name, key)) for job, found in rows):
            for job, found in rows:
                job.config.stage[f"{stage}.{key}"] = found[stage, key]
    return jobs


def _settings_by_stage(root: Path) -> Iterator[tuple[tuple[str, str], Any]]:
    for folder in stage_folders(root):
        config = read_config(folder / "config.yaml")
        own = {key: value for key, value, _ in settings(config)} | {"data": ", ".join(config.data.sources)}
        own |= {key: relative for key, _, relative in _models_of_earlier_stages(config, folder)}
        yield from (((folder.name, key), value) for key, value in own.items())


def _root_of(stage: Path) -> Path:
    return stage.parent if (stage.parent / STAGES).exists() else stage.resolve().parent


def _models_of_earlier_stages(config: Config, stage: Path) -> Iterator[tuple[str, Any, str]]:
    """For each path to an earlier stage's model or rows: its key, its config section, and the path within the root."""
    earlier = []
    with suppress(ValueError):  # the run is not a stage, or the root's list is damaged
        names = stage_names(_root_of(stage))
        earlier = names[: names.index(stage.resolve().name)]
    sections = {"model": config.model, "reward": config.reward, "reward.terms.model": config.reward.terms.get("model")}
    sections |= {"data": config.data, "data.sources.local": config.data.sources.get("local")}
    for name, section in sections.items():
        found = re.search(
            rf"([^/]+)/(model|adapter|best|best/adapter|{GENERATIONS})$", getattr(section, "path", None) or ""
        )
        if found and found[1] in earlier:
            yield f"{name}.path", section, found[0]


def with_stages_moved(config: Config, folder: Path, given: Config | None = None) -> Config:
    """A stage's stored config, with the earlier stages' models at their present paths, since the root may have moved.

    If the command's config is `given` and names the same models, the paths take its spelling.
    """
    config = deepcopy(config)
    in_command = {key: section.path for key, section, _ in _models_of_earlier_stages(given, folder)} if given else {}
    for key, section, relative in _models_of_earlier_stages(config, folder):
        was, now = user_path(section.path), _root_of(folder) / relative
        # A policy always comes from the same root. The other models may be those of another run's stages.
        is_policy = key == "model.path" and not config.mode.trains_reward_model
        if in_command.get(key) == str(now) or (was.resolve() != now.resolve() and (is_policy or not was.exists())):
            section.path = str(now)
    return config


def read_finished_run(path: str) -> StoredRun:
    """The run that `continue_from` names. For a staged run, that is its last stage."""
    folder = last_stage(user_path(path), "continue_from")
    if not (folder / "summary.json").exists():
        around = enclosing_run(folder.parent) if folder.exists() else None
        remedy = f"Name the run itself, {around}." if around else "Name a folder that holds a summary.json."
        raise UserError(f"continue_from={path} is not a run's folder. {remedy}")
    run = StoredRun.read(folder)
    if run.summary.task != "train":
        raise UserError(f"{folder} holds task={run.summary.task}, which trains nothing. Name a training run.")
    if not run.summary.is_finished:
        root = folder.parent if folder.name in stage_names(folder.parent) else folder
        raise UserError(
            f"The run in {folder} is not finished, so continue_from cannot start from its end. "
            f"To finish it, repeat its own command with run_dir={root}."
        )
    return run

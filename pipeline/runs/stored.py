"""Reading a run folder, finished or not. Importing this loads no torch."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.schema import Config
from data.errors import UserError, first_line
from pipeline.config.conversion import read_config
from pipeline.runs.summary import FORMAT_VERSION, RoundSummary, Summary, parse_summary

BEST = "best"
HELD_OUT = "held_out.jsonl"
SAMPLES = "samples.jsonl"  # of mode=grpo
STAGES = "stages.json"
LOCK = ".lock"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def require_known_format(folder: Path) -> None:
    """Refuse a folder that a later release wrote. A damaged summary does not say so."""
    version = FORMAT_VERSION
    with suppress(*_UNREADABLE):
        version = json.loads((folder / "summary.json").read_bytes())["format_version"]
    if version != FORMAT_VERSION:
        raise UserError(f"{folder} is a run folder of format {version}. Upgrade preftune to open it.")


def read_summary(folder: Path) -> Summary:
    require_known_format(folder)
    path = folder / "summary.json"
    try:
        stored = json.loads(path.read_bytes())
        if not stored.keys() >= {"format_version", "status"}:
            raise ValueError("it names no format or no status")
        return parse_summary(stored)
    except _UNREADABLE as error:
        cause = first_line(error) if not path.is_file() or path.stat().st_size else "it is empty"
        raise UserError(f"{path} is not a run's summary: {cause}. Restore it, or move {folder} away.") from None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of one of our JSON Lines files. A kill may have left the last line without its end."""
    if not path.exists():
        return []
    lines = path.read_bytes().split(b"\n")[:-1]
    try:
        return [json.loads(line) for line in lines]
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
        summary = read_summary(folder)
        return cls(folder, read_config(folder / "config.yaml"), summary, read_lines(folder / "metrics.jsonl"))

    def curve(self, name: str) -> list[tuple[int, float]]:
        """A metric's logged values, each with its step."""
        return [(line["step"], line[name]) for line in self.lines if name in line]

    @property
    def last_metrics(self) -> dict[str, float]:
        """Each metric's last value. A held-out one that the last evaluation lacks is left out, as it is stale."""
        found = {name: (line["step"], value) for line in self.lines for name, value in line.items()}
        last = max((step for name, (step, _) in found.items() if name.startswith("eval/")), default=0)
        return {name: value for name, (step, value) in found.items() if step == last or not name.startswith("eval/")}

    @property
    def rounds(self) -> list[RoundSummary]:
        """The rounds that were measured on held-out samples."""
        return [entry for entry in self.summary.rounds or [] if "kl" in entry.eval]


def stage_folders(root: Path) -> list[Path]:
    """The folders of a staged run's stages that have started, in order. For any other folder, none."""
    if not (root / STAGES).exists():
        return []
    names = json.loads((root / STAGES).read_bytes())["stages"]
    return [root / name for name in names if (root / name / "summary.json").exists()]


def job_folders(root: Path) -> list[Path]:
    """The folders of a sweep's jobs that have started, including any that has lost its summary."""
    started = [path for path in root.glob("*/metrics.jsonl") if path.with_name(LOCK).exists()]
    return sorted({path.parent for path in (*root.glob("*/summary.json"), *started)})


def read_sweep(root: Path) -> list[StoredRun]:
    return [StoredRun.read(folder) for folder in job_folders(root)]


def finished_training(path: str) -> StoredRun:
    """The run that `continue_from` names. Of a staged run, that is its last stage."""
    folder = Path(path).expanduser()
    folder = [folder, *stage_folders(folder)][-1]
    if not (folder / "summary.json").exists():
        around = next((parent for parent in folder.parents[:2] if (parent / "summary.json").exists()), None)
        remedy = f"Name the run itself, {around}." if around else "Name a folder that holds a summary.json."
        raise UserError(f"continue_from={path} is not a run's folder. {remedy}")
    run = StoredRun.read(folder)
    if run.summary.task != "train":
        raise UserError(f"{folder} is of task={run.summary.task}, which trains nothing. Name a training's folder.")
    if run.summary.status != "finished":
        raise UserError(
            f"The run in {folder} is not finished, so continue_from has no end to go on from. "
            f"To finish it, repeat its own command with run_dir={folder}."
        )
    return run

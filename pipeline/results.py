"""Reading finished runs: the metric for a sweeper, the closing summary and a sweep's table."""

from pathlib import Path
from typing import Any

from data.errors import UserError
from pipeline.checks import settings
from pipeline.config import read_config
from pipeline.console import say, show_table
from pipeline.run import read_lines, read_summary

_HEADLINE = ("eval/reward", "eval/loss", "train/loss")


def last_metrics(folder: Path) -> dict[str, float]:
    return {name: value for line in read_lines(folder / "metrics.jsonl") for name, value in line.items()}


def chosen_metric(folder: Path, name: str | None) -> float | None:
    metrics = last_metrics(folder)
    if name is None:
        return next((metrics[name] for name in _HEADLINE if name in metrics), None)
    if name not in metrics:
        raise UserError(f"The run in {folder} is saved, but has no metric={name}. Choose from: {', '.join(metrics)}.")
    return metrics[name]


def sweep_table(root: Path) -> tuple[list[str], list[list[Any]]]:
    """A row for each job: the settings that differ between jobs, its status and its main metrics."""
    folders = sorted(path.parent for path in root.glob("*/summary.json"))
    configs = [read_config(folder / "config.yaml") for folder in folders]
    values = [{name: value for name, value, _ in settings(config)} for config in configs]
    names = dict.fromkeys(name for job in values for name in job)
    swept = [name for name in names if len({repr(job.get(name)) for job in values}) > 1]
    metrics = [last_metrics(folder) for folder in folders]
    wanted = dict.fromkeys(
        [*(config.metric or "" for config in configs), *_HEADLINE, "eval/rewards/accuracies", "eval/kl"]
    )
    shown = [name for name in wanted if any(name in job for job in metrics)]
    rows: list[list[Any]] = [
        [*(str(job.get(name)) for name in swept), read_summary(folder)["status"], *map(found.get, shown)]
        for folder, job, found in zip(folders, values, metrics, strict=True)
    ]
    return [*swept, "status", *shown], sorted(rows, key=lambda row: list(map(_by_value, row[: len(swept)])))


def _by_value(text: str) -> tuple[float, str]:
    try:
        return float(text), ""
    except ValueError:
        return 0.0, text


def show_summary(summary: dict[str, Any], folder: Path) -> None:
    before, after = summary.get("eval_before", {}), summary.get("eval", {})
    if rounds := summary.get("rounds"):
        columns = [name for name in ("reward", "kl", "length", "win_rate") if name in rounds[-1]["eval"]]
        rows = [
            [entry["round"], entry.get("examples"), entry.get("reward"), *map(entry["eval"].get, columns)]
            for entry in rounds
        ]
        show_table("Rounds", ["round", "examples", "sampled reward", *(f"held-out {name}" for name in columns)], rows)
    elif before:
        show_table("Held out", ["", "before", "after"], [[name, before.get(name), after[name]] for name in after])
    elif after:
        show_table("Held out", ["", "value"], after.items())
    for reply in summary.get("replies", []):
        for name, text in reply.items():
            say(f"\n{name.capitalize()}:", "bold")
            say(text if len(text) <= 600 else "..." + text[-600:])
    if speed := summary.get("speed"):
        unit = "pairs" if speed["pairs_per_second"] else "examples"
        say(
            f"\n{summary['steps']:,} steps in the {summary['layout']} layout, at "
            f"{speed[f'{unit}_per_second']:.2f} {unit}/s and {speed['tokens_per_second']:,.0f} tokens/s."
        )
    if any((reference := summary.get("reference", {})).values()):
        say(f"Reference: {reference['scored']:,} sequences scored, {reference['cached']:,} from the cache.")
    say(f"Results are in {folder}")

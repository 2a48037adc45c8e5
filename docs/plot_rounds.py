"""Held-out reward against KL for iterative runs and runs of GRPO: python -m docs.plot_rounds PICTURE LABEL=RUN_DIR...

Runs with the same label, such as one method's seeds, give one line through their means. The points are kept in a CSV
file beside the picture. A label that is given replaces its line there, and the other lines stay.
"""

import csv
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from data.errors import UserError
from pipeline.reporting.evaluations import reward_curve
from pipeline.runs.stored import StoredRun

_FIGURES = ["kl", "kl_stderr", "reward", "reward_stderr"]
Curve = list[list[float]]  # a row of those figures for each evaluation


def mean_curve(folders: Sequence[Path]) -> Curve:
    """The runs' mean figures.

    The runs share their prompts, so their standard errors are averaged too, and do not shrink with their number.
    """
    curves = [reward_curve(StoredRun.read(folder)) for folder in folders]
    for folder, curve in zip(folders, curves, strict=True):
        if not curve:
            raise UserError(f"{folder} has no held-out reward. Give a run of mode=iterative or grpo that has one.")
        if curve.keys() != curves[0].keys():
            raise UserError(f"{folders[0]} and {folder} were not evaluated at the same steps. Give each its own label.")
    return [[fmean(curve[at].get(name, math.nan) for curve in curves) for name in _FIGURES] for at in curves[0]]


def read_points(path: Path) -> dict[str, Curve]:
    lines: dict[str, Curve] = {}
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        lines.setdefault(row["label"], []).append([float(row[name]) for name in _FIGURES])
    return lines


def write_points(path: Path, lines: Mapping[str, Curve]) -> None:
    rows = [[label, *(f"{value:.4g}" for value in point)] for label, curve in lines.items() for point in curve]
    with path.open("w") as stream:
        csv.writer(stream, lineterminator="\n").writerows([["label", *_FIGURES], *rows])


def plot(lines: Mapping[str, Curve]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in lines.items():
        kl, kl_error, reward, reward_error = zip(*curve, strict=True)
        axes.errorbar(kl, reward, reward_error, kl_error, marker="o", ms=5, capsize=2, elinewidth=0.8, label=label)
    axes.set(xlabel="KL from the starting model (nats per completion)", ylabel="Held-out reward")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main(arguments: Sequence[str]) -> None:
    if len(arguments) < 2 or not all("=" in argument for argument in arguments[1:]):
        sys.exit(__doc__)
    runs: dict[str, list[Path]] = {}
    for label, _, folder in (argument.partition("=") for argument in arguments[1:]):
        runs.setdefault(label, []).append(Path(folder))
    kept = Path(arguments[0]).with_suffix(".csv")
    try:
        lines = read_points(kept) | {label: mean_curve(folders) for label, folders in runs.items()}
    except UserError as error:
        sys.exit(f"Error: {error}")
    plot(lines).savefig(arguments[0], dpi=110)
    write_points(kept, lines)


if __name__ == "__main__":
    main(sys.argv[1:])

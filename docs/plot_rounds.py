"""Held-out reward against KL for iterative runs and runs of GRPO: python -m docs.plot_rounds PICTURE LABEL=RUN_DIR...

Runs with the same label, such as one method's seeds, give one line through their means.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from data.errors import UserError
from pipeline.reporting.evaluations import reward_curve
from pipeline.runs.stored import StoredRun


def mean_curve(folders: Sequence[Path], name: str) -> tuple[list[float], list[float]]:
    """The runs' mean of a figure at each evaluation, and the part of its standard error that is the held-out samples'.

    The runs share their prompts, so their errors are averaged, and do not shrink with their number.
    """
    curves = [reward_curve(StoredRun.read(folder)) for folder in folders]
    for folder, curve in zip(folders, curves, strict=True):
        if not curve:
            raise UserError(f"{folder} has no held-out reward. Give a run of mode=iterative or grpo that has one.")
        if curve.keys() != curves[0].keys():
            raise UserError(f"{folders[0]} and {folder} were not evaluated at the same steps. Give each its own label.")
    points = [[curve[number] for curve in curves] for number in curves[0]]
    errors = [fmean(figures.get(f"{name}_stderr", math.nan) for figures in point) for point in points]
    return [fmean(figures[name] for figures in point) for point in points], errors


def plot(runs: Mapping[str, Sequence[Path]]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, folders in runs.items():
        (kl, kl_error), (reward, reward_error) = mean_curve(folders, "kl"), mean_curve(folders, "reward")
        legend = label if len(folders) == 1 else f"{label}, mean of {len(folders)} runs"
        axes.errorbar(kl, reward, reward_error, kl_error, marker="o", ms=5, capsize=2, elinewidth=0.8, label=legend)
    axes.set(xlabel="KL from the starting model (nats a reply)", ylabel="Held-out reward")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main(arguments: Sequence[str]) -> None:
    if len(arguments) < 2 or not all("=" in argument for argument in arguments[1:]):
        sys.exit(__doc__)
    runs: dict[str, list[Path]] = {}
    for label, _, folder in (argument.partition("=") for argument in arguments[1:]):
        runs.setdefault(label, []).append(Path(folder))
    try:
        plot(runs).savefig(arguments[0], dpi=110)
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""The held-out evaluations of a run that trains on its own samples, whether they follow rounds or steps."""

from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Metrics


def evaluations(run: StoredRun) -> dict[int, Metrics]:
    """The figures of each evaluation, by its round, or for `mode=grpo` by its step.

    One lacks `reward` if the reward applied to none of its samples.
    """
    if run.config.mode.name != "grpo" or run.config.task != "train":
        return {entry.round: entry.eval for entry in run.rounds}
    return {
        line["step"]: {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
        for line in run.lines
        if "eval/kl" in line
    }


def reward_curve(run: StoredRun) -> dict[int, Metrics]:
    """The evaluations that are points of reward against KL."""
    return {number: figures for number, figures in evaluations(run).items() if "reward" in figures}

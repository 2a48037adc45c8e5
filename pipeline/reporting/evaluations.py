"""The held-out evaluations of a run's samples, whether they follow rounds or steps, or are of bare prompts."""

from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Metrics


def evaluations(run: StoredRun) -> dict[int, Metrics]:
    """The figures of each evaluation, by its round, or for `mode=grpo` by its step.

    One lacks `reward` if there is none, or if it applied to none of its samples.
    """
    if run.config.task == "eval" and "reference_length" in (figures := run.summary.eval or {}):
        return {0: figures}
    if not run.config.mode.samples_each_step or run.config.task != "train":
        return {entry.round: entry.eval for entry in run.rounds}
    return {
        line["step"]: {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
        for line in run.lines
        if "eval/kl" in line
    }


def reward_curve(run: StoredRun) -> dict[int, Metrics]:
    """The evaluations that are points of reward against KL."""
    return {number: figures for number, figures in evaluations(run).items() if "reward" in figures}

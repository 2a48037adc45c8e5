"""The held-out evaluations of a run's samples, after rounds, after steps, or in `task=eval` on prompts."""

from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Metrics


def evaluations(run: StoredRun) -> dict[int, Metrics]:
    """The metrics of each evaluation, by its round, or for `mode=grpo` by its step.

    An evaluation lacks `reward` if the run has no reward, or if the reward applied to none of the samples.
    """
    if run.config.task == "eval" and "reference_length" in (metrics := run.summary.eval or {}):
        return {0: metrics}
    if not run.config.mode.samples_each_step or run.config.task != "train":
        return {entry.round: entry.eval for entry in run.rounds}
    return {
        line["step"]: {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
        for line in run.lines
        if "eval/kl" in line
    }


def reward_curve(run: StoredRun) -> dict[int, Metrics]:
    """The evaluations that are points of reward against KL."""
    return {number: metrics for number, metrics in evaluations(run).items() if "reward" in metrics}

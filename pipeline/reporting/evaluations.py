"""The held-out evaluations of a run that trains on its own samples, whether they follow rounds or steps."""

from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Metrics


def evaluations(run: StoredRun) -> dict[int, Metrics]:
    """The figures of each evaluation with a reward, by its round, or for `mode=grpo` by its step."""
    if run.config.mode.name != "grpo" or run.config.task != "train":
        return {entry.round: entry.eval for entry in run.rounds}
    return {
        line["step"]: {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
        for line in run.lines
        if "eval/reward" in line
    }

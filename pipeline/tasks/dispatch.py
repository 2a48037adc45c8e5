"""Which function does each task that has a run folder."""

from pipeline.runs.run import Run
from pipeline.tasks import evaluation, inspection, iterative, online, planning, training


def run_task(run: Run) -> None:
    train = {"iterative": iterative.train_rounds, "grpo": online.train_online}.get(run.config.mode.name, training.train)
    tasks = {"train": train, "eval": evaluation.evaluate, "inspect": inspection.inspect, "plan": planning.plan}
    tasks[run.config.task](run)

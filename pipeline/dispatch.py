"""Which function does each task that has a run folder."""

from pipeline.algorithms import grpo as online
from pipeline.algorithms import iterative
from pipeline.algorithms import offline as training
from pipeline.runs.run import Run
from pipeline.setup.auto_settings import choose_for_model, note
from pipeline.tasks import evaluation, inspection, planning


def run_task(run: Run) -> None:
    if run.config.task == "eval":
        evaluation.take_settings_of_run(run)
    note(run, choose_for_model(run.config))
    train = {"iterative": iterative.train_rounds, "grpo": online.train_online}.get(run.config.mode.name, training.train)
    tasks = {"train": train, "eval": evaluation.evaluate, "inspect": inspection.inspect, "plan": planning.plan}
    tasks[run.config.task](run)

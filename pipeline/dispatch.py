"""Which function does each task that has a run folder."""

from pipeline.algorithms.base import make_algorithm
from pipeline.fit import fit
from pipeline.runs.run import Run
from pipeline.setup.auto_settings import choose_for_model, note
from pipeline.tasks import evaluation, inspection, planning
from trainers.training.optimizer import require_optimizer


def run_task(run: Run) -> None:
    if run.config.task == "eval":
        evaluation.take_settings_of_run(run)
    note(run, choose_for_model(run.config))
    tasks = {"train": _train, "eval": evaluation.evaluate, "inspect": inspection.inspect, "plan": planning.plan}
    tasks[run.config.task](run)


def _train(run: Run) -> None:
    require_optimizer(run.config.train, run.ranks.device)
    fit(run, make_algorithm(run.config))

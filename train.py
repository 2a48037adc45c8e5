"""The entry point: `python train.py mode=dpo data=hh`, or `preftune ...` once installed."""

from typing import TYPE_CHECKING

import hydra
from omegaconf import DictConfig

from pipeline.job import prepare_arguments, run_job

if TYPE_CHECKING:
    from pipeline.runs.run import Run


def run_task(run: "Run") -> None:
    # Imported here, so that --help does not wait for torch.
    from pipeline.tasks import evaluation, inspection, iterative, online, planning, training

    train = {"iterative": iterative.train_rounds, "grpo": online.train_online}.get(run.config.mode.name, training.train)
    tasks = {"train": train, "eval": evaluation.evaluate, "inspect": inspection.inspect, "plan": planning.plan}
    tasks[run.config.task](run)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def job(raw: DictConfig) -> float | None:
    return run_job(raw, run_task)


def main(raw: DictConfig | None = None) -> float | None:
    """Run the command, or one job of a config that is composed already."""
    if raw is None:
        prepare_arguments()
    return job(raw)


if __name__ == "__main__":
    main()

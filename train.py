"""The entry point: `python train.py mode=dpo data=hh`, or `preftune ...` once installed."""

from typing import TYPE_CHECKING

import hydra
from omegaconf import DictConfig

from pipeline.job import run_job

if TYPE_CHECKING:
    from pipeline.run import Run


def run_task(run: "Run") -> None:
    # Imported here, so that --help does not wait for torch.
    from data.prepare import Request
    from pipeline import data_stage, evaluation, inspection, iterative, loop_stage
    from trainers.objectives import make_objective

    config = run.config
    if config.task == "inspect":
        return inspection.inspect(run)
    if config.task == "eval":
        return evaluation.evaluate(run)
    if config.mode.name == "iterative":
        return iterative.train_rounds(run)

    objective = make_objective(config.mode)
    data = data_stage.prepare_data(run, Request(objective.view))
    plan = data_stage.plan_training(config, data.train, objective)
    held_out = data_stage.held_out_step(data.held_out, objective, config.data.max_length)
    policy, reference = loop_stage.load_models(run, data.vocabulary, plan, held_out)
    loop_stage.train(run, policy, reference, plan, held_out, data.held_out.column("source"))


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(raw: DictConfig) -> float | None:
    return run_job(raw, run_task)


if __name__ == "__main__":
    main()

"""The entry point: `python train.py mode=dpo data=hh`, or `preftune ...` once installed."""

import hydra
from omegaconf import DictConfig

from pipeline.job import as_command, run_job


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def job(raw: DictConfig) -> float | None:
    return run_job(raw)


def main(raw: DictConfig | None = None) -> float | None:
    """Run the command, or one job of a config that is composed already."""
    if raw is not None:
        return job(raw)
    with as_command():
        return job()


if __name__ == "__main__":
    main()

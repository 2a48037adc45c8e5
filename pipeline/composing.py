"""From Hydra's composed tree to what a job runs: one config, or a list of stages."""

from dataclasses import replace

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from conf.schema import Config
from pipeline.config.command import Command
from pipeline.config.conversion import explain, finalize, resolved
from pipeline.config.layers import needs_local_data
from pipeline.config.stage_configs import Stage, stages_of, without_stages
from pipeline.continuing import noting_inherited_keys, with_continued_run


def config_or_stages(raw: DictConfig, command: Command) -> Config | list[Stage]:
    """The checked settings of a tree that `command` composed."""
    try:
        if raw.get("stages") is not None:
            stages = stages_of(raw, command)
            if raw.task not in ("export", "report", "compare"):
                return stages
            if trained := [stage.config for stage in stages if not stage.generates]:  # the others have task=generate
                return trained[-1]
            first = stages[0].config
            return finalize(Config(task=raw.task, run_dir=raw.run_dir, runs=first.runs, data=first.data))
    except OmegaConfBaseException as error:
        raise explain(error) from None
    config = resolved(raw, command.overrides)
    merged = with_continued_run(config)
    if needs_local_data(merged):
        command = replace(command, overrides=("data=local", *command.overrides))
        return config_or_stages(command.compose(), command)
    with noting_inherited_keys(config, merged):
        return without_stages(finalize(merged))

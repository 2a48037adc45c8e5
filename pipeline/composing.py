"""From a composed tree to what a job runs: one config, or those of its stages."""

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from conf.schema import Config
from pipeline.config.command import Command
from pipeline.config.conversion import explain, to_config
from pipeline.config.implied import reading_its_path
from pipeline.config.stage_configs import Stage, stages_of, without_stages
from pipeline.continuing import inherited_keys_named, with_earlier_settings


def config_or_stages(raw: DictConfig, command: Command) -> Config | list[Stage]:
    """The checked settings of a tree that `command` composed."""
    try:
        if raw.get("stages") is not None:
            stages = stages_of(raw, command)
            return stages[-1].config if stages[0].config.task in ("export", "report") else stages
        merged = with_earlier_settings(raw, command)
        if local := reading_its_path(merged, command):
            return config_or_stages(local.compose(), local)
        with inherited_keys_named(raw, merged):
            return without_stages(to_config(merged), command)
    except OmegaConfBaseException as error:
        raise explain(error) from None

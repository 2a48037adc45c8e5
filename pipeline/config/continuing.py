"""The settings of a run that goes on from another."""

from omegaconf import DictConfig

from pipeline.config.command import Command


def with_earlier_settings(raw: DictConfig, command: Command) -> DictConfig:
    return raw

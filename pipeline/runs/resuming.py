"""The settings of a run that is resumed: those that its command gives, and for the rest those that it began with."""

from contextlib import suppress
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from pipeline.config.layers import laid_over
from pipeline.runs.attempts import binding_config
from trainers.training.checkpoints import Checkpoints


def with_stored_settings(config: Config, folder: Path, checkpoints: Checkpoints) -> Config:
    """The config with each key that is not given taken from the run in the folder, if that has saved any work."""
    stored = None
    with suppress(UserError):  # `find_earlier` says what is wrong with the folder
        stored = binding_config(folder, checkpoints)
    return laid_over(stored, config) if stored and stored.task == config.task else config

"""The settings of a run that is resumed: those that its command gives, and for the rest those that it began with."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from pipeline.config.conversion import config_from_values
from pipeline.config.layers import merge_stored_run
from pipeline.runs.attempts import stored_config
from pipeline.runs.migrate import has_first_defaults, with_first_defaults
from pipeline.runs.state import TrainState
from pipeline.runs.stored import read_summary, with_stages_moved
from trainers.training.checkpoints import Checkpoints


def with_stored_settings(config: Config, folder: Path, checkpoints: Checkpoints) -> Config:
    """The config with each key that is not given taken from the run in the folder, if that has saved any work."""
    state, stored = checkpoints.last_state(), None
    saved = TrainState.parse(state) if state else None
    with suppress(UserError):  # `find_earlier` says what is wrong with the folder
        if saved and saved.config:  # it has a checksum, while a config.yaml that is cut short may still be read
            stored = with_stages_moved(config_from_values(saved.config), folder)
        elif saved or _has_result(folder):
            stored = stored_config(folder, None)
    if saved and not stored and has_first_defaults(saved.summary):
        return replace(config_from_values(with_first_defaults(config)), overridden=config.overridden)
    return merge_stored_run(stored, config) if stored and stored.task == config.task else config


def _has_result(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("model", "adapter")) or read_summary(folder).status == "finished"

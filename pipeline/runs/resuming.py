"""The settings of a run that is resumed: those that its command gives, and for the rest those that it began with."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conf.schema import Config, Source, Term
from data.errors import UserError
from pipeline.config.command import Command
from pipeline.config.conversion import to_config, typed_config
from pipeline.config.overrides import OF_ONE_COMMAND, REPLACED_BY
from pipeline.runs.attempts import binding_config
from trainers.training.checkpoints import Checkpoints

# The mappings whose entries a group's presets choose, each with that group and an entry's defaults.
_ENTRIES = {"data.sources": ("data", asdict(Source())), "reward.terms": ("reward", asdict(Term()))}


def with_stored_settings(config: Config, folder: Path, checkpoints: Checkpoints) -> Config:
    """The config with each key that is not given taken from the run in the folder, if that has saved any work."""
    stored = None
    with suppress(UserError):  # `find_earlier` says what is wrong with the folder
        stored = binding_config(folder, checkpoints)
    if stored is None or stored.task != config.task:
        return config
    usual = asdict(to_config(Command.of([f"mode={config.mode.name}"]).compose()))
    usual["mode"]["name"] = Config().mode.name
    typed = config.typed | {key for name in config.typed & {"mode", "model"} for key in REPLACED_BY[name]}

    def merged(key: str, was: Any, now: Any, default: Any) -> Any:
        if key in OF_ONE_COMMAND:
            return now
        if not (isinstance(was, dict) and isinstance(now, dict)):
            is_given = key not in config.auto and (key in typed or now != default)
            return now if is_given else was
        names, default = was | now, default or {}
        if key in _ENTRIES:
            group, blank = _ENTRIES[key]
            names = now if group in typed or (now and now.keys() != default.keys()) else was
            default = dict.fromkeys(now, blank)
        shared = (name for name in names if name in was and name in now)
        return names | {n: merged(f"{key}.{n}".lstrip("."), was[n], now[n], default.get(n)) for n in shared}

    return replace(typed_config(merged("", asdict(stored), asdict(config), usual)), typed=config.typed)

"""`data.path` implies `data=local`, the preset that reads it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from omegaconf import DictConfig, OmegaConf

from pipeline.config.command import Command
from pipeline.config.keys import split_stage
from pipeline.config.overrides import as_override, key_of


def with_local(overrides: Sequence[str], lower: Sequence[str] = (), *, shared: bool = True) -> list[str]:
    """The overrides with `data=local` wherever they name a file and choose no data: for a stage, and if `shared`, all.

    `lower` are the overrides that these are laid over. A choice there stays if `local` is among it.
    """
    own, values = set(map(key_of, overrides)), {key_of(item): item.partition("=")[2] for item in (*lower, *overrides)}
    reading = {key for key, value in values.items() if split_stage(key)[1] == "data" and _has_local(value)}
    paths = _path_keys(values.get("task", "").strip("'\""))
    implied = {}
    for item in overrides:
        stage, key = split_stage(key_of(item))
        group = f"stage.{stage}.data" if stage else "data"
        if key not in paths or group in own or item.startswith("~") or item.endswith("=null"):
            continue
        if stage is None:
            is_needed = shared and "data" not in reading and all(f"{other}.path" in values for other in reading)
        else:
            is_needed = (group if group in values else "data") not in reading
        if is_needed:
            implied[group] = as_override(group, "local")
    return [*implied.values(), *overrides]


def reading_its_path(raw: DictConfig, command: Command) -> Command | None:
    """The command with `data=local`, if nothing in its config reads the path and it has chosen no data itself.

    Only the config shows this where it takes its data from the user's own presets, or from `continue_from`.
    """
    names_file = any(OmegaConf.select(raw, key, throw_on_resolution_failure=False) for key in _path_keys(raw.task))
    is_read = "local" in raw.data.sources
    if is_read or not names_file or not command.overrides or "data" in map(key_of, command.overrides):
        return None
    return replace(command, overrides=("data=local", *command.overrides))


def _path_keys(task: str) -> tuple[str, ...]:
    return ("data.path", "data.eval_path") if task == "eval" else ("data.path",)


def _has_local(choice: str) -> bool:
    return "local" in re.findall(r"[\w./-]+", choice)

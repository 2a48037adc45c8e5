"""The settings of a run with `continue_from`: those that its command gives, and for the rest the earlier run's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from data.errors import UserError
from data.storage import user_path
from pipeline.config.checks import KEYS_OF_PRESETS
from pipeline.config.command import Command
from pipeline.config.conversion import escaped, explain
from pipeline.config.overrides import OF_ONE_COMMAND, REPLACED_BY, as_override, key_of, leaves
from pipeline.runs.stored import StoredRun, finished_training

# What a group's preset decides, so that naming one sets them all anew.
_OF_GROUPS = {
    "data": ("data.sources", "data.path", "data.eval_path", "data.columns", "data.votes"),
    "reward": ("reward.terms", *(f"reward.{name}" for names in KEYS_OF_PRESETS.values() for name in names)),
}
# A value that the earlier run chose is chosen again if one of the keys that it followed is given.
_DATA = ("data.sources", "data.path")
_CHOSEN_BY: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("data.max_length", "data.eval_fraction", "train.epochs"), _DATA
) | {
    "train.lr": (*_DATA, "mode.loss"),
    "mode.beta": ("mode.loss",),
    "mode.balance": ("mode.desirable_weight", "mode.undesirable_weight"),
}
# Presets read these keys through interpolations, which a stored config has lost.
_READ_BY = {f"data.{name}": f"data.sources.local.{name}" for name in ("path", "eval_path")} | {
    f"reward.{name}": f"reward.terms.{preset}.{name}" for preset, names in KEYS_OF_PRESETS.items() for name in names
}


def with_earlier_settings(raw: DictConfig, command: Command) -> DictConfig:
    """The config with each key that the command leaves alone taken from the run that it goes on from, if any."""
    try:
        if not raw.continue_from or raw.task not in ("train", "plan", "inspect"):
            return raw
        earlier = finished_training(str(raw.continue_from))
        _require_own_folder(raw.run_dir, earlier.folder)
        earlier.config.data.template = earlier.template  # which new data may not ask for by themselves
        merged = _merged(raw, command, earlier)
    except OmegaConfBaseException as error:
        raise explain(error) from None
    _require_same_model(merged, earlier)
    return merged


@contextmanager
def inherited_keys_named(raw: DictConfig, merged: DictConfig) -> Iterator[None]:
    """Add to a refusal in the block which of the keys that it names the command has not set, and how to undo them."""
    try:
        yield
    except UserError as error:
        words = re.findall(r"[\w.]*\w", str(error))
        for key, value in leaves("", _plain(raw)) if merged is not raw else ():
            if key in words and OmegaConf.select(merged, key) != value:
                undone = as_override(key, value).lstrip("+")
                error.add_note(f"{key} is taken from the run in {raw.continue_from}. To leave it out, set {undone}.")
        raise


def _merged(raw: DictConfig, command: Command, run: StoredRun) -> DictConfig:
    named, earlier = set(map(key_of, command.overrides)), run.config
    if named and named.isdisjoint(("mode", "experiment")) and command.config_name == Command.config_name:
        raw = replace(command, overrides=(f"mode={earlier.mode.name}", *command.overrides)).compose()
    ours, usual = _plain(raw), _plain(Command.of([f"mode={earlier.mode.name}"]).compose())
    known = dict(leaves("", usual))
    given = {key: value for key, value in leaves("", ours) if key in named or known.get(key, ...) != value}
    anew = [
        *OF_ONE_COMMAND,
        "continue_from",
        "train.final_state",  # it is false in a sweep, whichever of the two runs is a job of one
        *(key for other in named | given.keys() for key in REPLACED_BY.get(other, ())),
    ]
    if "train.keep_best" in given and not given["train.keep_best"]:
        anew += ["train.patience", "metric_best"]
    for group, keys in _OF_GROUPS.items():
        entries = [key for key in given if key.startswith(f"{keys[0]}.")]
        is_other = _at(ours, keys[0]).keys() != _at(usual, keys[0]).keys() and not named.issuperset(entries)
        anew += keys if group in named or is_other else ()
    changed = {*given, *anew}
    chosen = run.summary.chosen or {}
    anew += [key for key, causes in _CHOSEN_BY.items() if key in chosen and not changed.isdisjoint(causes)]
    given |= {key: _at(ours, key) for key in anew}
    merged = OmegaConf.create(escaped(asdict(earlier)))
    for key, value in given.items():
        OmegaConf.update(merged, key, escaped(value), merge=False)
        if key in _READ_BY and key not in anew and OmegaConf.select(merged, _READ_BY[key].rpartition(".")[0]):
            OmegaConf.update(merged, _READ_BY[key], escaped(value))
    return merged


def _plain(raw: DictConfig) -> Any:
    return OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values[name]
    return values


def _require_own_folder(run_dir: object, earlier: Path) -> None:
    if run_dir and user_path(str(run_dir)).resolve().is_relative_to(earlier.resolve()):
        raise UserError(f"continue_from leaves {earlier} as it is. Set run_dir to a new folder outside it.")


def _require_same_model(raw: DictConfig, earlier: StoredRun) -> None:
    """Refuse what would make it another training. The weights themselves are compared as they load."""
    was, folder = earlier.config, earlier.folder
    kept: dict[str, Any] = {"mode.name": was.mode.name, "model.quantization": was.model.quantization}
    kept |= {f"model.lora.{name}": value for name, value in asdict(was.model.lora).items()}
    if "adamw_bf16" in (was.train.optimizer, raw.train.optimizer):  # it rounds the starting model
        kept["train.optimizer"] = was.train.optimizer
    if was.model.reference is None or raw.model.reference is None:
        kept["model.reference"] = was.model.reference
    if user_path(str(raw.model.path)).resolve().is_relative_to(folder.resolve()):
        kept["model.path"] = was.model.path
    for key, value in kept.items():
        if (now := OmegaConf.select(raw, key)) != value:
            raise UserError(
                f"The run in {folder} has {key}={value}, not {now}, and continue_from keeps its mode, its model and "
                f"its reference. Leave {key.removesuffix('.name')} out, or start a new training from its result, with "
                f"model.path={folder / 'model'} in place of continue_from."
            )

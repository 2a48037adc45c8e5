"""`continue_from`: the finished run becomes the stored layer of config/layers.py, less what the command makes stale."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from operator import attrgetter

from conf.conditions import TRAINING
from conf.schema import Config
from data.errors import UserError
from data.storage import user_path
from pipeline.config.layers import DISCARDS, ENTRIES, SHORTHANDS, given_keys, merge_stored_run
from pipeline.config.overrides import as_override, is_within, leaves
from pipeline.runs.stored import StoredRun, read_finished_run

# An `auto` key that the earlier run chose is chosen again if the command changes a key that the choice depended on.
_DATA = ("data.sources", "data.path")
_CHOICE_DEPENDS_ON = {
    "data.max_length": _DATA,
    "data.eval_fraction": _DATA,
    "train.epochs": _DATA,
    "train.lr": (*_DATA, "mode.loss"),
    "mode.beta": ("mode.loss",),
    "mode.balance": ("mode.desirable_weight", "mode.undesirable_weight"),
}


def with_continued_run(config: Config) -> Config:
    """The config with each key that is not given taken from the run that `continue_from` names, if any."""
    if not config.continue_from or not TRAINING.holds(config):
        return config
    earlier = read_finished_run(config.continue_from)
    if config.run_dir and _is_inside(config.run_dir, earlier):
        raise UserError(f"continue_from leaves {earlier.folder} as it is. Set run_dir to a new folder outside it.")
    earlier.config.data.template = earlier.template  # new data may not ask for the template that the earlier data did
    merged = merge_stored_run(earlier.config, config, _keys_to_reset(config, earlier))
    _require_same_model(merged, earlier)
    return merged


@contextmanager
def noting_inherited_keys(config: Config, merged: Config) -> Iterator[None]:
    """If an error in the block names keys that came from the earlier run, add a note on how to reset each."""
    try:
        yield
    except UserError as error:
        words, inherited = re.findall(r"[\w.]*\w", str(error)), dict(leaves("", asdict(merged)))
        for key, value in leaves("", asdict(config)):
            if key in words and inherited.get(key) != value:
                reset = as_override(key, "auto" if key in config.auto else value).lstrip("+")
                error.add_note(f"{key} is taken from the run in {config.continue_from}. To leave it out, set {reset}.")
        raise


def _keys_to_reset(config: Config, earlier: StoredRun) -> set[str]:
    """The keys that a resumed run would keep, but that a continued run takes from its command or chooses again."""
    given, groups = given_keys(config)
    reset = {"train.final_state"}  # its default depends on whether this run is part of a sweep
    reset.update(config.overridden & config.auto, *(DISCARDS.get(key, ()) for key in (*given, *config.overridden)))
    if "experiment" in config.overridden:  # an experiment chooses a mode, even if that is the default one
        reset.add("mode.name")
    if "train.keep_best" in given and not config.train.keep_best:
        reset |= {"train.patience", "metric_best"}
    for group in groups:
        reset |= {ENTRIES[group], *(key for key in (*SHORTHANDS, "data.votes") if is_within(key, group))}
    changed, chosen = {*given, *reset}, earlier.summary.chosen or {}
    return reset | {key for key, causes in _CHOICE_DEPENDS_ON.items() if key in chosen and changed & set(causes)}


def _require_same_model(config: Config, earlier: StoredRun) -> None:
    """Refuse changes that would make this a different training run. The weights are compared when they load."""
    before, folder = earlier.config, earlier.folder
    fixed = ["mode.name", "model.quantization", *(f"model.lora.{name}" for name in vars(before.model.lora))]
    if "adamw_bf16" in (before.train.optimizer, config.train.optimizer):  # this optimizer rounds the starting model
        fixed.append("train.optimizer")
    if before.model.reference is None or config.model.reference is None:  # a separate reference may have moved
        fixed.append("model.reference")
    if _is_inside(config.model.path, earlier):  # so may the starting model, but the run's own result is not that model
        fixed.append("model.path")
    for key in fixed:
        old, new = attrgetter(key)(before), attrgetter(key)(config)
        if new != old:
            raise UserError(
                f"The run in {folder} has {key}={old}, not {new}, and continue_from keeps its mode, its model and "
                f"its reference. Leave {key.removesuffix('.name')} out, or start a new run from its result, with "
                f"model.path={folder / 'model'} in place of continue_from."
            )


def _is_inside(path: str, run: StoredRun) -> bool:
    return user_path(path).resolve().is_relative_to(run.folder.resolve())

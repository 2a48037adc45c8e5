"""Precedence: which layer of settings decides a key. From weakest to strongest, the layers are

1. the schema's defaults;
2. the presets that apply unasked, such as the mode's;
3. the stored run that is resumed, continued or evaluated;
4. the presets that a recipe or the command chooses, such as an experiment;
5. the recipe files, in order;
6. the command.

`merge_overrides` merges 5 and 6 into one list of overrides, which Hydra applies over 1, 2 and 4. The result says
which run to open, so layer 3 comes last: `merge_stored_run` fills in the keys that 4 to 6 have not given.
Within 4, 5 and 6, a stage's own settings are stronger than the shared ones; see stage_configs.py.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import reduce
from operator import getitem
from typing import Any

from conf.schema import Config, Source, Term
from data.errors import UserError
from pipeline.config.command import Command
from pipeline.config.conversion import config_from_values, resolved, with_derived
from pipeline.config.keys import split_stage
from pipeline.config.overrides import as_override, is_within, key_of, leaves, set_leaf
from pipeline.config.usage import CONDITIONS

# These keys describe one invocation and not the training, so they are never taken from a stored run.
# So no program that a run's folder names in `sampling.command` is ever started.
_PER_COMMAND = (
    "task",
    "run_dir",
    "cache_dir",
    "checkpoint",
    "runs",
    "stages",
    "stage",
    "plan",
    "hub",
    "sampling.command",
)
# Setting a key discards a weaker layer's values of these other keys, which describe the old value or would overrule it.
DISCARDS = {
    "model": ("model.path", "model.revision"),
    "model.path": ("model.revision",),
    "teacher.path": ("teacher.revision",),
    "mode": ("mode.name",),
    "metric": ("metric_best",),
    "train.epochs": ("train.max_steps",),
    "train.warmup_steps": ("train.warmup_ratio",),
    "train.warmup_ratio": ("train.warmup_steps",),
}
# Each preset of these groups adds a named entry to a mapping.
ENTRIES = {"data": "data.sources", "reward": "reward.terms"}
_ENTRY_DEFAULTS = {"data": asdict(Source()), "reward": asdict(Term())}
# The keys that are shorthands for a key of one preset's entry, as data.path is for data.sources.local.path.
SHORTHANDS = {key: condition.preset for key, condition in CONDITIONS.items() if condition.preset}


def merge_overrides(layers: Sequence[Sequence[str]], *, imply_local: bool = True) -> list[str]:
    """Merge lists of overrides, given from weakest to strongest. `imply_local` is as for `_implied_local`."""
    merged: list[str] = []
    for layer in layers:
        layer = [*_implied_local(layer, merged, imply_local), *layer]
        merged = [*surviving(merged, layer), *layer]
    return merged


def surviving(weaker: Sequence[str], stronger: Sequence[str]) -> list[str]:
    """The weaker overrides that none of the stronger ones discards."""
    return [item for item in weaker if not any(_discards(other, key_of(item)) for other in stronger)]


def merge_stored_run(stored: Config, config: Config, reset: Collection[str] = ()) -> Config:
    """The stored run's config, with the keys that `config` gives.

    The keys and sections in `reset` also come from `config`, with their defaults if they are not given.
    """
    given, groups = given_keys(config)
    if stored.agent.mcp and "agent.mcp" not in given:
        raise UserError(
            f"The run's tools come from the MCP server {stored.agent.mcp!r}. A run's folder is not trusted to name a "
            "program to start, or an address to send a key to. Set agent.mcp to it again."
        )
    ours, merged = asdict(config), asdict(stored)
    for group in groups:  # the command decides which entries there are, but an entry keeps its other stored values
        stored_entries, entries = _get(merged, ENTRIES[group]), _get(ours, ENTRIES[group])
        set_leaf(merged, ENTRIES[group], {name: stored_entries.get(name, entry) for name, entry in entries.items()})
    stored_values = dict(leaves("", merged))
    for key, value in given.items():
        group, entry, full_key = _entry_of(key)
        if value != stored_values.get(key, ...):
            set_leaf(merged, key, value)
        # A stored config has lost the interpolations through which an entry reads its shorthands.
        if full_key != key and group not in groups and entry in _get(merged, ENTRIES[group]):
            set_leaf(merged, full_key, value)
    for key in (*_PER_COMMAND, *reset):
        set_leaf(merged, key, _get(ours, key))
    return replace(config_from_values(merged), auto=config.auto.intersection(reset), overridden=config.overridden)


def given_keys(config: Config) -> tuple[dict[str, Any], set[str]]:
    """The values that layers 4 to 6 give, by key, and the groups of `ENTRIES` whose presets they choose.

    A key is given if an override names it, or if its value differs from what `mode=NAME` alone would give.
    """
    baseline = with_derived(resolved(Command.of([f"mode={config.mode.name}"]).compose()))
    ours, usual = asdict(config), asdict(baseline)
    defaults = dict(leaves("", usual)) | {"mode.name": Config().mode.name}
    for group, mapping in ENTRIES.items():
        blank_entries = dict.fromkeys(_get(ours, mapping), _ENTRY_DEFAULTS[group])
        defaults = dict(leaves(mapping, blank_entries)) | defaults
    named = config.overridden.union(
        baseline.auto, *(DISCARDS[group] for group in config.overridden & {"mode", "model"})
    )
    values = {key: value for key, value in leaves("", ours) if key not in config.auto}
    given = {key: value for key, value in values.items() if key in named or value != defaults.get(key, ...)}

    def is_chosen(group: str, mapping: str) -> bool:
        """An experiment may choose the presets too. Overrides that only add entries leave the stored ones in place."""
        from_preset = any(is_within(key, mapping) and key not in config.overridden for key in given)
        return group in config.overridden or (from_preset and _get(ours, mapping).keys() != _get(usual, mapping).keys())

    return given, {group for group, mapping in ENTRIES.items() if is_chosen(group, mapping)}


def needs_local_data(config: Config) -> bool:
    """Whether the config names a data file that none of its sources reads, although no override has chosen `data`.

    This is the case that `_implied_local` cannot decide, since the data come from a user's preset or a stored run.
    """
    names_file = any(_get(asdict(config), key) for key in _path_keys(config.task))
    return (
        names_file
        and "local" not in config.data.sources
        and bool(config.overridden)
        and "data" not in config.overridden
    )


def _implied_local(layer: Sequence[str], weaker: Sequence[str], imply_shared: bool) -> Iterator[str]:
    """`data=local`, wherever the layer names a data file and chooses no preset: for one stage, or for all.

    The second needs `imply_shared`. A weaker layer's choice of presets stays if `local` is among them.
    """
    own_keys = list(map(key_of, layer))
    values = {key_of(item): item.partition("=")[2] for item in (*weaker, *layer)}
    with_local = {key for key, value in values.items() if split_stage(key)[1] == "data" and "local" in _names(value)}
    path_keys = _path_keys(values.get("task", "").strip("'\""))
    paths = [split_stage(key_of(item)) for item in layer if not item.startswith("~") and not item.endswith("=null")]
    for stage in dict.fromkeys(stage for stage, key in paths if key in path_keys):
        group = f"stage.{stage}.data" if stage else "data"
        if stage:
            is_needed = (group if group in values else "data") not in with_local
        else:  # a stage that chooses `local` and has no path of its own is the one that reads the shared path
            is_needed = imply_shared and group not in with_local and all(f"{key}.path" in values for key in with_local)
        if is_needed and group not in own_keys:
            yield as_override(group, "local")


def _discards(override: str, weaker_key: str) -> bool:
    """Whether the override sets the weaker key, or replaces the preset or the stage that the weaker key describes."""
    (stage, key), (weaker_stage, weaker_key) = split_stage(key_of(override)), split_stage(weaker_key)
    chosen = _names(override.partition("=")[2])
    if key == "stages":
        return weaker_stage not in chosen if weaker_stage else weaker_key in ("stages", "mode", "mode.name")
    if stage not in (None, weaker_stage):
        return False
    group, entry, _ = _entry_of(weaker_key)
    if key == group and entry:
        return entry not in chosen
    return weaker_key in (key, *DISCARDS.get(key, ()))


def _entry_of(key: str) -> tuple[str, str | None, str]:
    """A key's group, the name of the entry that it describes, if any, and the key without any shorthand."""
    group, *rest = key.split(".")
    if preset := SHORTHANDS.get(".".join([group, *rest[:1]])):
        return group, preset, ".".join([ENTRIES[group], preset, *rest])
    return group, rest[1] if group in ENTRIES and key.startswith(f"{ENTRIES[group]}.") else None, key


def _path_keys(task: str) -> tuple[str, ...]:
    return ("data.path", "data.eval_path") if task == "eval" else ("data.path",)


def _names(value: str) -> list[str]:
    """The names in an override's value, which may be a list or a sweep."""
    return re.findall(r"[\w./-]+", value)


def _get(tree: dict[str, Any], key: str) -> Any:
    return reduce(getitem, key.split("."), tree)

"""Hydra's composition, with each choice of presets composed once. It is otherwise a third of a tiny run's time."""

import pickle
from functools import cache
from pathlib import Path

from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

import conf
import pipeline.job  # noqa: F401  (it gives Hydra the schema)

_GROUPS = {"hydra", *(path.parent.name for path in Path(conf.__file__).parent.glob("*/*.yaml"))}


def compose_afresh(overrides):
    with initialize_config_module("conf", version_base="1.3"):
        return compose("config", list(overrides))


@cache
def _presets(choices):
    return pickle.dumps(compose_afresh(choices))  # loading it is much quicker than a deep copy


def compose_quickly(overrides):
    """Hydra, too, applies all values after all presets."""
    choices, values = [], []
    for item in OverridesParser.create().parse_overrides(list(overrides)):
        is_choice = item.key_or_group in _GROUPS or item.key_or_group.startswith(("hydra/", "hydra."))
        (choices if is_choice else values).append(item)
    raw = pickle.loads(_presets(tuple(item.input_line for item in choices)))
    ConfigLoaderImpl._apply_overrides_to_config(values, raw)
    return raw

"""From Hydra's tree to the schema's dataclasses. The rest of the code sees only those."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from conf.schema import Config, Term
from data.errors import UserError, first_line
from pipeline.config.checks import check_config
from pipeline.config.keys import find_key
from pipeline.config.overrides import key_of
from pipeline.config.settings import settings

AUTO_KEYS = [name for name, _, item in settings(Config()) if item.metadata.get("auto")]
_GROUP_SIZE = 8  # of a student with a reward, as for GRPO


def schema_tree() -> DictConfig:
    """The defaults as Hydra composes them, with the word auto for each key that the run chooses."""
    tree = OmegaConf.structured(Config)
    for section, name in (key.split(".") for key in AUTO_KEYS):
        with open_dict(tree[section]):
            del tree[section][name]  # this drops the type too, so `resolved` checks it later
            tree[section][name] = "auto"
    return tree


def resolved(raw: DictConfig, overrides: Sequence[str] = ()) -> Config:
    """Hydra's tree as a Config, with only its keys and types checked. `overrides` are those that composed it."""
    try:
        values: Any = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
        auto = frozenset(key for key in AUTO_KEYS if OmegaConf.select(raw, key) in ("auto", None))
        for section, name in (key.split(".") for key in auto):
            values.get(section, {}).pop(name, None)
        # A second merge with the schema catches what `+key=value` has forced in.
        return replace(config_from_values(values), auto=auto, overridden=frozenset(map(key_of, overrides)))
    except OmegaConfBaseException as error:
        raise explain(error) from None


def finalize(config: Config) -> Config:
    check_config(config := with_derived(config))
    return config


def with_derived(config: Config) -> Config:
    """Fill in the defaults that depend on other keys."""
    if local := config.data.sources.get("local"):
        columns = {standard: name for standard, name in asdict(config.data.columns).items() if name}
        local.columns = replace(local.columns, **columns)
        if config.task == "eval":  # nothing is trained, so the held-out rows are enough
            local.path = local.path or local.eval_path
    if config.learns_from_reward and not config.has_reward and list(config.data.sources) == ["demo"]:
        config.reward.terms["brevity"] = Term(function="trainers.rewards:brevity")
    if config.mode.has_teacher and config.reward.terms and "mode.samples" not in config.overridden:
        config.mode.samples = _GROUP_SIZE if config.mode.samples == 1 else config.mode.samples
    return config


def config_from_values(values: object) -> Config:
    """Plain values as a Config. Strings are taken literally, without interpolation."""
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), escaped(values)))
    assert isinstance(config, Config)
    return config


def escaped(value: Any) -> Any:
    """The value with each `${` in its strings escaped, so that OmegaConf does not interpolate it."""
    if isinstance(value, dict):
        return {name: escaped(part) for name, part in value.items()}
    if isinstance(value, list):
        return [escaped(part) for part in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def explain(error: OmegaConfBaseException) -> UserError:
    """OmegaConf's error as a message for the user. For an unknown key, it suggests the nearest one."""
    try:
        if error.full_key:
            find_key(re.sub(r"\[\d+]", "", error.full_key))
    except UserError as unknown_key:
        return unknown_key
    return UserError(f"{error.full_key}: {first_line(error)}. docs/config.md gives each setting's type.")

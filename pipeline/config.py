"""From Hydra's tree to the schema's dataclasses. A DictConfig goes no further than this."""

import difflib
from dataclasses import fields

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.schema import Config
from data.errors import UserError, first_line
from pipeline.checks import check_config


def register() -> None:
    ConfigStore.instance().store(name="schema", node=Config)


def to_config(raw: DictConfig) -> Config:
    try:
        # A second merge with the schema catches what `+key=value` has forced in.
        plain = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain))
    except OmegaConfBaseException as error:
        raise explain(error) from None
    assert isinstance(config, Config)
    check_config(config)
    return config


def explain(error: OmegaConfBaseException) -> UserError:
    section = error.object_type if hasattr(error.object_type, "__dataclass_fields__") else None
    names = [item.name for item in fields(section)] if section else []
    if names and error.key not in names:
        near = difflib.get_close_matches(str(error.key), names, n=1, cutoff=0.5)
        hint = f"Did you mean {near[0]}? " if near else ""
        return UserError(f"There is no setting {error.full_key}. {hint}Its neighbours: {', '.join(names)}.")
    return UserError(f"{error.full_key}: {first_line(error)}. docs/config.md gives each setting's type.")

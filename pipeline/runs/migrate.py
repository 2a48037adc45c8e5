"""Runs that began under the first defaults. What such a run did without a key becomes that key's value."""

from copy import deepcopy
from dataclasses import asdict
from typing import Any

from conf.schema import Config
from pipeline.config.overrides import leaves

DEFAULTS_VERSION = 2
_FIRST_RATES = {"sft": 2e-5, "reward": 2e-5, "grpo": 1e-6}


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, in today's keys and with their old meaning."""
    train = stored.get("train")
    if not isinstance(train, dict) or "data" not in stored or "drop_last" in train:
        return stored
    return _with(stored, _without_keys(stored))


def with_first_defaults(config: Config) -> dict[str, Any]:
    """The settings of an older run that has stored none: it has lost them, or it is a stage that has not begun.

    The `auto` keys already hold their first values, but for the rate.
    """
    values = asdict(config)
    first = _without_keys(values) | {"data.overlong": "truncate", "data.max_dropped": 0.5}
    usual = dict(leaves("", asdict(Config())))
    given = {key for key, value in leaves("", values) if key in config.typed or value != usual.get(key, value)}
    rate = {"train.lr": _FIRST_RATES.get(config.mode.name, 5e-6)} if "train.lr" in config.auto else {}
    return _with(values, {key: value for key, value in first.items() if key not in given} | rate)


def _without_keys(values: dict[str, Any]) -> dict[str, Any]:
    """What a run of these settings did, before there were keys to say so."""
    return {
        "train.drop_last": values["mode"]["name"] != "iterative",
        "data.take": "first",
        "data.ties": "keep",
        "data.reasoning": "drop",
        "model.lora.stop_tokens": not values["model"]["lora"]["rank"],
    } | {f"data.sources.{name}.chat": False for name in values["data"]["sources"]}


def _with(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    values = deepcopy(values)
    for key, value in changes.items():
        *sections, name = key.split(".")
        holder = values
        for section in sections:
            holder = holder[section]
        holder[name] = value
    return values

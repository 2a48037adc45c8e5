"""Impossible settings, refused before anything loads."""

import math
import operator
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from conf.schema import Columns, Config, Data
from data.errors import UserError

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every leaf of a config: its dotted name, its value and its field."""
    for item in fields(section):
        name, value = prefix + item.name, getattr(section, item.name)
        if is_dataclass(value):
            yield from settings(value, name + ".")
        elif isinstance(value, dict) and all(map(is_dataclass, value.values())):
            for key, part in value.items():
                yield from settings(part, f"{name}.{key}.")
        else:
            yield name, value, item


def check_config(config: Config) -> None:
    problems = [*_by_rule(config), *_of_data(config.data), *_of_training(config)]
    if problems:
        raise UserError("\n".join(problems))


def _by_rule(config: Config) -> Iterator[str]:
    for name, value, item in settings(config):
        rules = item.metadata
        if value is None:
            continue
        if value == "":
            yield f"{name} is empty. Give it a value."
        elif isinstance(value, float) and not math.isfinite(value):
            yield f"{name}={value} is not a finite number."
        elif "choices" in rules and value not in rules["choices"]:
            yield f"{name}={value} is unknown. Choose one of: {', '.join(map(str, rules['choices'])).lower()}."
        elif "modes" in rules and config.mode.name not in rules["modes"] and value != item.default:
            yield f"{name} has no effect with mode={config.mode.name}. Leave it out; it is for {', '.join(rules['modes'])}."
        else:
            for rule, (holds, words) in _BOUNDS.items():
                if rule in rules and not holds(value, rules[rule]):
                    yield f"{name}={value} is impossible: it must be {words} {rules[rule]}."


def _of_data(data: Data) -> Iterator[str]:
    if not data.sources:
        yield "No dataset is named. Set data=hh, or data=local data.path=FILE."
    if "local" not in data.sources and (data.path or data.eval_path or data.columns != Columns()):
        yield "data.path, data.eval_path and data.columns are read only by data=local. Add data=local."
    for name, source in data.sources.items():
        if source.path is None:
            key = "data.path" if name == "local" else f"data.sources.{name}.path"
            yield f"The source {name} has no path. Set {key} to a file, a folder or a hub id."
    unweighted = [name for name, source in data.sources.items() if source.weight is None]
    if 0 < len(unweighted) < len(data.sources):
        yield f"Weights go to every source or to none. Set data.sources.{unweighted[0]}.weight too."
    if data.prompt_floor >= data.max_length:
        yield (
            f"data.max_prompt_length={data.prompt_floor} leaves no room for a response. "
            f"Set it below data.max_length={data.max_length}."
        )


def _of_training(config: Config) -> Iterator[str]:
    mode = config.mode
    if mode.name == "kto" and config.train.batch_size < 2:
        yield "KTO estimates its KL term from the batch's other examples. Set train.batch_size to 2 or more."
    if mode.label_smoothing and mode.loss not in (None, "sigmoid"):
        yield f"mode.label_smoothing has no effect with mode.loss={mode.loss}. Leave it out."

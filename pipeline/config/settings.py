"""A config as a flat list of settings, and how two configs differ."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from conf.schema import Config


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every leaf of a config: its dotted name, its value and its field."""
    for item in fields(section):
        name, value = prefix + item.name, getattr(section, item.name)
        if is_dataclass(value):
            yield from settings(value, name + ".")
        elif isinstance(value, dict) and all(map(is_dataclass, value.values())):
            for key, part in value.items():
                yield from settings(part, f"{name}.{key}.")
        elif name == "stage":  # only the view of a sweep's job has any, by their dotted names
            yield from ((f"{name}.{key}", part, item) for key, part in value.items())
        else:
            yield name, value, item


def differences(one: Config, other: Config, *, free_too: bool = False) -> list[str]:
    """The settings in which two configs differ: by default, only those that could alter a result.

    A key that either has yet to choose is not compared.
    """

    def values(config: Config) -> dict[str, Any]:
        leaves = {name: value for name, value, item in settings(config) if free_too or not item.metadata.get("free")}
        return {"data.sources": list(config.data.sources)} | leaves

    was, now = values(one), values(other)
    changed = [name for name in was | now if was.get(name) != now.get(name) and name not in one.auto | other.auto]
    return [f"{name} was {was.get(name)}, not {now.get(name)}" for name in changed]

"""A config as a flat list of settings, and how two configs differ."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from conf.schema import Config


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every leaf of a config, as its dotted key, its value and its field."""
    for item in fields(section):
        name, value = prefix + item.name, getattr(section, item.name)
        if is_dataclass(value):
            yield from settings(value, name + ".")
        elif isinstance(value, dict) and all(map(is_dataclass, value.values())):
            for key, part in value.items():
                yield from settings(part, f"{name}.{key}.")
        elif name == "stage":  # a sweep's table lists a job's stage settings here, by dotted key
            yield from ((f"{name}.{key}", part, item) for key, part in value.items())
        else:
            yield name, value, item


def keys_that_may_change(config: Config) -> set[str]:
    """The keys that cannot alter the result, and so may change when a run resumes."""
    return {name for name, _, item in settings(config) if item.metadata.get("may_change_on_resume")}


def differences(one: Config, other: Config, *, all_keys: bool = False) -> list[str]:
    """The settings in which two configs differ: by default, only those that could alter a result.

    A key that is still `auto` in either config is not compared.
    """

    def values(config: Config) -> dict[str, Any]:
        ignored = () if all_keys else keys_that_may_change(config)
        compared = {name: value for name, value, _ in settings(config) if name not in ignored}
        return {"data.sources": list(config.data.sources)} | compared

    was, now = values(one), values(other)
    changed = [name for name in was | now if was.get(name) != now.get(name) and name not in one.auto | other.auto]
    return [f"{name} was {was.get(name)}, not {now.get(name)}" for name in changed]

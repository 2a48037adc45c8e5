"""Converting between config values and Hydra's override strings."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

import conf
from pipeline.config.keys import split_stage

GROUPS = {path.parent.name for path in Path(conf.__file__).parent.glob("*/*.yaml")}  # Hydra's config groups


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_within(key: str, section: str) -> bool:
    """Whether the key is the section itself, or lies under it."""
    return f"{key}.".startswith(f"{section}.")


def as_override(key: str, value: Any) -> str:
    """The override that gives a key this value, or chooses these presets of a group."""
    if key in GROUPS or "/" in key:
        names = value if isinstance(value, str) else f"[{','.join(map(str, value or []))}]"
        return f"{key}={names}"
    if split_stage(key)[1] in GROUPS and isinstance(value, list):
        # If stage.NAME.data is a string, Hydra can still set stage.NAME.data.path later. It cannot if it is a list.
        value = f"[{','.join(map(str, value))}]"
    return f"++{key}={_literal(value)}"


def _literal(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:{_literal(part)}' for name, part in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_word = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z][\w./-]*", value, re.ASCII | re.IGNORECASE)
    return value if is_word else QuotedString(value, Quote.single).with_quotes()


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into pairs of a dotted key and a value. `key` is the prefix."""
    if not isinstance(value, dict):
        yield key, value
        return
    for name, part in value.items():
        yield from leaves(f"{key}.{name}".lstrip("."), part)


def set_leaf(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[name] = value


def overrides_between(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The overrides that turn the old tree into the new one."""
    yield from (f"~{prefix}{name}" for name in old if name not in new)
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            yield from overrides_between(old[name], value, f"{prefix}{name}.")
        elif name not in old or value != old[name]:
            yield from (as_override(*leaf) for leaf in leaves(prefix + name, value))

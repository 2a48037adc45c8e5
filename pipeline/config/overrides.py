"""Overrides as text: writing values as overrides, and laying one list of them over another."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

import conf
from pipeline.config.checks import KEYS_OF_PRESETS
from pipeline.config.keys import split_stage

GROUPS = {path.parent.name for path in Path(conf.__file__).parent.glob("*/*.yaml")}
KEYS_OF_LOCAL = ("path", "eval_path", "columns")
# These describe one invocation, and not the training, so no later command inherits them.
OF_ONE_COMMAND = ("task", "run_dir", "cache_dir", "checkpoint", "stages", "stage", "plan", "hub")
# The keys that only one preset reads, by its group and its name.
_OF_PRESETS: dict[str, Mapping[str, Sequence[str]]] = {"data": {"local": KEYS_OF_LOCAL}, "reward": KEYS_OF_PRESETS}
_ENTRIES = {"data": "data.sources.", "reward": "reward.terms."}
# The keys whose earlier values do not outlast a new value of another, as they describe it or would overrule it.
REPLACED_BY = {
    "model": ("model.path", "model.revision"),
    "model.path": ("model.revision",),
    "mode": ("mode.name",),
    "metric": ("metric_best",),
    "train.epochs": ("train.max_steps",),
}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_within(key: str, section: str) -> bool:
    """Whether a key is this one, or lies under it."""
    return f"{key}.".startswith(f"{section}.")


def as_override(key: str, value: Any) -> str:
    """The override that gives a key this value, or chooses these presets of a group."""
    if key in GROUPS or "/" in key:
        names = value if isinstance(value, str) else f"[{','.join(map(str, value or []))}]"
        return f"{key}={names}"
    if split_stage(key)[1] in GROUPS and isinstance(value, list):
        # Hydra can replace text with the keys of the section of the same name, but not a list.
        value = f"[{','.join(map(str, value))}]"
    return f"++{key}={_spelled(value)}"


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:{_spelled(part)}' for name, part in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_word = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z][\w./-]*", value, re.ASCII | re.IGNORECASE)
    return value if is_word else QuotedString(value, Quote.single).with_quotes()


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value of a tree that is no mapping, with its dotted key."""
    if not isinstance(value, dict):
        yield key, value
        return
    for name, part in value.items():
        yield from leaves(f"{key}.{name}".lstrip("."), part)


def changes(was: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The overrides that make one tree into another."""
    yield from (f"~{prefix}{name}" for name in was if name not in now)
    for name, value in now.items():
        if isinstance(value, dict) and isinstance(was.get(name), dict):
            yield from changes(was[name], value, f"{prefix}{name}.")
        elif name not in was or value != was[name]:
            yield from (as_override(*leaf) for leaf in leaves(prefix + name, value))


def left_under(lower: Sequence[str], upper: Sequence[str]) -> list[str]:
    """Those of the lower overrides that none of the upper ones replaces."""
    return [item for item in lower if not any(_replaces(other, key_of(item)) for other in upper)]


def _replaces(override: str, key: str) -> bool:
    """Whether an override sets this key, or chooses something else than what the key describes."""
    (own_stage, own), (stage, key) = split_stage(key_of(override)), split_stage(key)
    chosen = re.findall(r"[\w./-]+", override.partition("=")[2])
    if own == "stages":
        return key in ("stages", "mode", "mode.name") if stage is None else stage not in chosen
    if own_stage not in (None, stage):
        return False
    if own in _ENTRIES and key.startswith(_ENTRIES[own]):
        return key.split(".")[2] not in chosen
    for preset, names in _OF_PRESETS.get(own, {}).items():
        if any(is_within(key, f"{own}.{name}") for name in names):
            return preset not in chosen
    return key == own or key in REPLACED_BY.get(own, ())

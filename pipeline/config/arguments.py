"""The command's arguments, before Hydra parses them: unknown keys are refused, and strings are quoted as needed."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf import grammar_parser
from omegaconf.errors import GrammarParseError

from data.errors import UserError, excerpt
from pipeline.config.checks import key_problem
from pipeline.config.conversion import escaped
from pipeline.config.keys import find_key, is_text, presets, split_stage
from pipeline.config.layers import merge_overrides
from pipeline.config.overrides import GROUPS, as_override, key_of
from pipeline.config.recipe_file import read_recipe, recipe_path


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """The arguments to give to Hydra. An argument that Hydra would read correctly is left unchanged.

    A recipe file is replaced by its overrides, except for those that a later file or the command replaces.
    """
    options, unknown = get_args_parser().parse_known_intermixed_args(arguments)
    has_custom_presets = bool(options.config_name or options.config_path or options.config_dir)
    for flag in unknown:
        if flag.startswith("--"):
            key = flag.removeprefix("--").partition("=")[0]
            find_key(key)
            raise UserError(f"A setting takes no dashes. Write {key}=VALUE.")
        if flag.startswith("-"):
            raise UserError(f"There is no flag {flag}. Write a setting as key=value; --help shows the forms.")
    if options.shell_completion:
        return list(arguments)
    is_sweep = options.multirun or "hydra.mode=MULTIRUN" in arguments
    files = {item: path for item in options.overrides if (path := recipe_path(item))}
    given = [_checked_override(item, is_sweep, has_custom_presets) for item in options.overrides if item not in files]
    layers = [*map(read_recipe, files.values()), given]
    keys = {key_of(item) for layer in layers for item in layer}
    presets_are_known = not has_custom_presets and keys.isdisjoint(("continue_from", "hydra.searchpath"))
    overrides = merge_overrides(layers, imply_local=presets_are_known)
    for item in overrides:
        _require_flat(item)
        if split_stage(key_of(item))[1] == "sampling.command" and (problem := key_problem(item)):
            raise UserError(problem)  # a sweep saves its overrides before any job checks them
    result = [item for item in arguments if item not in options.overrides]
    first = arguments.index(options.overrides[0]) if options.overrides else 0
    result[first:first] = overrides  # Hydra's parser needs the overrides to be contiguous
    return result


def _checked_override(argument: str, is_sweep: bool, has_custom_presets: bool) -> str:
    name, equals, value = argument.partition("=")
    key = name.lstrip("+")
    if not equals and not key.startswith("~"):
        raise UserError(f"{excerpt(argument)} is not an override. Write key=value, and a data file as data.path=FILE.")
    if key in (*GROUPS, "hydra") or key.startswith(("hydra.", "~")) or any(mark in key for mark in "/@"):
        return argument
    stage, setting = split_stage(key)
    if stage is not None:
        name = f"++{key}"  # this works whether or not an experiment has set the key
        if setting in GROUPS:
            return f"{name}={_quoted_stage_presets(key, value)}"
    try:
        kind, item = find_key(key)
    except UserError:
        # The key may name a user's config group. If not, it is refused once the config is composed.
        if has_custom_presets or (name != key and not key.startswith(("stage.", "stages."))):
            return f"{name}={value}"
        raise
    if kind == list[str] | None:
        return f"{name}={_quoted_list(value, is_sweep)}"
    if is_text(kind, item) or (kind is Any and not _parsed(value)):
        return f"{name}={_quoted_values(setting, value, is_sweep)}"
    return f"{name}={value}"


def _require_flat(override: str) -> None:
    """Refuse the lists and mappings that Hydra would accept in place of a name, and then misread or fail on."""
    key, value = split_stage(key_of(override))[1], override.partition("=")[2]
    if not value.startswith(("[", "{")) or not (parsed := _parsed(value)) or parsed.is_sweep_override():
        return
    names = parsed.value()
    if key in ("mode", "model"):
        raise UserError(f"{key} takes one preset, not {value}. For a job with each, write -m {key}=a,b.")
    if key in GROUPS and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise UserError(f"{key} takes the names of presets, not {value}. Choose from: {', '.join(presets(key))}.")
    is_nested = isinstance(names, list) and any(isinstance(name, list | dict) for name in names)
    if is_nested and _type_of(key) == list[str] | None:
        raise UserError(f"{key} takes a list of names, as in [a,b], not {value}.")


def _type_of(key: str) -> Any:
    with suppress(UserError):  # the key may be one of Hydra's own
        return find_key(key)[0]
    return None


def _quoted_stage_presets(key: str, value: str) -> str:
    """The value of a stage's config group: one choice of presets, or a sweep over choices."""
    parsed = _parsed(value)
    if parsed is None or "[" not in value:
        return value
    choices = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [value]
    return ",".join(as_override(key, choice).partition("=")[2] for choice in choices)


def _quoted_list(value: str, is_sweep: bool) -> str:
    """The value of a key that takes a list of strings. Outside a sweep, it needs no brackets."""
    parsed = _parsed(value)
    if value in ("", "null") or value.startswith("${") or (is_sweep and parsed and parsed.is_sweep_override()):
        return value
    bracketed = value.startswith("[") and value.endswith("]")
    if bracketed and parsed and (parsed.is_sweep_override() or None not in parsed.value()):  # type: ignore[operator]
        return value
    items = [item.strip() for item in _split_sweep(value[1:-1] if bracketed else value)]
    return f"[{','.join(repr(item) if item.lower() == 'null' else _quoted(item) for item in items)}]"


def _quoted_values(key: str, value: str, is_sweep: bool) -> str:
    """The value of a key that takes a string: one string, or a sweep over strings."""
    parsed = _parsed(value)
    reads_as_sweep = parsed is not None and parsed.is_sweep_override()
    if key == "run_dir" or (not is_sweep and (key == "cache_dir" or not reads_as_sweep)):
        return _quoted(value)
    if parsed and reads_as_sweep and parsed.value_type != ValueType.SIMPLE_CHOICE_SWEEP:  # such as choice(a,b)
        return value
    return ",".join(map(_quoted, _split_sweep(value)))  # without -m, Hydra refuses several values


def _split_sweep(value: str) -> list[str]:
    """A sweep's values. A comma separates values, unless it is in quotes or is part of an existing path."""
    pieces, values = value.split(","), []
    if all(map(_exists, pieces)):
        return pieces
    while pieces:
        joined = [",".join(pieces[:count]) for count in range(len(pieces), 0, -1)]
        whole = next((text for text in joined if _exists(text) or _is_one_expression(text)), pieces[0])
        values.append(whole)
        pieces = pieces[whole.count(",") + 1 :]
    return values


def _is_one_expression(text: str) -> bool:
    """Whether Hydra reads this as one value, as it does quoted text, an interpolation or an escaped comma."""
    parsed = _parsed(text)
    return parsed is not None and not parsed.is_sweep_override()


def _quoted(value: str) -> str:
    """One value, quoted if Hydra would refuse it or misread it."""
    parsed = _parsed(value)
    read = parsed.value() if parsed and not parsed.is_sweep_override() else []
    if read is None:
        return value
    literal = "${" in value and (
        _exists(value) or not _is_valid_interpolation(read if isinstance(read, str) else value)
    )
    if isinstance(read, str) and not literal and (read == value or not _exists(value)):
        return value
    if isinstance(read, int | float) and str(read) == value:
        return value
    text = read if isinstance(read, str) and not _exists(value) else value
    return QuotedString(escaped(text) if literal else text, Quote.single).with_quotes()


def _parsed(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None


def _is_valid_interpolation(text: str) -> bool:
    try:
        grammar_parser.parse(text)
    except GrammarParseError:
        return False
    return True


def _exists(text: str) -> bool:
    """Whether the text names a file or a folder: itself, as a glob, or before the `:name` of a function."""
    path = os.path.expanduser(text)  # noqa: PTH111  (pathlib fails for an unknown user)
    module = path.rpartition(":")[0]
    return any(map(os.path.exists, (path, module))) or ("*" in path and any(glob.iglob(path)))  # noqa: PTH207

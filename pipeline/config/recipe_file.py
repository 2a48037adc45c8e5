"""Reading a recipe, which is a user's YAML file of settings, as a list of overrides. See docs/runs.md."""

import re
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import yaml

from conf.schema import Config
from data.errors import UserError, first_line
from data.storage import user_path
from pipeline.config.keys import find_key, is_text, split_stage
from pipeline.config.overrides import GROUPS, as_override
from pipeline.config.settings import settings

_NULL = "tag:yaml.org,2002:null"
_MAX_NODES = 100_000


def recipe_path(argument: str) -> str | None:
    """The recipe's path, if the argument names a recipe as `mine.yaml` or `experiment=mine.yaml`."""
    path = argument.lstrip("+").removeprefix("experiment=")
    if not path.lower().endswith((".yaml", ".yml")):
        return None
    return path if "=" not in argument or user_path(path).is_file() else None


def read_recipe(name: str) -> list[str]:
    """The overrides that a file holds. An error names the line of the mistake."""
    try:
        root = yaml.compose(user_path(name).read_text(encoding="utf-8-sig"), yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{name} holds no settings. Write one on each line, as in `train.lr: 1e-6`.")
        _require_finite(root, name)
        entries = list(_entries(root))
    except RecursionError:
        raise UserError(f"The recipe {name} is nested too deeply. Write each setting as `train.lr: 1e-6`.") from None
    except (OSError, UnicodeError) as error:
        raise UserError(f"The recipe {name} cannot be read: {first_line(error)}. Name a UTF-8 YAML file.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML. Fix it:\n{error}".replace('"<unicode string>"', name)) from None
    values: dict[str, Any] = {}
    for key, node in entries:
        try:
            if key in values:
                raise UserError(f"{key} is set twice. Keep one.")
            values[key] = _value(key, node)
        except (ValueError, yaml.YAMLError) as error:  # PyYAML raises ValueError for a date such as 2020-13-45
            raise UserError(f"{name}, line {node.start_mark.line + 1}: {error}") from None
    if "mode.name" in values and not values.get("stages"):
        values.setdefault("mode", values["mode.name"])
    if any(re.search(r"\bdata\.sources\.[^.]+\.path$", key) for key in values) and "experiment" not in values:
        values.setdefault("data", "local" if values.get("data.path") else [])  # or the demo's rows would be mixed in
    return [as_override(key, value) for key, value in values.items()]


def _require_finite(root: yaml.Node, name: str) -> None:
    """Refuse YAML aliases that are recursive, or that expand to a huge number of values."""
    seen = count(1)

    def visit(node: yaml.Node, ancestors: tuple[yaml.Node, ...]) -> None:
        if node in ancestors:
            line = node.start_mark.line + 1
            raise UserError(f"{name}, line {line}: this anchor refers to itself. Remove the alias inside it.")
        if next(seen) > _MAX_NODES:
            raise UserError(f"{name} holds over {_MAX_NODES:,} values once its aliases are expanded. Remove some.")
        if isinstance(node, yaml.CollectionNode):
            for part in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                visit(part, (*ancestors, node))

    visit(root, ())


def _entries(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    """Each dotted key with its node. A `defaults` list, as in the shipped experiments, gives its presets."""
    written = list(mapping.value)
    yaml.SafeLoader("").flatten_mapping(mapping)
    own = {name.value for name, _ in written if isinstance(name, yaml.ScalarNode)}
    for name, node in mapping.value:
        key = prefix + str(name.value).removeprefix("override ").lstrip("/+")
        if (name, node) not in written and str(name.value) in own:  # the mapping overrides a key merged by `<<`
            continue
        if isinstance(node, yaml.MappingNode):
            yield from _entries(node, f"{key}.")
        elif node.tag == _NULL and not node.value and _is_section(key):  # all of the section's keys are commented out
            continue
        elif key == "defaults" and isinstance(node, yaml.SequenceNode):
            for item in node.value:
                if isinstance(item, yaml.MappingNode):
                    yield from _entries(item)
                elif item.value not in ("_self_", "config"):
                    yield str(item.value), item
        else:
            yield key, node


def _is_section(key: str) -> bool:
    section = re.sub(r"^stage(\.[^.]+)?(\.|$)", "", key)
    return not section or any(name.startswith(f"{section}.") for name, _, _ in settings(Config()))


def _value(key: str, node: yaml.Node) -> Any:
    """A node's value. Strings stay as they are written, although YAML would read 1.10 as a number or `no` as false."""
    kind, as_written = None, "/" in key or split_stage(key)[1] in GROUPS
    if not key.startswith(("hydra.", "hydra/")):
        kind, item = find_key(key)
        as_written |= is_text(kind, item)
    if as_written and isinstance(node, yaml.SequenceNode):
        if not all(isinstance(part, yaml.ScalarNode) for part in node.value):
            own = " A stage's settings go under `stage:`, by its name." if key == "stages" else ""
            raise UserError(f"{key} takes a list of names, as in [a, b].{own}")
        return [part.value for part in node.value]
    if as_written and isinstance(node, yaml.ScalarNode) and node.tag != _NULL:
        return [node.value] if kind == list[str] | None and "${" not in node.value else node.value
    return yaml.SafeLoader("").construct_document(node)

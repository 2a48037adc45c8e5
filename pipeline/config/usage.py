"""Which keys a run reads, according to the `used_when` conditions of the schema."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any

from conf.conditions import Condition
from conf.schema import Config, Term
from data.errors import UserError


def _conditions(section: Any, prefix: str = "") -> Iterator[tuple[str, Condition]]:
    for item in fields(section):
        if "used_when" in item.metadata:
            yield prefix + item.name, item.metadata["used_when"]
        elif is_dataclass(item.type):
            yield from _conditions(item.type, f"{prefix}{item.name}.")


CONDITIONS = dict(_conditions(Config))  # by dotted key


def is_used(key: str, config: Config) -> bool:
    """Whether a run with this config reads the key. A custom algorithm may read any key of `mode`."""
    if key not in CONDITIONS or (key.startswith("mode.") and config.mode.algorithm):
        return True
    return all(part.holds(config) for part in CONDITIONS[key].parts)


def is_set(key: str, section: Config | Term) -> bool:
    """Whether the key differs from its default. An empty list counts as null."""
    return attrgetter(key)(section) not in (attrgetter(key)(type(section)()), [])


def unused_key_problems(config: Config) -> Iterator[str]:
    """A message for each key that is set and that the run would ignore."""
    for key, condition in CONDITIONS.items():
        if is_set(key, config) and not is_used(key, config):
            yield _message(key, next(part for part in condition.parts if not part.holds(config)), config)
    for name, term in config.reward.terms.items():
        for key, condition in _conditions(Term):
            if is_set(key, term) and not condition.holds(term):
                yield _message(f"reward.terms.{name}.{key}", condition, config)


def refuse_keys_that_need(config: Config, *failed: Condition) -> None:
    """Refuse the keys that depend on these conditions, once the task's data have shown that the conditions fail."""
    parts = ((key, part) for key, condition in CONDITIONS.items() for part in condition.parts)
    tests = {condition.holds for condition in failed}
    if problems := [_message(key, part, config) for key, part in parts if part.holds in tests and is_set(key, config)]:
        raise UserError("\n".join(problems))


def _message(key: str, failed: Condition, config: Config) -> str:
    name = "A reward" if key == "reward.terms" else key  # users set it as reward=NAME
    situation, remedy = failed.situation.format(config=config), failed.remedy and f", or {failed.remedy}"
    return f"{name} has no effect {situation}; it is for {failed.purpose}. Leave it out{remedy}."

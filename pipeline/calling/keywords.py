"""Turns the keyword arguments of a Python call into the equivalent command-line overrides."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from data.errors import UserError, excerpt
from data.reading.in_memory import held_out_of, splits_of, store_rows
from data.storage import user_path
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.conversion import escaped
from pipeline.config.keys import presets
from pipeline.config.overrides import key_of
from pipeline.runs.stored import read_finished_run
from trainers.runtime.plugins import given_name


@dataclass(frozen=True)
class Keywords:
    data: Any = None
    eval_data: Any = None
    reward: Any = None
    loss: Any = None
    callbacks: Any = None
    tools: Any = None
    environment: Any = None
    agent: Any = None
    teacher: Any = None
    runs: Any = None
    run_dir: Any = None


class CallArguments:
    """A call's overrides and functions. Creating it also stores any in-memory rows for the job to read."""

    def __init__(self, task: str | None, overrides: Sequence[object], keywords: Keywords) -> None:
        self.overrides = [_check_override(item) for item in overrides]
        # Includes the overrides of recipe files. Reading them first finds a mistake before the rows are stored.
        self._given = {key_of(item): item for item in for_hydra(self.overrides)}
        self.functions: dict[str, Callable[..., Any]] = {}  # by the name that the config gives each
        self._values = {key_of(item): item.partition("=")[2] for item in self.overrides}
        self._generated: list[str] = []
        self.compares = task == "compare"
        self._add_task(task)
        if keywords.run_dir is not None:
            if not isinstance(keywords.run_dir, str | os.PathLike):
                raise UserError(f"run_dir={excerpt(keywords.run_dir)} is not a path. Give a str or a Path.")
            self._set("run_dir", os.fspath(keywords.run_dir), "run_dir")
        if keywords.loss is not None:
            self._add_one("mode.loss", keywords.loss, "loss")
        if keywords.reward is not None:
            self._add_rewards(keywords.reward)
        if keywords.callbacks is not None:
            self._add_list("callbacks", keywords.callbacks, "callbacks")
        if keywords.tools is not None:
            self._add_list("agent.tools", keywords.tools, "tools")
        if keywords.environment is not None:
            self._add_one("agent.environment", keywords.environment, "environment")
        if keywords.agent is not None:
            self._add_one("agent.function", keywords.agent, "agent")
        if keywords.runs is not None:
            self._set("runs", [os.fspath(user_path(run)) for run in keywords.runs], "runs")
        if keywords.teacher is not None:
            self._add_teacher(keywords.teacher)
        self._add_data(keywords.data, keywords.eval_data, evaluates=(task or self._values.get("task")) == "eval")

    def command(self) -> Command:
        return Command.of(for_hydra([*self._generated, *self.overrides]))

    def _set(self, key: str, value: str | list[str], keyword: str) -> None:
        """Set a key to exactly this string, or this list of strings."""
        if key.lstrip("+") in self._values:
            raise UserError(f'{keyword}= and "{key.lstrip("+")}=..." set the same thing. Leave one of them out.')
        text = _quoted(value) if isinstance(value, str) else f"[{','.join(map(_quoted, value))}]"
        self._generated.append(f"{key}={text}")

    def _add_task(self, task: str | None) -> None:
        given = self._values.get("task")
        if task and given not in (None, task):
            raise UserError(f'This call is task={task}. Leave out "task={given}", or give it to preftune.train.')
        if task and not given:
            self._generated.append(f"task={task}")

    def _add_teacher(self, teacher: Any) -> None:
        if not isinstance(teacher, str | os.PathLike):
            raise UserError(
                f"teacher= takes a hub id, a folder or a server's address, not {type(teacher).__name__}. "
                "Save a model with its tokenizer, and give that folder."
            )
        name = os.fspath(teacher)
        self._set("teacher.url" if name.startswith(("http://", "https://")) else "teacher.path", name, "teacher")

    def _add_one(self, key: str, item: Any, keyword: str) -> None:
        self._set(key, item if isinstance(item, str) else self._register(item, keyword, _name_of(item)), keyword)

    def _add_list(self, key: str, items: Any, keyword: str) -> None:
        names: list[str] = []
        for item in items if isinstance(items, list | tuple) else [items]:
            word = _unique_name(_name_of(item), [name.rpartition(":")[2] for name in names])
            names.append(item if isinstance(item, str) else self._register(item, keyword, word))
        self._set(key, names, keyword)

    def _add_rewards(self, reward: Any) -> None:
        """Make each function a term. Like `reward=` on the command line, this replaces an experiment's choice."""
        items = list(reward) if isinstance(reward, list | tuple) else [] if isinstance(reward, Mapping) else [reward]
        named = [item for item in items if _is_preset("reward", item)]
        if named and "reward" in self._values:
            raise UserError('reward= and "reward=..." both name presets. Name them all in one of the two.')
        terms = {_identifier(str(name)): item for name, item in reward.items()} if isinstance(reward, Mapping) else {}
        for item in (item for item in items if not _is_preset("reward", item)):
            word, taken = _name_of(item), {*terms, *named, *re.findall(r"\w+", self._values.get("reward", ""))}
            terms[_unique_name(word, taken)] = item
        if not terms and not named:
            raise UserError("reward= is empty. Give it a function, or leave it out.")
        if isinstance(reward, Mapping) and len(terms) < len(reward):
            raise UserError(f"reward= has names that differ only in punctuation: {excerpt(list(reward))}. Rename one.")
        if "reward" not in self._values and not self._earlier_terms() >= {*terms, *named}:
            self._generated.append(f"reward=[{','.join(named)}]")
        for name, item in terms.items():
            if isinstance(item, str) and not re.search("[:.]", item):
                raise UserError(
                    f"reward={excerpt(item)} is not a function. Give one, or a preset's name outside a dict: "
                    f"{', '.join(presets('reward'))}."
                )
            key = f"reward.terms.{name}."
            recipe_keys = self._given.keys() - self._values.keys() - {f"{key}function"}
            self._generated += [self._given[own] for own in sorted(recipe_keys) if own.startswith(key)]
            self._set(
                f"++{key}function", item if isinstance(item, str) else self._register(item, "reward", name), "reward"
            )
            # The term's other keys are new to Hydra, but a user who sets its weight should not need "++".
            self.overrides = [f"++{item}" if item.startswith(key) else item for item in self.overrides]

    def _earlier_terms(self) -> set[str]:
        """The reward's terms in the run that this one continues. They are all kept if only some are given again."""
        if not (override := self._given.get("continue_from")):
            return set()
        folder = OverridesParser.create().parse_override(override).value()
        return set(read_finished_run(str(folder)).config.reward.terms) if folder else set()

    def _register(self, function: Any, keyword: str, word: str) -> str:
        """Register a function for the job, and return its name in the config."""
        if keyword == "environment":
            if not (callable(function) or isinstance(function, Mapping)):
                raise UserError(f"environment= takes a class, not {excerpt(function)}. Each episode needs an instance.")
        elif isinstance(function, type) or not callable(function):
            remedy = "an instance of it" if isinstance(function, type) else "the function itself, without calling it"
            raise UserError(f"{keyword}= takes a function, not {excerpt(function)}. Give {remedy}.")
        name = given_name(keyword, word)
        self.functions[name] = function
        return name

    def _add_data(self, data: Any, eval_data: Any, *, evaluates: bool) -> None:
        if _is_preset("data", data) and not Path(data).exists():
            if "data" in self._values:
                raise UserError('data= and "data=..." set the same thing. Leave one of them out.')
            self._values["data"] = data
            self._generated.append(f"data={data}")
            data = None
        if evaluates and eval_data is None and not {"data.eval_fraction", "data.eval_path"} & self._given.keys():
            paths = {"data.eval_path": ("data", held_out_of(data, "data"))}
        else:
            data, held_out = splits_of(data)
            if eval_data is not None or "data.eval_path" in self._values:
                held_out = held_out_of(eval_data, "eval_data")
            paths = {"data.path": ("data", data), "data.eval_path": ("eval_data", held_out)}
        paths = {key: (keyword, rows) for key, (keyword, rows) in paths.items() if rows is not None}
        chosen = self._values.get("data")
        if chosen is None and ("data.path" in paths or (paths and evaluates)):
            self._generated.append("data=local")
        elif paths and chosen and "local" not in re.findall(r"\w+", chosen):
            raise UserError(
                f'"data={chosen}" does not read data= or eval_data=. Leave it out, or mix the two with '
                f'"data=[{chosen.strip("[]")},local]".'
            )
        for key, (keyword, rows) in paths.items():
            is_path = isinstance(rows, str | os.PathLike)
            self._set(key, os.fspath(rows) if is_path else store_rows(rows, keyword), keyword)


def _check_override(override: object) -> str:
    """An override or a recipe's file, unless it is something that only the command can take."""
    override = os.fspath(override) if isinstance(override, os.PathLike) else override
    if not isinstance(override, str):
        raise UserError(
            f'An override is text, such as "mode=dpo", not {excerpt(override)}. Write *overrides for a list of them, '
            "and data=rows for rows."
        )
    key = key_of(override)
    if override in ("-m", "--multirun") or key == "hydra.mode":
        raise UserError("A sweep is for the command. In Python, call preftune.train in a loop, each with its run_dir.")
    if key.startswith("-") or (key.startswith(("hydra.", "hydra/")) and key != "hydra.searchpath"):
        raise UserError(f'{excerpt(override)} is for the command. From Python, give overrides as "key=value".')
    if "=" not in override and not override.startswith("~") and not override.lower().endswith((".yaml", ".yml")):
        raise UserError(
            f'{excerpt(override)} is not an override. Write "key=value", and give a data file as data=PATH.'
        )
    if re.match(r"[\w.]+=[\w.-]+ +\+*[\w.]+=", override):
        raise UserError(f"{excerpt(override)} holds several overrides. Give each as an argument of its own.")
    return override


def _quoted(text: str) -> str:
    return QuotedString(escaped(text), Quote.single).with_quotes()


def _unique_name(word: str, taken: Collection[str]) -> str:
    return next(name for n in count(1) if (name := f"{word}_{n}" if n > 1 else word) not in taken)


def _is_preset(group: str, name: object) -> bool:
    return isinstance(name, str) and name in presets(group)


def _name_of(function: Any) -> str:
    """The name of a function, of the one in a partial, or of a callable object's class."""
    if isinstance(function, str):
        return _identifier(re.split("[:.]", function)[-1])
    inner = getattr(function, "func", function)
    return _identifier(getattr(inner, "__name__", type(inner).__name__))


def _identifier(name: str) -> str:
    """A name, reduced to the characters that one part of a config key may have."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", name.strip("<>")).lstrip("0123456789") or "function"

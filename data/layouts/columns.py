"""Finds the standard columns of a row, by their names or by the user's column map."""

import json
import re
import shlex
from dataclasses import asdict
from itertools import accumulate

from conf.schema import Columns
from data.errors import BadValue, excerpt
from data.layouts.prompts import PROMPT_COLUMNS, Cells
from data.layouts.values import as_structure
from data.reading.rows import column_name

ABSENT = "none"  # in a column map: no column has this meaning
_COMPLETION_NAMES = ("response", "conversation", "messages", "answer", "completion", "output", "reply")
_SYSTEM_NAMES = ("prompt", "message", "msg", "instruction", "instructions", "text", "content")
_WINNER_NAMES = [
    f"{how}_{what}"
    for how in ("preferred", "better", "winning")
    for what in ("response", "answer", "reply", "completion", "model")
]
# Aliases of the standard columns, tried in this order when the standard name is absent.
ALIASES = {
    "input": ("query",),
    "system": (
        *(f"{who}{gap}{what}" for who in ("system", "sys", "developer") for gap in ("_", "") for what in _SYSTEM_NAMES),
        "preamble",
    ),
    "history": ("chat_history", "conversation_history"),
    "tools": ("functions", "toolconfig", "tool_config", "available_tools", "tool_definitions", "function_definitions"),
    "completion": ("output", "response", "answer"),
    "label": ("tag", "kto_tag"),
    "messages": ("conversations", "conversation"),
    "responses": ("completions", "replies"),
    "scores": ("rewards", "score", "reward"),
    "response_a": tuple(name + end for name in _COMPLETION_NAMES for end in ("_a", "_1", "1")),
    "response_b": tuple(name + end for name in _COMPLETION_NAMES for end in ("_b", "_2", "2")),
    "winner": ("preferred", "better", "choice", "vote", *_WINNER_NAMES),
    "preference": ("overall_preference", "preference_strength"),
}
# Aliases that count only if another column is present: (standard name, alias, required column).
_CONDITIONAL_ALIASES = (
    ("input", "context", "instruction"),  # Dolly
    ("completion", "answers", "tools"),  # xLAM
    ("responses", "generations", "ratings"),  # distilabel
    ("scores", "ratings", "responses"),
)
_SIDES = [
    (f"{good}_{what}", f"{bad}_{what}")
    for good, bad in (("good", "bad"), ("better", "worse"), ("best", "worst"))
    for what in ("answer", "response", "reply")
]
EXTRA_COLUMN_NAMES = {actual for _, actual, _ in _CONDITIONAL_ALIASES if actual != "context"}.union(*_SIDES)
# These columns may hold something other than labels, so they are tried only if the mode needs a label.
LOOSE_LABELS = ("vote", "thumbs", "thumb", "feedback", "rating", "liked", "is_desirable")


def column_override(standard: str, actual: str) -> str:
    """The argument that maps a column, as it is typed in a shell."""
    if re.fullmatch(r"[a-z][a-z0-9_.]*", name := column_name(actual)):
        return f"data.columns.{standard}={name}"
    is_typable = actual.isprintable() and len(actual) < 80
    return shlex.quote(f"data.columns.{standard}={json.dumps(actual, ensure_ascii=False) if is_typable else 'NAME'}")


def column_paths(values: Cells) -> list[str]:
    """A row's column names, with the keys of dict cells as dotted paths."""
    parts = (
        [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name] for name, value in values.items()
    )
    return [name for names in parts for name in names]


def _at(value: object, path: str) -> object:
    for key in map(column_name, path.split(".")):
        entries = value.items() if isinstance(value, dict) else ()
        value = next((item for name, item in entries if column_name(name) == key), None)
    return value


class ColumnMap:
    """Finds the standard columns of a source's rows."""

    def __init__(self, columns: Columns, needs_label: bool, hidden: str | None = None) -> None:
        given = asdict(columns)
        self.absent = {standard for standard, actual in given.items() if actual == ABSENT}
        self.mapped = {standard: actual for standard, actual in given.items() if actual and actual != ABSENT}
        self._needs_label, self._hidden = needs_label, hidden and column_name(hidden)
        self._paths = [actual for actual in self.mapped.values() if "." in actual]
        self._names: dict[tuple[str, ...], dict[str, str]] = {}

    def flattened(self, values: Cells) -> Cells:
        """Replace each dict or list that a dotted path of the map reaches into by its items, such as `data.ask`.

        A key after a list is taken from each of the list's dicts, as in `replies.text`.
        """
        if self._hidden:
            values = {name: value for name, value in values.items() if column_name(name) != self._hidden}
        for path in self._paths:
            for step in accumulate(path.split(".")[:-1], lambda outer, key: f"{outer}.{key}"):
                names = {column_name(name): name for name in values}
                if column_name(path) in names or not (outer := names.get(column_name(step))):
                    continue
                whole = as_structure(values[outer])
                rest = path[len(step) + 1 :]
                if isinstance(whole, list) and not rest.partition(".")[0].isdigit():
                    taken = [_at(item, rest) for item in whole]
                    if any(item is not None for item in taken):
                        values = values | {path: taken}
                    break
                parts = dict(enumerate(whole)) if isinstance(whole, list) else whole
                if isinstance(parts, dict):
                    values = {name: value for name, value in values.items() if name != outer}
                    values |= {f"{outer}.{key}": part for key, part in parts.items()}
        return values

    def names(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Map each standard name to the row's actual column name."""
        if columns not in self._names:
            self._names[columns] = self._find(columns)
        return self._names[columns]

    def check_mapped(self, rows: list[Cells]) -> None:
        """Raise BadValue if the column map names a column that none of these rows has."""
        columns = list(dict.fromkeys(name for values in rows for name in values))
        for standard, actual in self.mapped.items():
            if column_name(actual) not in map(column_name, columns):
                lists = ((name, cell) for row in rows for name, cell in row.items() if isinstance(cell, list))
                holders = (name for name, cell in lists if any(_at(item, actual) is not None for item in cell))
                remedies = (f"Set {column_override(standard, f'{name}.{actual}')}" for name in holders)
                remedy = next(remedies, f"Correct columns.{standard}")
                raise BadValue(f"there is no column {actual!r} among {excerpt(columns, 200)}. {remedy}.")

    def _find(self, columns: tuple[str, ...]) -> dict[str, str]:
        names = {column_name(name): name for name in columns}
        if len(names) < len(columns):
            raise BadValue(f"two of the columns {excerpt(columns, 200)} have one name. Rename one.")
        mapped = {key: names[name] for key, actual in self.mapped.items() if (name := column_name(actual)) in names}
        names = {standard: name for standard, name in names.items() if name not in mapped.values()} | mapped
        aliases = ALIASES
        if self._needs_label and names.keys().isdisjoint(("response_a", *ALIASES["response_a"])):
            aliases = ALIASES | {"label": ALIASES["label"] + LOOSE_LABELS}
        if names.keys().isdisjoint(("chosen", "rejected", "completion", *ALIASES["completion"], "response_a")):
            for good, bad in _SIDES:
                if good in names and bad in names:
                    names["chosen"], names["rejected"] = names.pop(good), names.pop(bad)
                    break
        for standard, others in aliases.items():
            if standard not in names and (alias := next((other for other in others if other in names), None)):
                names[standard] = names.pop(alias)
        for standard, actual, other in _CONDITIONAL_ALIASES:
            if standard not in names and actual in names and other in names:
                names[standard] = names.pop(actual)
        ignored = self.absent | (self.mapped.keys() - mapped.keys())
        if named := self.mapped.keys() & PROMPT_COLUMNS:  # a mapped prompt column overrides all others
            ignored |= {*PROMPT_COLUMNS, "context"} - named - ({"input"} if "prompt" in named else set())
        if "preference" in self.mapped:
            ignored |= {"winner"} - self.mapped.keys()
        return {standard: actual for standard, actual in names.items() if standard not in ignored}

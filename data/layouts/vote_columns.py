"""Finds the unread columns that hold votes, by their names and by their values in a file's first rows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from data.layouts.prompts import Cells
from data.layouts.values import CARRIED, LABELS, as_structure, is_blank, vote_word

_WHOSE = r"((user|human|customer|annotator|reviewer|response|reply|answer|overall|quality|is|was|this|it)_?)*"
_AGAINST = re.compile(_WHOSE + r"(thumbs?_?down|downvoted?|disliked?)")
_THUMB = re.compile(
    _WHOSE + r"(thumbs?(_?up)?((_or)?_?down)?|(up|down)?voted?|(dis)?liked?|like(_or)?_dislike|up(_or)?_down"
    r"|feedback|reaction|helpful|desirable|approved|accepted)(_(type|value|label))?|(is|was)_(good|correct)"
)
_STARS = re.compile(_WHOSE + r"((star_|thumbs?_|feedback_)?rating|stars|(feedback|thumbs?|vote)_score)")
_MAYBE = re.compile(_WHOSE + r"(votes|score|reward)")
_FEEDBACK = re.compile(_WHOSE + r"(feedback|reaction)")
_COUNTED = re.compile(r"thumbs?_?(up|down)|(up|down)vote|(dis)?like")
_METADATA = re.compile(r"(meta_?)?data|meta|(extra_)?info|extras?|annotations?|attributes|properties|review")
_SCALE = re.compile(r"\(.*?\)|\[.*?\]|(\d+[ _]?(-|_|to)[ _]?|out[ _]of[ _]|/\s*)\d+\s*$")
_THUMB_WORDS = {"👍", "👎", "thumbsup", "thumbsdown", "upvote", "downvote"}
_MOST_STARS = 10


class Kind(Enum):
    """What a column holds. If a row has several votes, the one whose kind is listed first counts."""

    VOTES = auto()
    REMARKS = auto()  # votes, or free text
    RATINGS = auto()
    SIGNS = auto()  # only 1 and -1 so far, under a name that may also mean a count


class Vote(NamedTuple):
    column: str
    value: object
    kind: Kind
    is_inverse: bool  # a yes counts against the completion


class VoteColumns:
    def __init__(self, first_rows: list[Cells]) -> None:
        self._words: dict[str, set[str]] = defaultdict(set)
        self._objects = {column for row in first_rows for column, cell in row.items() if _is_object(cell)}
        self._meanings: dict[str, tuple[Kind, bool] | None] = {}
        for path, cell in (leaf for row in first_rows for leaf in _leaves(row)):
            self._words[path].add(vote_word(str(cell)[:40]))

    def may_hold(self, column: str, cell: object) -> bool:
        """Whether a column is to be searched for votes in each row."""
        return column in self._objects or _is_object(cell) or self.is_read(column)

    def is_read(self, column: str) -> bool:
        """Whether a column holds votes, directly or under a key of its dicts."""
        inner = (path for path in self._words if path.startswith(column + "."))
        return any(map(self._meaning, (column, *inner)))

    def votes(self, cells: Cells) -> list[Vote]:
        """The votes in these cells and inside their dicts, in order of priority."""
        found = (Vote(path, cell, *meaning) for path, cell in _leaves(cells) if (meaning := self._meaning(path)))
        return sorted(found, key=lambda vote: vote.kind.value)

    def _meaning(self, path: str) -> tuple[Kind, bool] | None:
        if path not in self._meanings:
            names, words = _names(path), self._words.get(path, set())
            kind = next(filter(None, (_kind(name, words) for name in names)), None)
            kind = kind or (None if words.isdisjoint(_THUMB_WORDS) or path.startswith(CARRIED) else Kind.REMARKS)
            self._meanings[path] = kind and (kind, any(map(_AGAINST.fullmatch, names)))
        return self._meanings[path]


def _names(path: str) -> list[str]:
    """The names to match a path by, without a scale or punctuation. `product.rating` does not count as `rating`."""
    *outer, name = ("_".join(re.findall(r"[^\W_]+", key)) for key in _SCALE.sub("", path.lower()).split("."))
    if not outer:
        return [name]
    is_metadata = _METADATA.fullmatch(outer[-1]) or _kind(outer[-1], set())
    return [f"{outer[-1]}_{name}", *([name] if is_metadata else [])]


def _kind(name: str, words: set[str]) -> Kind | None:
    most = max((float(word) for word in words if word.isdecimal()), default=0)
    if (most > 1 and _COUNTED.fullmatch(name)) or (most > _MOST_STARS and name == "stars"):
        return None
    if _THUMB.fullmatch(name):
        return Kind.REMARKS if _FEEDBACK.fullmatch(name) else Kind.VOTES
    if _STARS.fullmatch(name):
        return Kind.RATINGS
    are_signs = words and words <= LABELS.keys() and ("0" not in words or "-1" in words)
    return Kind.SIGNS if are_signs and _MAYBE.fullmatch(name) else None


def _is_object(cell: object) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, str) and cell.startswith("{"))


def _leaves(cells: Cells, outer: str = "") -> Iterator[tuple[str, object]]:
    """Yield each string, number and boolean with its dotted path."""
    for key, cell in cells.items():
        if _is_object(cell) and isinstance(inner := as_structure(cell), dict):
            yield from _leaves(inner, f"{outer}{key}.")
        elif not isinstance(cell, list) and not is_blank(cell):
            yield f"{outer}{key}", cell

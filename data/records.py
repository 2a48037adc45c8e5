"""A record is a row after its layout has been read, and before it is tokenized."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import comb
from typing import Any

import numpy as np

Message = dict[str, Any]  # role, content, and for an assistant perhaps tool_calls, reasoning and `weight: 0`
Turns = list[Message]
Content = str | Turns
# The token cache stores `completions` as "replies", and a run's digest covers that JSON. The fields that are not listed
# here are stored only if they are set, so that adding a field changes no digest.
_ALWAYS_STORED = ("prompt", "replies", "pairs", "scores", "label", "tools", "adaptable", "whole")


@dataclass
class Record:
    """One prompt with its completions: all text, or all messages."""

    prompt: Content
    completions: list[Any] = field(default_factory=list)  # each a Content, of the same kind as the prompt
    pairs: Sequence[tuple[int, int]] = field(default_factory=list)  # (chosen, rejected) positions in completions
    scores: list[float] | None = None  # one for each completion
    label: bool | None = None
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None  # chat template variables, which override data.template_options
    adaptable: bool = False  # rendered through the chat template if there is one, and as plain text otherwise
    whole: bool = False  # a whole conversation or document, all of which SFT trains
    is_excerpt: bool = False  # the prompt is the shared prefix of two documents, not a question

    def to_stored(self) -> dict[str, Any]:
        fields = {"replies" if name == "completions" else name: value for name, value in asdict(self).items()}
        return {name: value for name, value in fields.items() if value or name in _ALWAYS_STORED}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Record":
        return cls(**{"completions" if name == "replies" else name: value for name, value in stored.items()})

    @property
    def turns(self) -> Turns:
        """The prompt of a record that is known to hold messages."""
        assert not isinstance(self.prompt, str)
        return self.prompt

    @property
    def messages(self) -> Turns:
        """The messages of the prompt and of all completions."""
        return [message for turns in (self.turns, *self.completions) for message in turns]

    @property
    def target(self) -> int:
        """The index of the completion that SFT trains on: the first with the top score, or else the last chosen."""
        if self.scores:
            return self.scores.index(max(self.scores))
        return self.pairs[-1][0] if self.pairs else 0


class ScoredPairs(Sequence[tuple[int, int]]):
    """All (better, worse) pairs of completions with different scores, computed on demand because they are many."""

    def __init__(self, scores: list[float]) -> None:
        self.scores = scores

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """[pairs, 2]"""
        scores = np.asarray(self.scores)
        first, second = np.nonzero(np.triu(scores[:, None] != scores))
        is_better = scores[first] > scores[second]
        return np.stack([np.where(is_better, first, second), np.where(is_better, second, first)], 1)

    def __len__(self) -> int:
        return comb(len(self.scores), 2) - sum(comb(count, 2) for count in Counter(self.scores).values())

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return map(tuple, np.asarray(self).tolist())

    def __getitem__(self, at: Any) -> Any:
        return list(self)[at]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def pairs_by_score(scores: list[float]) -> Sequence[tuple[int, int]]:
    return ScoredPairs(scores)


def renumbered(pairs: Sequence[Sequence[int]]) -> tuple[list[int], list[tuple[int, int]]]:
    """The indices that the pairs use, in order of appearance, and the pairs as positions in that list."""
    position = {index: new for new, index in enumerate(dict.fromkeys(index for pair in pairs for index in pair))}
    return list(position), [(position[chosen], position[rejected]) for chosen, rejected in pairs]


def to_json(value: object) -> str:
    """JSON as a model reads it, with non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False, default=str)


def group_by_prompt(records: Iterable[Record]) -> list[Record]:
    """Merge the records that share a prompt, in first-seen order. A repeated completion keeps each score."""
    groups: dict[str, Record] = {}
    for record in records:
        empty = replace(record, completions=[], pairs=[], scores=None if record.scores is None else [])
        group = groups.setdefault(repr(record.prompt), empty)
        offset = len(group.completions)
        group.completions += record.completions
        group.pairs = [*group.pairs, *((chosen + offset, rejected + offset) for chosen, rejected in record.pairs)]
        if group.scores is not None:
            group.scores += record.scores or []
    return list(groups.values())


def jsonable(value: Any) -> Any:
    """A JSON-compatible copy of a value, with None for NaN and the infinities."""

    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.loads(json.dumps(value, default=plain, skipkeys=True), parse_constant=lambda name: None)

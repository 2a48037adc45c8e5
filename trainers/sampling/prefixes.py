"""The keys, values and recurrent states of finished turns, kept so that a next turn computes only its new tokens."""

from bisect import bisect, insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor

from data.tokens.tokenizer import shared_length
from trainers.memory.estimate import STATE_TOKENS
from trainers.sampling.kv_cache import Layers

_IDS = attrgetter("ids")


@dataclass(frozen=True, eq=False)
class Piece:
    """Keys and values of consecutive tokens, each [key heads, tokens, head size]. Prefixes share their pieces."""

    start: int
    stop: int
    layers: Layers


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: list[int] = field(default_factory=list)
    pieces: tuple[Piece, ...] = ()  # where two overlap, the later one holds
    states: dict[Any, Any] = field(default_factory=dict)  # of the recurrent layers, after the last token

    def extended(self, ids: list[int], layers: Layers, states: dict[Any, Any] | None = None) -> "Prefix":
        piece = Piece(len(self.ids), len(self.ids) + len(ids), layers)
        return Prefix(self.ids + ids, (*self.pieces, piece) if ids else self.pieces, states or {})

    def cropped(self, length: int) -> "Prefix":
        if length == len(self.ids):
            return self
        if self.states:  # a recurrent state cannot go back
            return Prefix()
        return Prefix(self.ids[:length], tuple(piece for piece in self.pieces if piece.start < length))

    def parts(self, layer: int) -> Iterator[tuple[slice, list[Tensor]]]:
        """A layer's keys and values, with the positions that they hold."""
        for piece in self.pieces:
            stop = min(piece.stop, len(self.ids))
            yield slice(piece.start, stop), [part[:, : stop - piece.start] for part in piece.layers[layer]]


class Prefixes:
    """Holds at most `limit` tokens, and forgets the oldest prefix first. It is valid for one set of weights."""

    def __init__(self, limit: int) -> None:
        self.limit, self.tokens = limit, 0
        self._sorted, self._by_age, self._users = list[Prefix](), deque[Prefix](), Counter[Piece]()

    def longest(self, prompt: list[int]) -> Prefix:
        """The longest known prefix of a prompt. It never has the last token, whose logits are needed."""
        ids = prompt[:-1]
        at = bisect(self._sorted, ids, key=_IDS)
        found = (near.cropped(shared_length(near.ids, ids)) for near in self._sorted[max(at - 1, 0) : at + 1])
        return max(found, key=lambda prefix: len(prefix.ids), default=Prefix())

    def add(self, prefix: Prefix) -> None:
        insort(self._sorted, prefix, key=_IDS)
        self._by_age.append(prefix)
        self.tokens += self._unshared_tokens(prefix)
        self._users.update(prefix.pieces)
        while self.tokens > self.limit:
            self._sorted.remove(oldest := self._by_age.popleft())
            self._users -= Counter(oldest.pieces)
            self.tokens -= self._unshared_tokens(oldest)

    def _unshared_tokens(self, prefix: Prefix) -> int:
        own = sum(piece.stop - piece.start for piece in prefix.pieces if piece not in self._users)
        return own + STATE_TOKENS * bool(prefix.states)

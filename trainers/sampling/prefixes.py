"""The keys, values and recurrent states of earlier turns, kept so that a next turn computes only its new tokens."""

from bisect import bisect, insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor

from data.tokens.tokenizer import shared_length
from trainers.sampling.kv_cache import Layers

_IDS = attrgetter("ids")


@dataclass(frozen=True, eq=False)
class Piece:
    """Keys and values of consecutive tokens, each [key heads, tokens, head size]. Prefixes share their pieces."""

    start: int
    stop: int
    layers: Layers = field(default_factory=list)
    states: dict[Any, Any] = field(default_factory=dict)  # of the recurrent layers, after the last token


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: list[int] = field(default_factory=list)
    pieces: tuple[Piece, ...] = ()

    def extended(self, ids: list[int], *contents: Any) -> "Prefix":
        """With one more piece. Without `contents`, a forward pass has yet to fill it."""
        return Prefix(self.ids + ids, (*self.pieces, Piece(len(self.ids), len(self.ids) + len(ids), *contents)))

    def cropped(self, length: int, *, whole_pieces: bool = False) -> "Prefix":
        pieces = tuple(piece for piece in self.pieces if (piece.stop - 1 if whole_pieces else piece.start) < length)
        return Prefix(self.ids[: min(length, pieces[-1].stop)], pieces) if pieces else Prefix()

    def parts(self, layer: int, start: int = 0) -> Iterator[tuple[slice, list[Tensor]]]:
        """A layer's keys and values from `start` on, in order, with their positions counted from there."""
        stops = [*(piece.start for piece in self.pieces[1:]), len(self.ids)]  # a cropped piece ends at the next
        for piece, stop in zip(self.pieces, stops, strict=False):
            if (first := max(start, piece.start)) < stop:
                own = slice(first - piece.start, stop - piece.start)
                yield slice(first - start, stop - start), [part[:, own] for part in piece.layers[layer]]


class Prefixes:
    """Holds at most `limit` tokens, and forgets the oldest prefix first. It is valid for one set of weights.

    `state_tokens` is what a piece's recurrent states count as, or 0 for a model that has none.
    """

    def __init__(self, limit: int, state_tokens: int = 0) -> None:
        self.limit, self.state_tokens, self.tokens = limit, state_tokens, 0
        self._sorted, self._by_age, self._users = list[Prefix](), deque[Prefix](), Counter[Piece]()

    def longest(self, ids: list[int]) -> tuple[Prefix, int]:
        """The longest usable prefix of these tokens, and how many of them have been seen.

        The two differ for a recurrent model, whose state is known only at the end of a piece.
        """
        at = bisect(self._sorted, ids, key=_IDS)
        shared = {near: shared_length(near.ids, ids) for near in self._sorted[max(at - 1, 0) : at + 1]}
        found = (near.cropped(length, whole_pieces=self.state_tokens > 0) for near, length in shared.items())
        return max(found, key=lambda prefix: len(prefix.ids), default=Prefix()), max(shared.values(), default=0)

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
        return sum(piece.stop - piece.start + self.state_tokens for piece in prefix.pieces if piece not in self._users)

"""Token sequences as a prefix forest, in which a shared prefix is stored once.

All tokens lie in one packed row. A segment is a run of indices in that row that continues from a parent token, or is a
root. A token attends to its ancestors and to the earlier tokens of its segment, and its position id is its depth.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from data.tokens.tokenizer import shared_length


@dataclass(frozen=True)
class Segment:
    path: np.ndarray  # the row indices of the segment's ancestors, root first, and then of its own tokens
    depth: int  # the number of ancestors

    @property
    def start(self) -> int:
        return int(self.path[self.depth])

    @property
    def length(self) -> int:
        return len(self.path) - self.depth

    @property
    def last(self) -> int:
        return int(self.path[-1])

    @property
    def parent(self) -> int | None:
        """The row index of the token that the segment continues from."""
        return int(self.path[self.depth - 1]) if self.depth else None


@dataclass(frozen=True)
class Forest:
    segments: list[Segment]  # in row order, so a parent comes before its children

    @property
    def size(self) -> int:
        return self.segments[-1].last + 1 if self.segments else 0

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(segment.depth, len(segment.path)) for segment in self.segments])

    def sequences(self, row: list[int]) -> list[list[int]]:
        """The tokens on each segment's path."""
        return [[row[at] for at in segment.path.tolist()] for segment in self.segments]

    def padded_to(self, size: int) -> "Forest":
        """The padding is a root that nothing reads."""
        return Forest([*self.segments, Segment(np.arange(self.size, size), 0)]) if size > self.size else self

    def cut_after(self, indices: Iterable[int]) -> "Forest":
        """The same forest with its segments split, so that a segment ends at each of these row indices."""
        ends, pieces = np.zeros(self.size, dtype=bool), []
        ends[list(indices)] = True
        for segment in self.segments:
            inner = np.flatnonzero(ends[segment.start : segment.last]) + segment.depth + 1
            depths = [segment.depth, *inner.tolist(), len(segment.path)]
            pieces += [Segment(segment.path[:stop], depth) for depth, stop in pairwise(depths)]
        return Forest(pieces)

    def cut_at_branches(self) -> "Forest":
        """The same forest with its segments split, so that every parent token is the last of its segment."""
        return self.cut_after(segment.parent for segment in self.segments if segment.parent is not None)


def build_forest(sequences: Sequence[list[int]]) -> tuple[Forest, list[int], list[np.ndarray]]:
    """Return the forest of these sequences, its packed row, and the row indices of each sequence's tokens.

    In sorted order, a sequence shares its longest prefix with the previous sequence, and the rest becomes one segment.
    So there are never more segments than sequences.
    """
    segments, row, paths = [], list[int](), {}
    previous, path = list[int](), np.arange(0)
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        depth = shared_length(previous, sequence)
        if depth < len(sequence):
            path = np.concatenate([path[:depth], np.arange(len(row), len(row) + len(sequence) - depth)])
            segments.append(Segment(path, depth))
            row += sequence[depth:]
        previous, paths[number] = sequence, path
    return Forest(segments), row, [paths[number] for number in range(len(sequences))]

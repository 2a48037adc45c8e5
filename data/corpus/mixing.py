"""Choosing rows: a mix of several datasets, each dataset's share of a limit, and a seeded sample of a stream."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import TypeVar

import datasets

T = TypeVar("T")


def mix(parts: list[datasets.Dataset], probabilities: list[float] | None, seed: int, stopping: str) -> datasets.Dataset:
    if probabilities is None:
        return datasets.concatenate_datasets(parts)
    return datasets.interleave_datasets(parts, probabilities, seed=seed, stopping_strategy=stopping)


def fair_shares(sizes: list[int], total: int | None) -> list[int]:
    """Divide `total` rows equally among parts of these sizes. Larger parts make up for parts that are too small."""
    shares, left = list(sizes), sum(sizes) if total is None else total
    for done, at in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[at] = min(sizes[at], left // (len(sizes) - done))
        left -= shares[at]
    return shares


def in_random_order(
    read: Callable[[], Iterable[T]], seed: int, limit: int, share: float = 1.0, held: Callable[[T], T] | None = None
) -> Iterator[T]:
    """Yield the items of `read` in a seeded random order, holding only the start of that order in memory.

    The caller wants `limit` items and can use about `share` of those it gets. One pass usually finds enough, and each
    further pass finds four times as many. If there are at most `limit` items, they keep their order.
    `held` gives the smaller form in which an item waits.
    """
    size, done = int(1.5 * limit / share) + 100, (-1.0, -1)
    while True:
        random = Random(seed)  # this generator is stable across Python versions
        heap: list[tuple[float, int, T]] = []  # with negated keys, so that the latest in the order comes off first
        for at, item in enumerate(read()):
            key = random.random(), at
            if key > done and (len(heap) < size or key[0] < -heap[0][0]):
                add = heapq.heappush if len(heap) < size else heapq.heapreplace
                add(heap, (-key[0], -at, held(item) if held else item))
        found = [((-value, -at), item) for value, at, item in sorted(heap, reverse=True)]
        if done[1] < 0 and len(found) <= limit:
            found.sort(key=lambda pair: pair[0][1])
        yield from (item for _, item in found)
        if len(found) < size:
            return
        size, done = 4 * size, found[-1][0]

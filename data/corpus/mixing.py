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
    """How many rows each part gives to `total`: equally many, and larger parts make up for smaller."""
    shares, left = list(sizes), sum(sizes) if total is None else total
    for done, at in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[at] = min(sizes[at], left // (len(sizes) - done))
        left -= shares[at]
    return shares


def in_random_order(read: Callable[[], Iterable[T]], seed: int, limit: int, share: float = 1.0) -> Iterator[T]:
    """Yield all that `read` gives, to a caller who wants `limit` items and can use about `share` of them.

    One pass usually finds enough, and each further pass finds four times as many. If there are no more than `limit`,
    they keep their order.
    """
    size, done = int(1.5 * limit / share) + 100, (-1.0, -1)
    while True:
        random = Random(seed)  # its stream is the same in every version of Python
        drawn = (((random.random(), at), item) for at, item in enumerate(read()))
        found = heapq.nsmallest(size, (pair for pair in drawn if pair[0] > done))
        if done[1] < 0 and len(found) <= limit:
            found.sort(key=lambda pair: pair[0][1])
        yield from (item for _, item in found)
        if len(found) < size:
            return
        size, done = 4 * size, found[-1][0]

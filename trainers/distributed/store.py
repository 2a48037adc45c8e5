"""The launch's key-value store, through which any thread can reach the other ranks without a collective."""

import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
R = TypeVar("R")

# Rank 0 may spend hours on a large dataset while the others wait. failures.py notices a lost node much sooner.
WAIT_FOR_RANKS = timedelta(hours=6)


def connect() -> dist.Store:
    """A new connection. Threads that share one wait for each other's calls."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=5), wait_for_workers=False)
    store.set_timeout(WAIT_FOR_RANKS)  # it applies to each read, which a short stall of the network must not fail
    return store


_reducing_store: Callable[[], Any] = cache(connect)  # torch's stubs omit that a value may be bytes


def reduce_on_main(key: str, item: T, reduce: Callable[[list[T]], R]) -> R:
    """Call `reduce` on rank 0 with every rank's item, and return its result on all. `key` must be new.

    A background thread uses this, since its collectives would mix with those of the steps. A gloo group of its own
    would fail on clusters whose host names do not resolve to the network that joins them, where NCCL works.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return reduce([item])
    store, keys = _reducing_store(), [f"{key}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], pickle.dumps(item))
    if dist.get_rank() == 0:
        items = [pickle.loads(store.get(own)) for own in keys]
        for own in keys:
            store.delete_key(own)
        store.set(key, pickle.dumps(reduce(items)))
    return pickle.loads(store.get(key))

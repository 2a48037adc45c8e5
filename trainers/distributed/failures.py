"""Ends all ranks when one fails or a node is lost, and lets them leave a user function first.

A launcher only ends the ranks on its own machine, and a rank that waits in a collective may never notice that a peer
is gone. So a failing rank posts its error to the launch's key-value store, which every rank watches. A node that is
killed or cut off can post nothing, so each node also has a heartbeat there: a counter that all its ranks raise.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count

import torch.distributed as dist

from data.errors import UserError, excerpt
from trainers.distributed.store import connect

_key = "preftune/failure"
_calls = count(1)
_GRACE_SECONDS = 10  # for a rank to exit by itself and record the cause
_TIMEOUT_VARIABLE, _TIMEOUT_SECONDS, _MIN_TIMEOUT_SECONDS = "PREFTUNE_NODE_TIMEOUT", 60, 5
_cached_store = cache(connect)
_heartbeats: list[bytes] = []  # each node's, as last read
_store_closed = threading.Event()


class SharedCall:
    """A call of user code on every rank, which any rank can abort.

    It communicates through the store, because a collective could pair with one that the user code is waiting in.
    """

    def __init__(self) -> None:
        self.store, number = _cached_store(), next(_calls)
        self._all_left, self._abort_key = number * dist.get_world_size(), f"{_key}/aborted/{number}"

    def abort(self, signal_number: int) -> None:
        """Tell every rank to leave the call. `signal_number` is the signal that caused this, or 0 for an error."""
        self.store.set(self._abort_key, str(signal_number))

    def abort_signal(self) -> int | None:
        """The number that a rank passed to `abort`, or None if no rank has aborted."""
        return int(self.store.get(self._abort_key)) if self.store.check([self._abort_key]) else None

    def leave(self) -> None:
        self.store.add(f"{_key}/left", 1)

    def all_leave_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.store.add(f"{_key}/left", 0) < self._all_left:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def post_failure(cause: str) -> None:
    """Tell the other ranks why this rank is exiting, if the store is still reachable."""
    if dist.is_initialized():
        with suppress(RuntimeError):
            connect().set(_key, cause.encode(errors="replace").decode())


def watch_for_failures(launch_id: str) -> None:
    """Start a thread that keeps up the heartbeats, and ends this process when another rank has posted a failure.

    `launch_id` is the same on all ranks, and new after a restart, since the launcher keeps its store.
    """
    global _key
    _key, store, done = f"preftune/failure/{launch_id}", connect(), threading.Event()
    nodes = [f"{_key}/heartbeat/{node}" for node in range(int(os.environ.get("GROUP_WORLD_SIZE", 1)))]
    _heartbeats[:] = [b"%d" % store.add(node, 0) for node in nodes]

    def watch() -> None:
        with suppress(RuntimeError):  # the store is gone, so the heartbeats stop
            while not store.check([_key]):
                store.add(nodes[int(os.environ.get("GROUP_RANK", 0))], 1)
                _heartbeats[:] = store.multi_get(nodes)
                if done.wait(1):
                    return
            cause = store.get(_key).decode()
            if not done.wait(_GRACE_SECONDS):
                _leave(f"another rank has failed: {cause}")
        _store_closed.set()

    def stop() -> None:
        done.set()
        thread.join(5)  # Python aborts if it shuts down while the thread is inside the store

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    atexit.register(stop)


@contextmanager
def requiring_heartbeats() -> Iterator[None]:
    """Within the block, end this process when a node's heartbeat stops. All ranks must leave the block together.

    This takes a thread of its own, since a call to the store never returns once the network is cut.
    """
    if not _heartbeats:  # a single process
        yield
        return
    timeout, done = _node_timeout(), threading.Event()

    def watch() -> None:
        last, silent = list(_heartbeats), [0] * len(_heartbeats)
        while not done.wait(1):  # it counts its own ticks, so that a pause of this process is not held against others
            for node, beats in enumerate(list(_heartbeats)):
                last[node], silent[node] = beats, silent[node] + 1 if beats == last[node] else 0
            # Ctrl-Z suspends only the launcher, which holds the store. A lone node's ranks can go on until it is back.
            if max(silent) >= timeout and (len(silent) > 1 or _store_closed.is_set()):
                node = 0 if min(silent) > timeout // 2 else silent.index(max(silent))  # node 0 holds the store
                _leave(
                    f"node {node} has not answered for {timeout} seconds. Once all nodes are up and connected, repeat "
                    f"the command to resume. If it was only busy, raise {_TIMEOUT_VARIABLE} on every node."
                )

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _node_timeout() -> int:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_TIMEOUT_SECONDS)
    if not text.isdecimal() or int(text) < _MIN_TIMEOUT_SECONDS:
        raise UserError(
            f"{_TIMEOUT_VARIABLE} is {excerpt(text)}. Set it to a whole number of seconds, "
            f"at least {_MIN_TIMEOUT_SECONDS}."
        )
    return int(text)


def _leave(cause: str) -> None:
    with suppress(OSError):  # the output may have gone with the network
        print(f"Leaving, as {cause}", file=sys.stderr, flush=True)
    os._exit(1)

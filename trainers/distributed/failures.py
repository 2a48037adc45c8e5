"""Ends all ranks when one fails, and lets them leave a user function first.

A launcher only ends the ranks on its own machine, and a rank that waits in a collective may never notice that a peer
is gone. So a failing rank posts its error to the launch's key-value store, which every rank watches.
"""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import count

import torch.distributed as dist

_KEY = f"preftune/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
_calls = count(1)
_GRACE_SECONDS = 10  # for a rank to exit by itself and record the cause
_STORE_LOST_SECONDS = 300  # long, since the store also closes when the first machine finishes before the others


def _store() -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, timeout=timedelta(seconds=5), wait_for_workers=False)


_cached_store = cache(_store)


class SharedCall:
    """A call of user code on every rank, which any rank can abort.

    It communicates through the store, because a collective could pair with one that the user code is waiting in.
    """

    def __init__(self) -> None:
        self.store, number = _cached_store(), next(_calls)
        self._all_left, self._abort_key = number * dist.get_world_size(), f"{_KEY}/aborted/{number}"

    def abort(self, signal_number: int) -> None:
        """Tell every rank to leave the call. `signal_number` is the signal that caused this, or 0 for an error."""
        self.store.set(self._abort_key, str(signal_number))

    def abort_signal(self) -> int | None:
        """The number that a rank passed to `abort`, or None if no rank has aborted."""
        return int(self.store.get(self._abort_key)) if self.store.check([self._abort_key]) else None

    def leave(self) -> None:
        self.store.add(f"{_KEY}/left", 1)

    def all_leave_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.store.add(f"{_KEY}/left", 0) < self._all_left:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def post_failure(cause: str) -> None:
    """Tell the other ranks why this rank is exiting, if the store is still reachable."""
    if dist.is_initialized():
        with suppress(RuntimeError):
            _store().set(_KEY, cause.encode(errors="replace").decode())


def watch_for_failures() -> None:
    """Start a thread that ends this process when another rank has posted a failure, or the store is gone."""
    store, done = _store(), threading.Event()

    def watch() -> None:
        try:
            while not store.check([_KEY]):
                if done.wait(2):
                    return
            cause, delay = store.get(_KEY).decode(), _GRACE_SECONDS
        except RuntimeError:
            cause, delay = "the first machine's launcher is gone", _STORE_LOST_SECONDS
        if not done.wait(delay):
            print(f"Leaving, as another rank has failed: {cause}", file=sys.stderr, flush=True)
            os._exit(1)

    def stop() -> None:
        done.set()
        thread.join(5)  # Python aborts if it shuts down while the thread is inside the store

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    atexit.register(stop)

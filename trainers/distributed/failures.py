"""Ends all ranks when one fails, and gets them out of a user's function first.

A launcher ends the ranks of its own machine only, and a rank that waits in a collective may never notice
that a peer is gone. So a failing rank posts its cause in the launch's key-value store, which all watch.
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
_GRACE_SECONDS = 10  # for a rank to end by itself, and record why
_LOST_SECONDS = 300  # the store also goes when the first machine finishes a little before the others


def _store() -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, timeout=timedelta(seconds=5), wait_for_workers=False)


_lasting_store = cache(_store)


class SharedCall:
    """A call of a user's code on every rank, which any of them can tell the others to give up.

    It speaks through the store, as a collective could meet one that the user's code is waiting in.
    """

    def __init__(self) -> None:
        self.store, number = _lasting_store(), next(_calls)
        self._all_left, self._given_up = number * dist.get_world_size(), f"{_KEY}/given-up/{number}"

    def give_up(self, signal_number: int) -> None:
        """Tell every rank to leave the call, because of this signal or, with 0, of an error."""
        self.store.set(self._given_up, str(signal_number))

    def given_up(self) -> int | None:
        """What some rank has given to `give_up`, if any has."""
        return int(self.store.get(self._given_up)) if self.store.check([self._given_up]) else None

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
    """Tell the other ranks why this one is ending, if the store can still be reached."""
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
            cause, patience = store.get(_KEY).decode(), _GRACE_SECONDS
        except RuntimeError:
            cause, patience = "the first machine's launcher is gone", _LOST_SECONDS
        if not done.wait(patience):
            print(f"Leaving, as another rank has failed: {cause}", file=sys.stderr, flush=True)
            os._exit(1)

    def stop() -> None:
        done.set()
        thread.join(5)  # Python aborts if it shuts down while the thread is inside the store

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    atexit.register(stop)

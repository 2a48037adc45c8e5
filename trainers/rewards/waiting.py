"""Waiting for coroutines from plain code, whether or not the caller's thread runs an event loop."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import cache
from typing import TypeVar

T = TypeVar("T")


async def all_of(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await them together. The first failure is raised once all have ended, so that no paid work is thrown away."""
    results = []
    for outcome in await asyncio.gather(*awaitables, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


def wait_for(*awaitables: Awaitable[T]) -> list[T]:
    """Run them together and return their results. A signal that interrupts the wait cancels them."""
    if not awaitables:
        return []
    future = asyncio.run_coroutine_threadsafe(all_of(awaitables), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A process's one loop for rewards, in a thread. It lasts, as clients and locks belong to their first loop."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's; whoever awaits the task gets it too
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop

"""Waiting for coroutines from plain code, whether or not the caller's thread runs an event loop."""

import asyncio
import os
from collections.abc import Awaitable, Iterable
from functools import cache
from typing import TypeVar

from trainers.runtime.event_loop import start_portal

T = TypeVar("T")

# One loop for the life of each process, because a reward's clients and locks are bound to their first loop.
_portal = cache(lambda pid: start_portal("rewards"))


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
    future = _portal(os.getpid()).start_task_soon(all_of, awaitables)
    try:
        return future.result()
    finally:
        future.cancel()

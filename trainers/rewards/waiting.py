"""Runs coroutines from synchronous code, whether or not the calling thread has a running event loop."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from trainers.runtime.event_loop import user_loop

T = TypeVar("T")


async def gather_all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all concurrently. The first error is raised only after all have ended, so no paid request is wasted."""
    return _results(await _outcomes(awaitables))


def wait_for(*awaitables: Awaitable[T]) -> list[T]:
    """Run the awaitables concurrently and return their results. A signal that interrupts the wait cancels them."""
    if not awaitables:
        return []
    future = user_loop().portal.start_task_soon(_outcomes, awaitables)
    try:
        return _results(future.result())  # raised here, since a SystemExit in the portal would close it
    finally:
        future.cancel()


async def _outcomes(awaitables: Iterable[Awaitable[T]]) -> list[T | BaseException]:
    return await asyncio.gather(*awaitables, return_exceptions=True)


def _results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes

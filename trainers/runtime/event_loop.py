"""An event loop in a background thread, which synchronous code reaches through an anyio portal, and ways to await."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

T = TypeVar("T")
# Only Windows has the first. The second could not start a subprocess there.
_SystemLoop: Any = getattr(asyncio, "ProactorEventLoop", asyncio.SelectorEventLoop)


class _Loop(_SystemLoop):
    def run_forever(self) -> None:
        """Keep running when a task calls sys.exit(). The code that awaits the task still gets the exception."""
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                return super().run_forever()


def start_portal(name: str) -> BlockingPortal:
    """Start an event loop in a daemon thread. It runs until the portal is stopped or the process exits."""
    started: Future[BlockingPortal] = Future()

    # anyio's start_blocking_portal joins its thread on exit, so a stuck coroutine would keep the process alive.
    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    options = {"backend_options": {"loop_factory": _Loop}}
    threading.Thread(target=anyio.run, args=(serve,), kwargs=options, name=name, daemon=True).start()
    return started.result()


def settle(
    future: Future[T],
    job: Callable[[], T],
    wrap: Callable[[BaseException], BaseException] = lambda error: error,
    caught: tuple[type[BaseException], ...] = (BaseException,),
) -> None:
    """Unless the future is cancelled, run the job, and give the future its result or its wrapped error."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except caught as error:
            future.set_exception(wrap(error))


class _DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The process would wait for the usual executor's threads before it exits."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        threading.Thread(target=settle, args=(future, partial(function, *args, **kwargs)), daemon=True).start()
        return future


class UserLoop(NamedTuple):
    portal: BlockingPortal
    loop: asyncio.AbstractEventLoop
    thread: int


def user_loop() -> UserLoop:
    """The loop of rewards and tools. A process has one, because their clients and locks are bound to their first."""
    return _user_loop(os.getpid())


def replace_user_loop(stuck: UserLoop) -> None:
    if stuck is user_loop():
        _user_loop.cache_clear()


@cache
def _user_loop(process: int) -> UserLoop:
    portal = start_portal("user code")
    loop = portal.call(asyncio.get_running_loop)
    loop.set_default_executor(_DaemonThreads())
    return UserLoop(portal, loop, portal.call(threading.get_ident))


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all concurrently. The first error cancels the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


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

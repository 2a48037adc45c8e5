"""Calls the user's tools, environments and agents, such that one which raises or hangs cannot take the run with it.

Plain functions run in daemon threads. Coroutines run on the event loop of the user's code, which is not the episodes'.
"""

import asyncio
import ctypes
import inspect
import queue
import re
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from data.errors import first_line
from trainers.runtime.event_loop import UserLoop, replace_user_loop, settle, user_loop

Job = Callable[[], Any]
SecondsLeft = Callable[[], float]
_NEEDS_MAIN_THREAD = re.compile("only works in main thread|can only be used in that same thread")  # signal, sqlite3
_PING_SECONDS = 1.0
_QUEUE_FACTOR = 10  # a coroutine may wait this many timeouts for others that block the loop


class Raised(Exception):
    """The user's code has raised an error, which may even be SystemExit. `text` is its message, and `kind` its type."""

    def __init__(self, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if len(frames) > 1 else ""
        self.text = self.kind = type(error).__name__
        with suppress(Exception):  # as for a number with too many digits
            self.text = str(error)
        super().__init__(f"{self.kind}{place}: {first_line(Exception(self.text or 'no message'))}")


class TimedOut(Exception):
    pass


class Worker:
    """A daemon thread that does its jobs in order."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[Job | None]()
        self.thread = threading.Thread(target=self._work, name="tool", daemon=True)
        self.thread.start()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()


class Runner:
    """`on_main_thread` takes a job for the main thread."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.on_main_thread: Callable[[Job], None] | None = None
        self._need_main_thread: set[str] = set()
        self._unblocked = 0  # how often a coroutine has had to be interrupted

    async def call(self, name: str, job: Job, worker: Worker | None = None, left: SecondsLeft | None = None) -> Any:
        """The job's result, awaited if need be. Raises Raised or TimedOut. `left` replaces the usual timeout.

        A function that fails outside the main thread runs there from then on, where no timeout can end it.
        """
        if name in self._need_main_thread and self.on_main_thread:
            outcome = Future[Any]()
            self.on_main_thread(partial(settle, outcome, job, Raised, (Exception, SystemExit)))
            result = await asyncio.wrap_future(outcome)
        else:
            try:
                result = await self._in_thread(job, worker, left or seconds_left(self.timeout))
            except Raised as raised:
                if left or not self.on_main_thread or not _NEEDS_MAIN_THREAD.search(str(raised)):
                    raise
                self._need_main_thread.add(name)
                return await self.call(name, job)
        return await self._on_user_loop(result, left) if inspect.isawaitable(result) else result

    async def _in_thread(self, job: Job, worker: Worker | None, left: SecondsLeft) -> Any:
        own, outcome = worker or Worker(), Future[Any]()
        own.submit(partial(settle, outcome, job, Raised))
        if not worker:
            own.close()
        try:
            return await _within(outcome, left)
        finally:
            if outcome.running():
                _interrupt(own.thread.ident)

    async def _on_user_loop(self, pending: Awaitable[Any], left: SecondsLeft | None) -> Any:
        """The timeout counts from the coroutine's start. If another has blocked the loop for good, this one moves."""
        outcome, in_queue = Future[Any](), seconds_left(_QUEUE_FACTOR * self.timeout)
        claim, started = threading.Lock(), Future[object]()
        started.set_running_or_notify_cancel()

        async def run() -> None:
            if claim.acquire(blocking=False) and outcome.set_running_or_notify_cancel():
                started.set_result(asyncio.current_task())
                try:
                    outcome.set_result(await pending)
                except BaseException as error:
                    outcome.set_exception(Raised(error))

        loop, has_started = user_loop(), asyncio.wrap_future(started)
        task = asyncio.run_coroutine_threadsafe(run(), loop.loop)
        try:
            while not (await asyncio.wait([has_started], timeout=_PING_SECONDS))[0]:
                if loop is not user_loop():
                    task = asyncio.run_coroutine_threadsafe(run(), (loop := user_loop()).loop)
                elif in_queue() < -_QUEUE_FACTOR * _PING_SECONDS:
                    await self._unblock(loop)
                    raise TimedOut
            return await self._unless_blocked(outcome, left or seconds_left(self.timeout), loop, started.result())
        finally:
            task.cancel()

    async def _unless_blocked(self, outcome: Future[Any], left: SecondsLeft, loop: UserLoop, own: object) -> Any:
        """Time does not run out for a task while another blocks the loop. That one is ended by its own timeout."""
        blamed, unblocked, extension = {own}, self._unblocked, seconds_left(0)
        while True:
            with suppress(TimedOut):
                return await _within(outcome, lambda: max(left(), extension()))  # noqa: B023
            blocker = None if await _responds(loop) else asyncio.current_task(loop.loop)
            if loop is not user_loop() or (blocker is None and unblocked == self._unblocked):
                raise TimedOut
            if blocker in blamed:  # it may also be a task that this one has started
                await self._unblock(loop)
                raise TimedOut
            blamed |= {blocker} - {None}
            unblocked, extension = self._unblocked, seconds_left(self.timeout + 2 * _PING_SECONDS)

    async def _unblock(self, loop: UserLoop) -> None:
        """Interrupt the coroutine that never yields, or else leave its loop behind."""
        self._unblocked += 1
        _interrupt(loop.thread)
        if not await _responds(loop):
            replace_user_loop(loop)


def seconds_left(seconds: float) -> SecondsLeft:
    deadline = time.monotonic() + seconds
    return lambda: deadline - time.monotonic()


async def _within(outcome: Future[Any], left: SecondsLeft) -> Any:
    waiting = asyncio.wrap_future(outcome)
    try:
        while not outcome.done():
            if (seconds := left()) <= 0:
                raise TimedOut
            await asyncio.wait([waiting], timeout=seconds)
        return await waiting
    finally:
        waiting.cancel()


def _interrupt(thread: int | None) -> None:
    """Raise SystemExit in a thread. An endless Python loop would otherwise take the GIL from every later step."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread or 0), ctypes.py_object(SystemExit))


async def _responds(loop: UserLoop) -> bool:
    ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop.loop))
    return bool((await asyncio.wait([ping], timeout=_PING_SECONDS))[0])

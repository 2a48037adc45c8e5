"""An event loop in a background thread, which synchronous code reaches through an anyio portal."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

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

"""The rule that no tracker can block or end a run: each is called on a thread of its own, and its errors only warn."""

import logging
import re
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from data.errors import first_line
from pipeline.trackers.tracker import TrackedRun, Tracker

log = logging.getLogger("preftune")

Call = Callable[[Tracker], None]


class Courier:
    """Makes a tracker's calls in order. One that fails is counted, and a tracker that cannot start gets no more."""

    def __init__(self, name: str, tracker: Tracker, run: TrackedRun) -> None:
        self.name, self._tracker = name, tracker
        self._calls: SimpleQueue[tuple[str, Call]] = SimpleQueue()
        self._answered = threading.Event()  # the start has worked or failed
        self._is_open = True
        self._failures = 0
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._work, args=(run,), name=f"preftune-{name}", daemon=True)
        self._thread.start()

    def wait_for_start(self, deadline: float) -> None:
        if not self._answered.wait(deadline - time.monotonic()):
            log.warning(f"{self.name} has not answered yet. The run goes on, and its metrics follow once it does.")

    def send(self, what: str, call: Call) -> None:
        """Queue a call, and return at once. `what` completes "could not"."""
        if self._is_open:
            self._calls.put((what, call))

    def send_last(self, status: str) -> None:
        self.send("finish", lambda tracker: tracker.finish(status))

    def wait_for_end(self, since: float, seconds: float) -> None:
        """Wait until `seconds` after `since`, or after the start of a call that was open by then. Drop the rest."""
        try:
            self._thread.join(min(since, self._busy_since or since) + seconds - time.monotonic())
        finally:
            self._is_open = False
        if self._thread.is_alive():
            self._warn(f"does not answer, and is left with {self._calls.qsize()} calls undone")
        elif self._failures > 1:
            self._warn(f"failed {self._failures} times, and may lack some of this run")

    def _work(self, run: TrackedRun) -> None:
        if not self._attempt("start", lambda tracker: tracker.start(run)):
            self._is_open = False
        self._answered.set()
        while self._is_open:
            if self._calls.empty():
                self._attempt("log", lambda tracker: tracker.flush())
            what, call = self._calls.get()
            self._attempt(what, call)
            if what == "finish":
                return

    def _attempt(self, what: str, call: Call) -> bool:
        """Make a call and return whether it worked. Only the first failure is told, as a fault tends to last."""
        self._busy_since = time.monotonic()
        try:
            call(self._tracker)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if self._failures == 1 and self._is_open:
                self._warn(f"could not {what}: {first_line(error).rstrip('.')}")
            return False
        finally:
            self._busy_since = None
        return True

    def _warn(self, problem: str) -> None:
        without_password = re.sub(r"://[^/\s]*@", "://", problem)
        log.warning(f"{self.name} {without_password}. metrics.jsonl has every metric.")

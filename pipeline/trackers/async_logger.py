"""Calls a tracker in a background thread and turns its errors into warnings, so no tracker can block or end a run."""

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


class AsyncLogger:
    """Makes a tracker's calls in order, and counts failures. A tracker that fails to start gets no further calls."""

    def __init__(self, name: str, tracker: Tracker, run: TrackedRun) -> None:
        self.name, self._tracker = name, tracker
        self._calls: SimpleQueue[tuple[str, Call]] = SimpleQueue()
        self._started = threading.Event()  # set when `start` has returned or failed
        self._is_open = True
        self._failures = 0
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, args=(run,), name=f"preftune-{name}", daemon=True)
        self._thread.start()

    def wait_for_start(self, deadline: float) -> None:
        if not self._started.wait(deadline - time.monotonic()):
            log.warning(f"{self.name} has not answered yet. The run continues, and its metrics will follow.")

    def submit(self, action: str, call: Call) -> None:
        """Queue a call and return at once. `action` names it in the warning "could not <action>"."""
        if self._is_open:
            self._calls.put((action, call))

    def submit_finish(self, status: str) -> None:
        self.submit("finish", lambda tracker: tracker.finish(status))

    def wait_for_end(self, since: float, seconds: float) -> None:
        """Wait up to `seconds` from `since`, or from the start of an earlier call that is still running.

        Calls that are still queued after that are dropped.
        """
        try:
            self._thread.join(min(since, self._busy_since or since) + seconds - time.monotonic())
        finally:
            self._is_open = False
        if self._thread.is_alive():
            self._warn(f"does not answer, so {self._calls.qsize()} queued calls are dropped")
        elif self._failures > 1:
            self._warn(f"failed {self._failures} times, and may lack some of this run")

    def _run(self, run: TrackedRun) -> None:
        if not self._attempt("start", lambda tracker: tracker.start(run)):
            self._is_open = False
        self._started.set()
        while self._is_open:
            if self._calls.empty():
                self._attempt("log", lambda tracker: tracker.flush())
            action, call = self._calls.get()
            self._attempt(action, call)
            if action == "finish":
                return

    def _attempt(self, action: str, call: Call) -> bool:
        """Make a call and return whether it succeeded. Only the first failure warns, since failures tend to repeat."""
        self._busy_since = time.monotonic()
        try:
            call(self._tracker)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if self._failures == 1 and self._is_open:
                self._warn(f"could not {action}: {first_line(error).rstrip('.')}")
            return False
        finally:
            self._busy_since = None
        return True

    def _warn(self, problem: str) -> None:
        without_password = re.sub(r"://[^/\s]*@", "://", problem)
        log.warning(f"{self.name} {without_password}. metrics.jsonl has every metric.")

"""Calls user code on every rank, such that the run can still save if the code fails or hangs.

The code runs in the main thread, where its own SIGALRM timeouts work. A signal raises an exception in the code, and a
watchdog thread raises it again if the code blocks while cleaning up. If the code swallows these exceptions or is stuck
in C, the watchdog saves the run and ends the process. Windows cannot signal a thread, so nothing is raised again there.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import torch

from data.errors import Halted, UserError
from pipeline.process.launch import (
    STOP_SIGNALS,
    Abandoned,
    Interrupted,
    deferred_signal,
    handle_signals,
    hard_exit,
    report,
    tell_other_ranks,
)
from trainers.distributed.failures import SharedCall
from trainers.distributed.ranks import Ranks

T = TypeVar("T")

STUCK_SECONDS = 3.0  # from a signal until the watchdog takes over
_POLL_SECONDS = 0.5
_FINISH_SECONDS = 3.0  # for the other ranks to finish their part after an error
_LEAVE_SECONDS = 20.0  # and then for them to leave the user code
_REPEAT = getattr(signal, "SIGURG", 0)  # raises the exception again; ignored by default, so a late one is harmless
_savers: list[Callable[[Abandoned], None]] = []
_watching: list[None] = []  # non-empty while a call is watched


@contextmanager
def save_if_stuck(save: Callable[[Abandoned], None]) -> Iterator[None]:
    """Register a function with which the watchdog saves the run if a call within the block is stuck."""
    _savers.append(save)
    try:
        yield
    finally:
        _savers.pop()


def call_on_all_ranks(ranks: Ranks, work: Callable[[], T], record_end: Callable[[Abandoned], None]) -> list[T]:
    """Run `work` on every rank and gather the results. All raise Abandoned after a signal, Halted after a UserError.

    The watchdog calls `record_end` before it ends the process.
    """
    return _Call(ranks, work, record_end).results()


@dataclass
class _Outcome:
    result: Any = None
    error: Halted | None = None
    signal_number: int = 0


class _Call(Generic[T]):
    def __init__(self, ranks: Ranks, work: Callable[[], T], record_end: Callable[[Abandoned], None]) -> None:
        self.ranks, self.work, self.record_end, self.folder = ranks, work, record_end, Path.cwd()
        self.shared = SharedCall() if ranks.size > 1 else None
        self.stop: int | None = None  # the signal that aborted the work, or 0 for another rank's error
        self.is_working = False
        self.exit_lock = threading.Lock()  # held by the thread that continues: the main thread or the watchdog

    def results(self) -> list[T]:
        with self._watched():
            with handle_signals(self._on_signal):
                outcome = self._attempt()
                self.exit_lock.acquire()
            return self._exchange(outcome if self.stop is None else _Outcome(signal_number=self.stop))

    def _attempt(self) -> _Outcome:
        try:
            try:
                self.is_working = True
                if number := deferred_signal() or self.stop:
                    self._on_signal(number, None)
                return _Outcome(self.work())
            finally:
                self.is_working = False
        except BaseException as error:
            if self.stop is None and not isinstance(error, UserError):
                raise
            halted = (type(error) if isinstance(error, Halted) else Halted)(str(error))
            halted.__cause__ = error.__cause__
            return _Outcome(error=halted)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number != _REPEAT:
            self.stop = number
        if self.is_working and self.stop is not None:
            raise Abandoned(self.stop or signal.SIGTERM)

    def _exchange(self, own: _Outcome) -> list[T]:
        """Exchange the outcomes, once no rank is in the user's code."""
        if shared := self.shared:
            shared.leave()
            if own.signal_number or (own.error and not shared.all_leave_within(_FINISH_SECONDS)):
                shared.abort(own.signal_number)
                if not shared.all_leave_within(_LEAVE_SECONDS):  # exit without saving, which ends the other ranks
                    raise UserError(str(own.error)) if own.error else Interrupted(own.signal_number)
        outcomes = self.ranks.gather(own)
        if number := max(outcome.signal_number for outcome in outcomes):
            raise Abandoned(number)
        if error := own.error or next((outcome.error for outcome in outcomes if outcome.error), None):
            raise error
        return [outcome.result for outcome in outcomes]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Run the watchdog. It reads signals from a socket, because Python's handlers cannot run during C code."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as stack:
            signals, sender = map(stack.enter_context, socket.socketpair())
            sender.setblocking(False)
            signals.settimeout(_POLL_SECONDS)
            watchdog = threading.Thread(target=self._watch, args=(signals,), name="watchdog", daemon=True)
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(sender.shutdown, socket.SHUT_WR)
            if _REPEAT:
                stack.callback(signal.signal, _REPEAT, signal.signal(_REPEAT, self._on_signal) or signal.SIG_DFL)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False))
            _watching.append(None)
            stack.callback(_watching.clear)
            yield

    def _watch(self, signals: socket.socket) -> None:
        since = last_sent = 0.0
        while True:
            with suppress(TimeoutError):
                if not (numbers := signals.recv(64)):
                    return
                if stops := set(numbers) & STOP_SIGNALS:
                    self.stop = max(stops)
                    if self.shared:
                        self.shared.abort(self.stop)
            if self.stop is None and self.shared:
                with suppress(RuntimeError):  # the store is gone, which `watch_for_failures` handles
                    if (number_sent := self.shared.abort_signal()) is not None:
                        self.stop = number_sent
            if self.stop is None or not self.is_working or (now := time.monotonic()) - last_sent < _POLL_SECONDS:
                continue
            since, last_sent = since or now, now
            # Ctrl-C never ends the process, since it may come from a notebook whose kernel must survive.
            if now - since > STUCK_SECONDS and self.stop not in (0, signal.SIGINT) and self.exit_lock.acquire(False):
                self._take_over(Abandoned(self.stop))
            if _REPEAT:
                signal.pthread_kill(threading.main_thread().ident or 0, _REPEAT)

    def _take_over(self, stop: Abandoned) -> None:
        """Save, report and exit in place of the stuck main thread."""
        try:
            os.chdir(self.folder)
            if self.ranks.device.type == "cuda" and self.ranks.device.index is not None:
                torch.cuda.set_device(self.ranks.device)  # the current device is per thread
            with suppress(Abandoned):
                self._exchange(_Outcome(signal_number=stop.signal_number))
            for save in (*_savers, self.record_end):
                save(stop)
            report(stop)
        except Exception as error:
            report(error)
        finally:
            tell_other_ranks(stop)
            hard_exit(stop.exit_code, with_children=True)


# A worker that user code forks must exit on SIGTERM, without passing the signal to the parent's watchdog.
def _mask_stops(how: int) -> None:
    if _watching:
        signal.pthread_sigmask(how, STOP_SIGNALS)


def _reset_in_child() -> None:
    if _watching:
        signal.set_wakeup_fd(-1)
        for number in (*STOP_SIGNALS, _REPEAT):
            signal.signal(number, signal.SIG_DFL)
        _mask_stops(signal.SIG_UNBLOCK)
        _watching.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _mask_stops(signal.SIG_BLOCK),
        after_in_parent=lambda: _mask_stops(signal.SIG_UNBLOCK),
        after_in_child=_reset_in_child,
    )

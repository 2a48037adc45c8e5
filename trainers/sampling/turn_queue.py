"""How episodes, which run in other threads, get their turns from a sampler that the main thread drives."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from data.episodes import Turn
from trainers.sampling.decoding import OpenTurn
from trainers.sampling.turn_decoding import Asked, TurnBatch
from trainers.scoring.executor import OnProgress

# Half a second of silence, counted in short waits, so that a pause of the whole process counts as only one.
_POLLS, _POLL_SECONDS = 10, 0.05


class TurnService(ABC):
    """Serves the episodes that are numbered from 0. Any thread may call its methods, except `serve`."""

    def __init__(self, episodes: int) -> None:
        self.open, self.changed = set(range(episodes)), threading.Condition()
        self._jobs: list[Callable[[], None]] = []

    @abstractmethod
    def request(self, episode: int, prompt: list[int], seed: Sequence[int], max_tokens: int) -> Future[Turn]: ...

    def leave(self, episode: int) -> None:
        with self.changed:
            self.open.discard(episode)
            self.changed.notify()

    def on_main_thread(self, job: Callable[[], None]) -> None:
        """Have `serve` call this. What it raises ends `serve`."""
        with self.changed:
            self._jobs.append(job)
            self.changed.notify()

    def fail(self, error: BaseException) -> None:
        def raise_error() -> None:
            raise error

        self.on_main_thread(raise_error)

    def serve(self, on_progress: OnProgress | None = None) -> None:
        """Work until every episode has left. `on_progress` counts them."""
        left = len(self.open)
        while True:
            self.wait(0)
            done, left = left - len(self.open), len(self.open)
            if on_progress and done:
                on_progress(done)
            if not left and not self._jobs:
                return
            self.work()

    def work(self) -> None:
        self.wait(_POLL_SECONDS)

    def wait(self, seconds: float) -> bool:
        """Wait for news and do any jobs. Returns whether there were any of either."""
        with self.changed:
            has_news = bool(self._jobs) or self.changed.wait(seconds)
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job()
        return has_news


class QueuedTurns(TurnService):
    """Samples in this process, in batches that do not depend on the order in which quick tools answer.

    A batch decides how products are rounded, and so now and then a token. So the episodes that have had their turn
    rejoin together, at a pass that depends only on the tokens: once they are as many as those still being sampled.
    An episode that is not back by then, or within half a second, is left behind, and rejoins as soon as it can.
    """

    def __init__(self, episodes: int, sampling: AbstractContextManager[TurnBatch]) -> None:
        super().__init__(episodes)
        self._sampling, self._expected, self._queue = sampling, set(self.open), list[Asked]()
        self._futures: dict[int, Future[Turn]] = {}  # by the identity of the open turn

    def request(self, episode: int, prompt: list[int], seed: Sequence[int], max_tokens: int) -> Future[Turn]:
        (turn,) = OpenTurn.seeded(prompt, 1, seed, max_tokens)
        with self.changed:
            self._futures[id(turn)] = future = Future[Turn]()
            future.set_running_or_notify_cancel()
            self._queue.append(Asked(episode, turn))
            self.changed.notify()
        return future

    def serve(self, on_progress: OnProgress | None = None) -> None:
        with self._sampling as self._batch:
            super().serve(on_progress)
        del self._batch

    def work(self) -> None:
        batch = self._batch
        if not len(batch) and not self._queue:
            super().work()
            return
        if len(self._expected) >= len(batch):
            self._wait_for_expected()
        with self.changed:
            joining = [asked for asked in self._queue if asked.episode not in self._expected]
            self._queue = [asked for asked in self._queue if asked.episode in self._expected]
        batch.waiting += sorted(joining, key=lambda asked: asked.episode)
        for episode, turn in batch.step():
            self._expected.add(episode)
            self._futures.pop(id(turn)).set_result(turn.closed())

    def _wait_for_expected(self) -> None:
        silence = 0
        while silence < _POLLS:
            with self.changed:
                if self._expected & self.open <= {asked.episode for asked in self._queue}:
                    break
            silence = 0 if self.wait(_POLL_SECONDS) else silence + 1
        self._expected.clear()

"""The sampler protocol, and the built-in sampler, which runs on the training ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from conf.schema import Sampling
from data.episodes import ModelInput, Turn
from trainers.distributed.ranks import Ranks
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.turn_queue import QueuedTurns, TurnService
from trainers.scoring.budget import sampling_budget
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

# Waits for submitted requests, and returns each one's turns on every rank.
Pending = Callable[[], list[list[Turn]]]
T = TypeVar("T")
# Starts the episodes of these rows, numbered in that order, on the service that it makes for their number.
# Returns a function that serves them to their end, and gives each row's result.
Play = Callable[[Sequence[int], Callable[[int], TurnService]], Callable[[], list[T]]]


@dataclass(frozen=True)
class SampleRequest:
    input: ModelInput
    count: int
    seed: Sequence[int]
    greedy: bool = False


def settings_for(usual: Sampling, greedy: bool) -> Sampling:
    return replace(usual, temperature=0) if greedy else usual


class Sampler(Protocol):
    """All ranks call every method, with the same arguments."""

    def start(self) -> None:
        """Raise an error if the sampler is unusable. This is called before any weights load."""

    def sync(self, policy: LoadedModel) -> None:
        """Use this model's current weights for later requests."""

    def submit(self, requests: Sequence[SampleRequest], on_progress: OnProgress | None = None) -> Pending: ...

    def play(self, rows: int, play: Play[T], *, greedy: bool = False) -> Callable[[], list[T]]:
        """Like `submit`, for episodes that ask for one turn at a time. All of a row's episodes run on one rank."""

    def close(self) -> None: ...


def engine_for(model: LoadedModel, settings: Sampling, reward_bytes: int = 0) -> SamplingEngine:
    """An engine that samples from the model in the memory that the run leaves free."""
    budget = sampling_budget(model.scorer, model.builder.config, model.ranks, reward_bytes)
    return SamplingEngine(model.unsharded(), settings, model.stop_ids(), len(model.vocabulary.tokenizer), budget)


class BuiltinSampler:
    """Shards the requests across the ranks. `submit` does all the work before it returns."""

    def __init__(self, settings: Sampling, ranks: Ranks, reward_bytes: int = 0) -> None:
        self.settings, self.ranks, self.reward_bytes = settings, ranks, reward_bytes
        self._engine: SamplingEngine | None = None

    def start(self) -> None:
        """There is nothing to check before the model has loaded."""

    def sync(self, policy: LoadedModel) -> None:
        self._engine = engine_for(policy, self.settings, self.reward_bytes)

    def submit(self, requests: Sequence[SampleRequest], on_progress: OnProgress | None = None) -> Pending:
        assert self._engine
        own = requests[self.ranks.rank :: self.ranks.size]
        on_own_progress = on_progress and (lambda done: on_progress(done * len(requests) / len(own)))
        ((count, greedy),) = {(request.count, request.greedy) for request in requests}  # the engine takes one of each
        self._engine.settings = settings_for(self.settings, greedy)
        prompts, seeds = [request.input.ids for request in own], [request.seed for request in own]
        turns = self.ranks.interleaved(self._engine.sample(prompts, count, seeds, on_own_progress))
        return lambda: turns

    def play(self, rows: int, play: Play[T], *, greedy: bool = False) -> Callable[[], list[T]]:
        engine, own = self._engine, range(self.ranks.rank, rows, self.ranks.size)
        assert engine
        engine.settings = settings_for(self.settings, greedy)
        results = self.ranks.interleaved(play(own, lambda count: QueuedTurns(count, engine.turn_batch(count)))())
        return lambda: results

    def close(self) -> None:
        self._engine = None  # under FSDP, the engine holds an unsharded copy of the model

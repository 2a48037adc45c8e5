"""The sampler protocol, and the built-in sampler, which runs on the training ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from conf.schema import Sampling
from data.episodes import ModelInput, Turn
from trainers.distributed.ranks import Ranks
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.budget import sampling_budget
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

# Waits for submitted requests, and returns each one's turns on every rank.
Pending = Callable[[], list[list[Turn]]]


@dataclass(frozen=True)
class SampleRequest:
    input: ModelInput
    count: int
    seed: Sequence[int]
    greedy: bool = False
    keep: bool = False  # whether this turn may continue an earlier one since the last `sync`, or be continued

    def settings(self, usual: Sampling) -> Sampling:
        return replace(usual, temperature=0) if self.greedy else usual


class Sampler(Protocol):
    """All ranks call every method, with the same arguments."""

    def start(self) -> None:
        """Raise an error if the sampler is unusable. This is called before any weights load."""

    def sync(self, policy: LoadedModel) -> None:
        """Use this model's current weights for later requests."""

    def submit(self, requests: Sequence[SampleRequest], on_progress: OnProgress | None = None) -> Pending: ...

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
        size, own = self.ranks.size, requests[self.ranks.rank :: self.ranks.size]
        on_own_progress = on_progress and (lambda done: on_progress(done * len(requests) / len(own)))
        ((count, _),) = {(request.count, request.greedy) for request in requests}  # the engine takes one of each
        self._engine.settings = requests[0].settings(self.settings)
        prompts, seeds = [request.input.ids for request in own], [request.seed for request in own]
        keep = any(request.keep for request in own)
        by_rank = self.ranks.gather(self._engine.sample(prompts, count, seeds, on_own_progress, keep=keep))
        turns = [by_rank[at % size][at // size] for at in range(len(requests))]
        return lambda: turns

    def close(self) -> None:
        self._engine = None  # under FSDP, the engine holds an unsharded copy of the model

"""Runs a scorer over examples, sharded across the ranks and in micro-batches."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from data.batching.batches import Batch, PackedBatch, batch_tokens, make_batch, plan_micro_batches, to_device
from data.examples import Example, Response
from trainers.distributed.ranks import Ranks
from trainers.distributed.sharding import is_sharded, reduce_across_nodes, reshard
from trainers.kernels.casts import keeping_casts
from trainers.kernels.embeddings import allocate_gradient_buffers
from trainers.kernels.linear import row_multiple
from trainers.kernels.reserve import reserved_gradients
from trainers.memory.checkpointing import Checkpointing, CheckpointSwitch, checkpoint_blocks
from trainers.memory.estimate import MemorySetting
from trainers.models.structure import is_multimodal, is_reward_model, language_model, routers
from trainers.patches.fast_path import Results, proves
from trainers.runtime.memory import free_memory, is_out_of_memory
from trainers.scoring.captured import CapturedBody, captured_body
from trainers.scoring.flat_gradients import FlatGradients
from trainers.scoring.probe import probe_batch, probe_states
from trainers.scoring.scorer import Reading, Scorer

log = logging.getLogger("preftune")

T = TypeVar("T")
OnProgress = Callable[[float], None]  # receives the amount of work done since its last call
_FILLER = Example([0], [Response([0])])


@dataclass
class MicroBatch:
    examples: list[Example]  # empty in a filler micro-batch, which only keeps this rank in step with the others
    places: Tensor  # the indices of its scores among those of all the examples
    batch: Batch
    read: Reading | None = None


@dataclass
class Shard:
    """This rank's part of some examples, on its device."""

    micro_batches: Iterable[MicroBatch]
    shape: tuple[int, ...]  # of the scores of all the examples. The last dimension counts responses, or their tokens.
    with_balance: bool = False  # as in `Scorer.forward`

    def built(self) -> "Shard":
        return replace(self, micro_batches=list(self.micro_batches))


class Executor:
    """Scores examples on all ranks. Each rank is given all the examples, and computes its shard of them.

    `fallbacks` are the checkpointing settings to try after running out of memory, with the smallest last.
    """

    def __init__(
        self, scorer: Scorer, ranks: Ranks, micro_tokens: int, fallbacks: Sequence[Checkpointing] = (Checkpointing(),)
    ) -> None:
        self.scorer, self.ranks, self.micro_tokens = scorer, ranks, micro_tokens
        self.checkpointing, self._fallbacks = Checkpointing(), list(fallbacks)
        self.may_capture = False  # whether the memory allows CUDA graphs in training
        self.spare_memory: dict[str, Callable[[], None]] = {}  # what else only saves time, and a function to free it
        self._captured: CapturedBody | None = None
        self._replicated: Any = None
        self._flat: FlatGradients | None = None  # in place of DDP, and even after a rank's graphs have ended
        self._switch: CheckpointSwitch | None = None
        self._tiles_proved: bool | None = None
        self._max_tokens: int | None = None  # set once an out-of-memory error has shown that more do not fit
        self._started: list[list[Example]] = []  # the micro-batches that the current attempt has started

    @property
    def memory_setting(self) -> MemorySetting:
        return MemorySetting(self.micro_tokens, self.checkpointing)

    @property
    def is_replicated(self) -> bool:
        """Whether DDP has wrapped the model, which it does for good."""
        return self._replicated is not None

    def use(self, wanted: MemorySetting) -> None:
        """Use this setting from now on, or a smaller one if the run has already run out of memory with it."""
        self.micro_tokens = min(wanted.micro_tokens, self._max_tokens or wanted.micro_tokens)
        self.checkpointing = setting = max(wanted.checkpointing, self._fallbacks[0], key=Checkpointing.savings)
        if setting.blocks or self._switch:
            self._switch = switch = self._switch or checkpoint_blocks(self.scorer.model)
            if setting.tile and self._tiles_proved is None:
                compare = partial(_compare_tiles, self.scorer, switch)
                self._tiles_proved = proves("Tiling of the feed-forward layers", self.scorer.precision, compare)
            switch.setting = setting if self._tiles_proved else replace(setting, tile=None)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Run repeatable work. If a single process runs out of memory, retry with a smaller memory setting.

        Several ranks cannot retry, because the others may be waiting in a collective of the pass that failed.
        """
        while True:
            self._started = []
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self.ranks.size > 1:
                    raise
                spared = ["CUDA graphs"] * bool(self._captured) + list(self.spare_memory)
                if not (smaller := self.memory_setting if spared else self._smaller(error)):
                    raise
            self._captured, self.may_capture = None, False
            while self.spare_memory:
                self.spare_memory.popitem()[1]()
            self.scorer.zero_grad()
            free_memory()  # outside the except block, where the traceback no longer holds the pass's tensors
            self._max_tokens = smaller.micro_tokens if smaller.micro_tokens < self.micro_tokens else self._max_tokens
            self.use(smaller)
            setting = f"with train.micro_tokens={smaller.micro_tokens} and {smaller.checkpointing}"
            how = f"without {' or '.join(spared)}" if spared else setting
            log.warning(f"Out of memory. Continuing {how}, which does not change the result.")

    def _smaller(self, error: BaseException) -> MemorySetting | None:
        """Halve the micro-batch. An example over the budget is already alone, so it needs more checkpointing."""
        sizes = [batch_tokens(examples, self.scorer.packed) for examples in self._started]
        if not sizes:
            return None
        if 1 < sizes[-1] <= self.micro_tokens:
            return MemorySetting(max(size for size in sizes if size <= self.micro_tokens) // 2, self.checkpointing)
        if later := [each for each in self._fallbacks if each.savings() > self.checkpointing.savings()]:
            self._fallbacks = later
            return MemorySetting(self.micro_tokens, later[0])
        error.add_note(f"One example of {sizes[-1]:,} tokens does not fit, so a lower train.micro_tokens cannot help.")
        return None

    @contextmanager
    def training(self) -> Iterator[None]:
        """A context for optimizer steps. CUDA graphs hold their memory until it ends."""
        has_room = all(self.ranks.gather(self.may_capture)) and not self.is_replicated
        self._captured = captured_body(self.scorer) if has_room else None
        if not has_room:
            self._replicate()
        elif self.ranks.size > 1:  # a graph would not call DDP's hooks, and DDP may not fit even if the graphs fail
            self._flat = self._captured.gradients if self._captured else FlatGradients(self.scorer)
            for weight in (weight for weight in self.scorer.parameters() if weight.requires_grad):
                torch.distributed.broadcast(weight.detach(), 0)
        try:
            yield
        finally:
            self._captured = self._flat = None

    def _replicate(self) -> None:
        if self.ranks.size > 1 and not self.is_replicated and not is_sharded(self.scorer):
            model, device = self.scorer.model, self.ranks.device
            self._replicated = torch.nn.parallel.DistributedDataParallel(
                self.scorer,
                device_ids=None if device.type == "cpu" else [device.index],
                broadcast_buffers=False,
                # A batch may not reach every tower, or every expert.
                find_unused_parameters=is_multimodal(model.config) or bool(routers(model)),
            )

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> Tensor:
        """Every response's score, without gradient, on every rank's CPU."""
        return self.within_memory(lambda: self.forward(self.shard(examples), on_progress).cpu())

    def shard(self, examples: Sequence[Example], *, training: bool = False, with_balance: bool = False) -> Shard:
        """This rank's micro-batches, built lazily. In training, every rank gets at least one."""
        whole, responses = with_balance or is_reward_model(self.scorer.model), [len(e.responses) for e in examples]
        shape = (2, sum(responses)) if with_balance else (sum(responses),)
        return Shard(self.micro_batches(examples, responses, int(training), whole), shape, with_balance)

    @torch.no_grad()
    def forward(self, shard: Shard, on_progress: OnProgress | None = None) -> Tensor:
        """All the examples' scores, on every rank's device."""
        scores = torch.zeros(shard.shape, device=self.ranks.device)
        if not scores.numel():
            return scores
        self._drop_stale_graphs()
        with self._same_weights():
            for micro in shard.micro_batches:
                scores[..., micro.places] = self._pass(self.scorer, micro)
                if on_progress:
                    on_progress(len(micro.examples) * self.ranks.size)
        reshard(self.scorer)
        return self.ranks.sum(scores)

    @torch.no_grad()
    def read_each(
        self,
        micro_batches: Iterable[MicroBatch],
        scorer: Scorer,
        read: Reading,
        rewrite: Callable[[Example], Example] | None = None,
    ) -> list[Tensor]:
        """The output of another scorer, or of this one with other weights, for each of this rank's micro-batches.

        That scorer gets the examples as `rewrite` gives them.
        """
        results = []
        for micro in micro_batches:
            self._started.append(micro.examples)
            examples = list(map(rewrite, micro.examples)) if rewrite else micro.examples
            is_alike = scorer.packed == self.scorer.packed and not rewrite
            results.append(scorer(micro.batch if is_alike else self._batch(examples, scorer.packed), read=read))
        reshard(scorer)
        return results

    def backward(self, shard: Shard, loss: Callable[[MicroBatch, Tensor], Tensor]) -> Tensor:
        """Add the gradient of the micro-batches' summed losses to the weights. Returns scores as `forward` does."""
        scores, micro_batches = torch.zeros(shard.shape, device=self.ranks.device), list(shard.micro_batches)
        self._drop_stale_graphs()
        if gradients := self._captured.gradients if self._captured else self._flat:
            gradients.attach()
        elif not is_sharded(self.scorer):
            allocate_gradient_buffers(self.scorer.model)

        def train_on(micro: MicroBatch) -> Tensor:
            """Its autograd nodes end with this call. They belong to a stream, and would break the next capture."""
            policy = self._pass(self._replicated or self.scorer, micro, shard.with_balance)
            part = loss(micro, policy) if micro.examples else policy.sum()
            # The ranks' gradients are averaged, but each loss is already divided by the step's total count.
            self.ranks.accelerator.backward(part * self.ranks.size)
            return policy.detach()

        with self._same_weights(), self._reserving(len(micro_batches)), self.scorer.dropping():
            for micro in micro_batches:
                with self._reducing(micro is micro_batches[-1]):
                    scores[..., micro.places] = train_on(micro)
        if self._flat:
            self._flat.average(self.ranks)
        return self.ranks.sum(scores)

    def _pass(self, scorer: Callable[..., Tensor], micro: MicroBatch, with_balance: bool = False) -> Tensor:
        self._started.append(micro.examples)
        batch = micro.batch
        if self._captured and isinstance(batch, PackedBatch) and not batch.sequences:  # a graph takes no images
            batch = self._captured.with_states(batch)
        return scorer(batch, with_balance=with_balance, read=micro.read)[..., : len(micro.places)]

    def _drop_stale_graphs(self) -> None:
        if self._captured and self._captured.is_stale:
            self._captured, self.may_capture = None, False
            free_memory()

    def micro_batches(
        self, examples: Sequence[Example], sizes: Sequence[int], at_least: int, whole: bool
    ) -> Iterator[MicroBatch]:
        """This rank's micro-batches. `sizes` says how many scores each example has."""
        packed = self.scorer.packed
        plans = plan_micro_batches(examples, packed, self.micro_tokens, self.ranks.size)
        starts = list(accumulate(sizes, initial=0))
        if is_sharded(self.scorer):  # each pass gathers weights from all ranks
            at_least = max(at_least, *map(len, plans))
        plan = plans[self.ranks.rank]
        for members in plan + [[]] * (at_least - len(plan)):
            own = [examples[at] for at in members]
            places = [place for at in members for place in range(starts[at], starts[at + 1])]
            on_device = to_device(torch.tensor(places, dtype=torch.long), self.ranks.device)
            yield MicroBatch(own, on_device, self._batch(own, packed, whole))

    def _batch(self, examples: list[Example], packed: bool, whole: bool = False) -> Batch:
        multiple = row_multiple(self.ranks.device, self.scorer.precision)
        return make_batch(examples or [_FILLER], packed, whole, multiple).to(self.ranks.device)

    def _same_weights(self) -> AbstractContextManager[None]:
        """A context in which the micro-batches share the casts of the weights, unless memory is being saved."""
        return nullcontext() if self.checkpointing.blocks or is_sharded(self.scorer) else keeping_casts()

    def _reserving(self, passes: int) -> AbstractContextManager[None]:
        """A lone pass needs less memory without a reserve, as each block's gradients replace its activations."""
        is_plain = self.ranks.device.type == "cpu" and not (self.checkpointing.blocks or is_sharded(self.scorer))
        return reserved_gradients(language_model(self.scorer.model)) if is_plain and passes > 1 else nullcontext()

    def _reducing(self, last: bool) -> AbstractContextManager[None]:
        """A context that skips the all-reduce of DDP or HSDP, except in the step's last micro-batch."""
        reduce_across_nodes(self.scorer, last)
        return self._replicated.no_sync() if self._replicated and not last else nullcontext()


def _compare_tiles(scorer: Scorer, switch: CheckpointSwitch) -> Results:
    """The final hidden states with and without tiling. They differ if a feed-forward layer mixes tokens."""
    batch = probe_batch(scorer, whole=False)
    switch.setting = Checkpointing(tile=3)
    tiled = probe_states(scorer, batch, batch.predictors)
    switch.setting = Checkpointing()
    return [(tiled, probe_states(scorer, batch, batch.predictors))]

"""The processes of a run, and the collectives between them."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor

from data.errors import Halted, UserError
from trainers.distributed.failures import watch_for_failures
from trainers.distributed.store import WAIT_FOR_RANKS

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    accelerator: Accelerator
    rank: int
    size: int
    device: torch.device

    @property
    def main(self) -> bool:
        return self.rank == 0

    def per_node(self) -> int:
        """The number of ranks on each node, which HSDP needs to be the same. All ranks must call this."""
        counts = sorted(set(self.gather(int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))))
        if len(counts) > 1:
            raise UserError(
                f"parallel=hsdp needs the same number of ranks on every node, but one has {counts[0]} and another "
                f"{counts[-1]}. Launch the same number on each, or set parallel=fsdp."
            )
        return counts[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def interleaved(self, own: list[T]) -> list[T]:
        """The whole list of which each rank has the items [rank::size], on every rank."""
        return interleave(self.gather(own))

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the other ranks wait. Every rank gets its result or raises its UserError."""
        outcome: list[Any] = [None]
        if self.main:
            try:
                outcome = [work()]
            except UserError as error:
                outcome = [(type(error) if isinstance(error, Halted) else UserError)(str(error))]
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]


def interleave(by_rank: list[list[T]]) -> list[T]:
    """The list that was divided between the ranks as [rank::size]."""
    size = len(by_rank)
    return [by_rank[at % size][at // size] for at in range(sum(map(len, by_rank)))]


@cache
def join_ranks() -> Ranks:
    """Initialize the process group once. The jobs of a sweep share it."""
    long_timeout = InitProcessGroupKwargs(timeout=WAIT_FOR_RANKS)
    # The scorer applies the precision, so that jobs of one sweep can differ in it.
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(), mixed_precision="no", kwargs_handlers=[long_timeout]
    )
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched != accelerator.num_processes:
        raise UserError(
            f"{launched} processes were launched, but this one sees {accelerator.num_processes}. "
            "Launch with one of the configs in docs/scaling.md."
        )
    ranks = Ranks(accelerator, accelerator.process_index, accelerator.num_processes, accelerator.device)
    if launched > 1:
        watch_for_failures(ranks.gather(uuid.uuid4().hex)[0])
    return ranks

"""Running a scorer over examples: shared between the ranks, in micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from data.batches import make_batch, plan_micro_batches
from data.examples import Example, Response
from trainers.ranks import Ranks
from trainers.scorer import Scorer
from trainers.sharding import is_sharded, reshard

Advance = Callable[[float], None]  # told how much more is done
_FILLER = Example([0], [Response([0])])


@dataclass
class MicroBatch:
    examples: list[Example]  # none in a filler, which only keeps a rank in step with the others
    responses: list[int]  # where its scores belong among those of all the examples


class Passes:
    """Every rank is given the same examples, and computes its share of them."""

    def __init__(self, scorer: Scorer, ranks: Ranks, micro_tokens: int) -> None:
        self.scorer, self.ranks, self.micro_tokens = scorer, ranks, micro_tokens
        self._replicated: Any = None

    def prepare_training(self) -> None:
        if self.ranks.size > 1 and self._replicated is None and not is_sharded(self.scorer):
            config, device = self.scorer.model.config, self.ranks.device
            self._replicated = torch.nn.parallel.DistributedDataParallel(
                self.scorer,
                device_ids=None if device.type == "cpu" else [device.index],
                broadcast_buffers=False,
                # Text never reaches the image tower of a multimodal model.
                find_unused_parameters=config.get_text_config() is not config,
            )

    @torch.no_grad()
    def score(self, examples: Sequence[Example], advance: Advance | None = None) -> Tensor:
        """Every response's score, without gradient, on every rank."""
        if not examples:
            return torch.zeros(0)
        scores = self._empty(examples)
        for micro in self._share(examples, at_least=0):
            scores[self._places(micro)] = self._forward(self.scorer, micro)
            if advance:
                advance(len(micro.examples) * self.ranks.size)
        reshard(self.scorer)
        return self.ranks.sum(scores).cpu()

    def backward(self, examples: Sequence[Example], loss: Callable[[MicroBatch, Tensor], Tensor]) -> Tensor:
        """Add the gradient of the micro-batches' summed losses to the weights. Returns scores as `score` does."""
        scores = self._empty(examples)
        share = list(self._share(examples, at_least=1))
        for micro in share:
            with self._reducing(micro is share[-1]):
                policy = self._forward(self._replicated or self.scorer, micro)
                part = loss(micro, policy) if micro.examples else policy.sum()
                # The ranks' gradients are averaged, and each loss is already a share of the whole.
                self.ranks.accelerator.backward(part * self.ranks.size)
            scores[self._places(micro)] = policy.detach()
        return self.ranks.sum(scores).cpu()

    def _share(self, examples: Sequence[Example], at_least: int) -> Iterator[MicroBatch]:
        plans = plan_micro_batches(examples, self.scorer.layout, self.micro_tokens, self.ranks.size)
        starts = list(accumulate((len(example.responses) for example in examples), initial=0))
        for members in (plan := plans[self.ranks.rank]):
            responses = [place for at in members for place in range(starts[at], starts[at + 1])]
            yield MicroBatch([examples[at] for at in members], responses)
        if is_sharded(self.scorer):  # each pass gathers weights from all ranks
            at_least = max(map(len, plans))
        for _ in range(at_least - len(plan)):
            yield MicroBatch([], [])

    def _forward(self, module: Any, micro: MicroBatch) -> Tensor:
        batch = make_batch(micro.examples or [_FILLER], self.scorer.layout)
        return module(batch.to(self.ranks.device))[: len(micro.responses)]

    def _reducing(self, last: bool) -> AbstractContextManager[None]:
        """Replicas exchange their gradients once a step."""
        return self._replicated.no_sync() if self._replicated and not last else nullcontext()

    def _empty(self, examples: Sequence[Example]) -> Tensor:
        return torch.zeros(sum(len(example.responses) for example in examples), device=self.ranks.device)

    def _places(self, micro: MicroBatch) -> Tensor:
        return torch.tensor(micro.responses, dtype=torch.long).to(self.ranks.device, non_blocking=True)

"""Runs a micro-batch's forward and backward passes through the model's body as two CUDA graphs.

A row is padded to one of a few lengths, each of which gets its graphs when it first occurs. The head and the loss run
as usual between the two. The graphs add to gradients at fixed addresses, so these are zeroed and never freed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import PackedBatch, to_device
from data.batching.forest import Forest, Segment
from trainers.kernels.attention import AttentionSpec, Spans
from trainers.kernels.casts import keeping_casts
from trainers.kernels.graphs import Capture, GraphPool, Work, dry_run, has_other_hooks
from trainers.kernels.mixers import owns_convolution
from trainers.kernels.packing import Packing, packed_as
from trainers.kernels.varlen import Layout, VarlenAttention, attend_in, has_flash, suits_kernel
from trainers.models.structure import is_reward_model
from trainers.patches.fast_path import TRIAL_PAIR, Results, proves
from trainers.scoring.probe import probe_batch
from trainers.scoring.scorer import Scorer

Reach = tuple[int | None, int | None]  # a layer's window and chunk
_MIN_STEP, _MAX_STEP = 128, 512  # tokens, from one padded length to the next


def padded_length(tokens: int) -> int:
    """Up to 4,096, there are four lengths from each power of two to the next."""
    step = min(max(1 << tokens.bit_length() >> 3, _MIN_STEP), _MAX_STEP)
    return tokens + -tokens % step


@dataclass(frozen=True)
class Room:
    """The fixed sizes of attention's inputs. The kernel starts a block for each part of it, so it is kept small."""

    keys_per_token: int = 1
    longest: int = 256  # in keys of one span
    spans: int = 0

    def grown_for(self, spans: Spans, tokens: int) -> "Room":
        longest = max(self.longest, 1 << (max(spans.key_counts) - 1).bit_length())
        keys_per_token = max(self.keys_per_token, math.ceil(len(spans.keys) / tokens))
        count = len(spans.key_counts) + math.ceil((keys_per_token * tokens - len(spans.keys)) / longest)
        return Room(keys_per_token, longest, max(self.spans, count + -count % 8))

    def filled(self, spans: Spans, tokens: int) -> Layout:
        """The spare keys go to spans without queries, for which the kernel writes gradients of zero."""
        spare, added = self.keys_per_token * tokens - len(spans.keys), self.spans - len(spans.key_counts)
        counts = np.diff(np.minimum(np.arange(added + 1) * self.longest, spare)).tolist()
        keys = torch.cat([spans.keys, torch.arange(spare) % tokens])
        layout = Layout.of(Spans(keys, spans.query_counts + [0] * added, spans.key_counts + counts))
        return replace(layout, most_queries=min(self.longest, tokens), most_keys=self.longest)


class _Row:
    """The graphs of one length, with the tensors that they read and write."""

    def __init__(self, scorer: Scorer, tokens: int, room: Room, layouts: dict[Reach, Layout], capture: Capture) -> None:
        self.room, device = room, scorer.model.device
        self._inputs = inputs = torch.zeros(2, 1, tokens, dtype=torch.long, device=device)
        self._layouts = layouts = {reach: layout.to(device) for reach, layout in layouts.items()}
        self._tensors = tensors = dict[str, Tensor]()  # the work must not refer to the row, which holds it

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            return attend_in(layouts[spec.window, spec.chunk], query, key, value, spec)

        def forward() -> None:
            with scorer.autocast(), keeping_casts(False), packed_as(Packing(Forest([]), inputs[1, 0], attend)):
                output = scorer.body(input_ids=inputs[0], position_ids=inputs[1], use_cache=False)
            tensors["states"] = output.last_hidden_state

        def backward() -> None:
            tensors["states"].backward(tensors["upstream"])
            tensors["states"] = tensors["states"].detach()

        self._work, self._capture = (forward, backward), capture
        self._replays: list[Work] = []

    def states(self, batch: PackedBatch, layouts: dict[Reach, Layout]) -> Tensor:
        """No other graph may run before these states have been read and have passed their gradient back."""
        self._inputs.zero_()[..., : batch.forest.size] = torch.stack([batch.input_ids, batch.position_ids])
        for reach, layout in layouts.items():
            for fixed, fresh in zip(self._layouts[reach].tensors.values(), layout.tensors.values(), strict=True):
                fixed.copy_(to_device(fresh, fixed.device))
        if not self._replays:
            self._replays.append(self._capture(self._work[0]))
        self._replays[0]()
        states = self._tensors["states"].detach()
        if not torch.is_grad_enabled():
            return states
        if len(self._replays) == 1:
            self._tensors["upstream"] = torch.empty_like(states)
            self._replays.append(self._capture(self._work[1]))
        states.requires_grad_().register_hook(self._pass_back)
        return states

    def _pass_back(self, upstream: Tensor) -> None:
        self._tensors["upstream"].copy_(upstream)
        self._replays[1]()


class CapturedBody:
    def __init__(self, scorer: Scorer, capture: Capture) -> None:
        self.scorer, self._capture, self._room = scorer, capture, Room()
        self._reaches = {(call.spec.window, call.spec.chunk) for call in scorer.attention_calls}
        self._rows: dict[tuple[int, bool], _Row] = {}
        self._weights = list(scorer.parameters())
        self._gradients = {weight: torch.zeros_like(weight) for weight in self._weights if weight.requires_grad}
        self._captured_as = self._state()

    def _state(self) -> list[tuple[int, bool]]:
        return [(weight.data_ptr(), weight.requires_grad) for weight in self._weights]

    @property
    def is_stale(self) -> bool:
        """Whether the model has changed in a way that a graph would miss, as when a callback freezes a layer."""
        return self._state() != self._captured_as or _has_hooks(self.scorer, self._weights)

    def start_step(self) -> None:
        """Give the weights their gradients, zeroed, unless they still have them."""
        if fresh := {weight: gradient for weight, gradient in self._gradients.items() if weight.grad is None}:
            torch._foreach_zero_(list(fresh.values()))
        for weight, gradient in fresh.items():
            weight.grad = gradient

    def with_states(self, batch: PackedBatch) -> PackedBatch:
        size, tokens, cpu = batch.forest.size, padded_length(batch.forest.size), torch.device("cpu")
        forest = Forest([*batch.forest.segments, *[Segment(np.arange(size, tokens), 0)] * (tokens > size)])
        spans = {reach: Spans.of(forest, *reach, cpu) for reach in self._reaches}

        def grown(room: Room) -> Room:
            for each in 2 * list(spans.values()):  # the second time round, with the keys of all reaches
                room = room.grown_for(each, tokens)
            return room

        row = self._rows.get(key := (tokens, torch.is_grad_enabled()))
        if not row or grown(row.room) != row.room:
            row, self._room = None, grown(self._room)
        room = row.room if row else self._room
        layouts = {reach: room.filled(each, tokens) for reach, each in spans.items()}
        self._rows[key] = row = row or _Row(self.scorer, tokens, room, layouts, self._capture)
        return replace(batch, states=row.states(batch, layouts))


def _has_hooks(scorer: Scorer, weights: Iterable[Any]) -> bool:
    return has_other_hooks(scorer) or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in weights)


def can_capture(scorer: Scorer) -> bool:
    """Whether a pass has fixed shapes. A gradient in bf16 would be rounded with the same noise in every step."""
    calls, model = scorer.attention_calls, scorer.model
    return (
        scorer.attention is VarlenAttention
        and bool(scorer.logits or is_reward_model(model))
        and has_flash(model.device, scorer.precision)
        and all(suits_kernel(call.spec, call.sizes[1][1], call.sizes[2][1]) for call in calls)
        and not any(map(owns_convolution, scorer.body.modules()))
        and all(weight.dtype == torch.float32 for weight in model.parameters() if weight.requires_grad)
    )


def captured_body(scorer: Scorer) -> CapturedBody | None:
    """Graphs for this scorer's training, if they pass their comparison."""
    if _has_hooks(scorer, scorer.parameters()):
        return None
    if scorer.captures is None:
        scorer.captures = can_capture(scorer) and proves("A CUDA graph", scorer.precision, partial(_compare, scorer))
        scorer.zero_grad()
        torch.cuda.empty_cache()  # the comparison's memory belongs to another stream and pool, and would not be reused
    return CapturedBody(scorer, GraphPool(scorer.model.device)) if scorer.captures else None


@torch.enable_grad()
def _compare(scorer: Scorer) -> Results:
    """The scores and the gradients' norms of two micro-batches. The second replays the graphs of the first."""
    batches = [
        probe_batch(scorer),
        scorer.batch_of([TRIAL_PAIR], whole=True),
    ]

    def results(capture: Capture) -> list[Tensor]:
        scorer.zero_grad()
        body = CapturedBody(scorer, capture)
        body.start_step()
        scores = torch.cat([_trained(scorer, body.with_states(batch)) for batch in batches])
        return [scores, torch.stack([weight.grad.norm() for weight in scorer.parameters() if weight.grad is not None])]

    plain = results(dry_run(scorer.model.device))
    return list(zip(results(GraphPool(scorer.model.device)), plain, strict=True))


def _trained(scorer: Scorer, batch: PackedBatch) -> Tensor:
    (scores := scorer(batch)).sum().backward()
    return scores.detach()

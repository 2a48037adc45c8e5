"""Runs a micro-batch's forward and backward passes through the model's body as two CUDA graphs.

A row is padded to one of a few lengths, each of which gets its graphs when it first occurs. The head and the loss run
as usual between the two. The graphs add to gradients at fixed addresses, so these are zeroed and never freed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import PackedBatch, to_device
from data.batching.forest import Forest
from trainers.kernels.attention import AttentionSpec, Spans
from trainers.kernels.batched_delta import ChunkPlan
from trainers.kernels.casts import keeping_casts
from trainers.kernels.delta import CHUNK, chunks_of
from trainers.kernels.graphs import Capture, GraphPool, Work, dry_run, has_other_hooks, hook_tables
from trainers.kernels.mixers import owns_convolution, passes_state
from trainers.kernels.packing import Packing, packed_as
from trainers.kernels.varlen import Layout, VarlenAttention, attend_in, has_flash, suits_kernel
from trainers.models.structure import is_reward_model
from trainers.patches.fast_path import TRIAL_PAIR, Results, proves
from trainers.scoring.flat_gradients import FlatGradients
from trainers.scoring.probe import probe_batch
from trainers.scoring.scorer import Scorer

Plans = dict[Any, Any]  # as in `Packing.plans`, and attention's layout for each window and chunk
_MIN_STEP, _MAX_STEP = 128, 512  # tokens, from one padded length to the next


def padded_length(tokens: int) -> int:
    """Up to 4,096, there are four lengths from each power of two to the next."""
    step = min(max(1 << tokens.bit_length() >> 3, _MIN_STEP), _MAX_STEP)
    return tokens + -tokens % step


@dataclass(frozen=True)
class Room:
    """The fixed sizes of the layers' plans. Kernels start a block for each part of it, so it is kept small."""

    keys_per_token: int = 1
    longest: int = 256  # in keys of one span
    spans: int = 0
    extra_chunks: int = 0  # of a delta rule, beyond those that the tokens would fill

    def grown_for(self, reaches: Iterable[Spans], chunks: int, tokens: int) -> "Room":
        sizes = [(len(spans.keys), spans.key_counts) for spans in reaches]
        longest = max([self.longest, *(1 << (max(counts) - 1).bit_length() for _, counts in sizes)])
        keys_per_token = max([self.keys_per_token, *(math.ceil(keys / tokens) for keys, _ in sizes)])
        needed = (len(counts) + math.ceil((keys_per_token * tokens - keys) / longest) for keys, counts in sizes)
        spans, extra = max([self.spans, *needed]), max(self.extra_chunks, chunks - tokens // CHUNK)
        return Room(keys_per_token, longest, spans + -spans % 8, extra + -extra % 8)

    def filled(self, spans: Spans, tokens: int) -> Layout:
        """The spare keys go to spans without queries, for which the kernel writes gradients of zero."""
        spare, added = self.keys_per_token * tokens - len(spans.keys), self.spans - len(spans.key_counts)
        counts = np.diff(np.minimum(np.arange(added + 1) * self.longest, spare)).tolist()
        keys = torch.cat([spans.keys, torch.arange(spare) % tokens])
        layout = Layout.of(Spans(keys, spans.query_counts + [0] * added, spans.key_counts + counts))
        return replace(layout, most_queries=min(self.longest, tokens), most_keys=self.longest)


class _Row:
    """The graphs of one length, with the tensors that they read and write."""

    def __init__(self, scorer: Scorer, tokens: int, room: Room, plans: Plans, capture: Capture) -> None:
        self.room, device = room, scorer.model.device
        self._inputs = inputs = torch.zeros(2, 1, tokens, dtype=torch.long, device=device)
        self._plans = plans = {key: plan.to(device) for key, plan in plans.items()}
        self._tensors = tensors = dict[str, Tensor]()  # the work must not refer to the row, which holds it

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            return attend_in(plans[spec.window, spec.chunk], query, key, value, spec)

        def forward() -> None:
            packing = Packing(Forest([]), inputs[1, 0], attend, fuses_mixers=True, plans=plans)
            with scorer.autocast(), keeping_casts(False), packed_as(packing):
                output = scorer.body(input_ids=inputs[0], position_ids=inputs[1], use_cache=False)
            tensors["states"] = output.last_hidden_state

        def backward() -> None:
            tensors["states"].backward(tensors["upstream"])
            tensors["states"] = tensors["states"].detach()

        # Each is captured when it is first needed.
        self._forward, self._backward = cache(partial(capture, forward)), cache(partial(capture, backward))

    def states(self, batch: PackedBatch, plans: Plans) -> Tensor:
        """No other graph may run before these states have been read and have passed their gradient back."""
        self._inputs.zero_()[..., : batch.forest.size] = torch.stack([batch.input_ids, batch.position_ids])
        for key, plan in plans.items():
            for fixed, fresh in zip(self._plans[key].tensors.values(), plan.tensors.values(), strict=True):
                fixed.copy_(to_device(fresh, fixed.device))
        self._forward()()
        states = self._tensors["states"].detach()
        if not torch.is_grad_enabled():
            return states
        if "upstream" not in self._tensors:
            self._tensors["upstream"] = torch.empty_like(states)
        states.requires_grad_().register_hook(partial(self._pass_back, self._backward()))
        return states

    def _pass_back(self, backward: Work, upstream: Tensor) -> None:
        self._tensors["upstream"].copy_(upstream)
        backward()


class CapturedBody:
    def __init__(self, scorer: Scorer, capture: Capture) -> None:
        self.scorer, self.gradients, self._capture, self._room = scorer, FlatGradients(scorer), capture, Room()
        self._reaches = {(call.spec.window, call.spec.chunk) for call in scorer.attention_calls}
        self._makers = {call.make_plan for call in scorer.fused_mixers}
        self._rows: dict[tuple[int, bool], _Row] = {}
        self._weights, self._hooks = list(scorer.parameters()), hook_tables(scorer)
        self._captured_as = self._state()

    def _state(self) -> list[tuple[int, bool]]:
        return [(weight.data_ptr(), weight.requires_grad) for weight in self._weights]

    @property
    def is_stale(self) -> bool:
        """Whether the model has changed in a way that a graph would miss, as when a callback adds a hook."""
        return self._state() != self._captured_as or _has_hooks(self._hooks, self._weights)

    def with_states(self, batch: PackedBatch) -> PackedBatch:
        tokens, cpu = padded_length(batch.forest.size), torch.device("cpu")
        forest = batch.forest.padded_to(tokens)
        spans = {reach: Spans.of(forest, *reach, cpu) for reach in self._reaches}
        needs = (spans.values(), len(chunks_of(forest, cpu)) if ChunkPlan.of in self._makers else 0, tokens)
        row = self._rows.get(key := (tokens, torch.is_grad_enabled()))
        if not row or row.room.grown_for(*needs) != row.room:
            chunks = row.room.extra_chunks if row else min(self._room.extra_chunks, tokens // CHUNK)  # they are costly
            row, self._room = None, replace(self._room, extra_chunks=chunks).grown_for(*needs)
        room = row.room if row else self._room
        plans: Plans = {reach: room.filled(each, tokens) for reach, each in spans.items()}
        for make in self._makers:
            count = [tokens // CHUNK + room.extra_chunks] if make == ChunkPlan.of else []
            plans[make, ()] = make(forest, cpu, *count)
        self._rows[key] = row = row or _Row(self.scorer, tokens, room, plans, self._capture)
        return replace(batch, states=row.states(batch, plans))


def _has_hooks(tables: list[dict[int, Any]], weights: Iterable[Any]) -> bool:
    return has_other_hooks(tables) or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in weights)


def can_capture(scorer: Scorer) -> bool:
    """Whether a pass has fixed shapes. A gradient in bf16 would be rounded with the same noise in every step."""
    calls, model, mixers = scorer.attention_calls, scorer.model, filter(owns_convolution, scorer.body.modules())
    return (
        scorer.attention is VarlenAttention
        and bool(scorer.logits or is_reward_model(model))
        and has_flash(model.device, scorer.precision)
        and all(suits_kernel(call.spec, call.sizes[1][1], call.sizes[2][1]) for call in calls)
        and all(scorer.fused_mixers and passes_state(mixer) for mixer in mixers)
        and all(weight.dtype == torch.float32 for weight in model.parameters() if weight.requires_grad)
    )


def captured_body(scorer: Scorer) -> CapturedBody | None:
    """Graphs for this scorer's training, if they pass their comparison."""
    if _has_hooks(hook_tables(scorer), scorer.parameters()):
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
        body.gradients.attach()
        scores = torch.cat([_trained(scorer, body.with_states(batch)) for batch in batches])
        return [scores, torch.stack([weight.grad.norm() for weight in scorer.parameters() if weight.grad is not None])]

    plain = results(dry_run(scorer.model.device))
    return list(zip(results(GraphPool(scorer.model.device)), plain, strict=True))


def _trained(scorer: Scorer, batch: PackedBatch) -> Tensor:
    (scores := scorer(batch)).sum().backward()
    return scores.detach()

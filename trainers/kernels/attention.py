"""Attention on a forest: a token sees its ancestors and what precedes it in its own segment.

Each segment's queries meet the keys of its own path, so the cost follows the sequences' lengths and not the length of
the packed row. This form goes a segment at a time, which suits a CPU and any precision.
"""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from data.batching.batches import to_device
from data.batching.forest import Forest
from trainers.kernels import chunked

T = TypeVar("T")


@dataclass(frozen=True)
class AttentionSpec:
    """The settings of one layer's attention."""

    scale: float
    window: int | None = None  # how many positions a token sees, its own included
    chunk: int | None = None  # if set, a token attends only within its own chunk of this many positions
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)  # [heads] the logits of the attention sinks

    @property
    def is_plain(self) -> bool:
        """Whether this is a plain softmax of scaled dot products, as SDPA and the variable-length kernels need."""
        return self.softcap is None and self.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Attention on [rows, heads, tokens, head size]. The mask is additive; without one, attention is causal."""
    repeats = query.shape[1] // key.shape[1]
    # Only the CPU kernel takes grouped keys together with a mask.
    grouped = repeats > 1 and query.is_cpu and spec.is_plain
    if repeats > 1 and not grouped:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if spec.is_plain:
        options: dict[str, Any] = {"is_causal": mask is None, "scale": spec.scale, "enable_gqa": grouped}
        return scaled_dot_product_attention(query, key, value, mask, **options)
    assert mask is not None
    return attention_weights(query @ key.mT * spec.scale, mask, spec).to(value.dtype) @ value


def attention_weights(logits: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """The softmax, in fp32, of scaled logits [rows, heads, queries, keys]."""
    keys = logits.shape[3]
    if spec.softcap is not None:
        logits = spec.softcap * torch.tanh(logits / spec.softcap)
    logits = logits + mask
    if spec.sinks is not None:
        sinks = spec.sinks.reshape(logits.shape[1], -1, 1)  # one for a head, or one for each of its queries
        logits = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], -1)
    return logits.softmax(-1, dtype=torch.float32)[..., :keys]


def out_of_reach(queries: Tensor, keys: Tensor, spec: AttentionSpec) -> Tensor:
    """Whether a query may not see a key, from their positions."""
    hidden = keys > queries
    if spec.window:
        hidden |= queries - keys >= spec.window
    if spec.chunk:
        hidden |= queries // spec.chunk != keys // spec.chunk
    return hidden


def within_runs(queries: Tensor, keys: Tensor, runs: Sequence[range]) -> Tensor:
    """Whether a key comes after a query, in the same run of positions."""
    inside = torch.zeros(len(queries), len(keys), dtype=torch.bool, device=keys.device)
    for run in runs:
        inside |= (queries >= run.start) & (keys > queries) & (keys < run.stop)
    return inside


def both_ways(
    output: Tensor, inputs: Sequence[Tensor], forest: Forest, runs: Sequence[range], spec: AttentionSpec
) -> Tensor:
    """Causal attention's output, redone at these runs of places so that each token also sees the rest of its run."""
    query, key, value = (part.to(output.dtype) for part in inputs)
    redone, starts = [], [segment.start for segment in forest.segments]
    for run in runs:
        segment = forest.segments[bisect(starts, run.start) - 1]
        seen = to_device(torch.from_numpy(segment.path[: segment.depth + run.stop - segment.start]), query.device)
        keys, own = torch.arange(len(seen), device=query.device), range(len(seen) - len(run), len(seen))
        hidden = out_of_reach(queries := keys[own.start :, None], keys, spec) & ~within_runs(queries, keys, [own])
        k, v = (part.index_select(2, seen) for part in (key, value))
        redone.append(attend(query[:, :, run.start : run.stop], k, v, additive(hidden, query), spec))
    places = to_device(torch.tensor([place for run in runs for place in run]), query.device)
    return output.index_copy(1, places, torch.cat(redone, 2).transpose(1, 2).to(output.dtype))


def prefer_flash_attention() -> None:
    """Turn off cuDNN's kernel, which PyTorch would choose on recent GPUs, and which plans anew for every shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def additive(hidden: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


@dataclass(frozen=True)
class Spans:
    """The packed row as spans of queries, each with the keys that it may see. Its queries align with its last keys."""

    keys: Tensor  # the places of the keys, span after span
    query_counts: list[int]
    key_counts: list[int]

    @classmethod
    def of(cls, forest: Forest, window: int | None, chunk: int | None, device: torch.device) -> "Spans":
        if chunk:
            forest = forest.cut_after(np.flatnonzero(forest.positions % chunk == chunk - 1))
        keys = []
        for segment in forest.segments:
            first = max(0, segment.depth - window + 1 if window else 0, segment.depth // chunk * chunk if chunk else 0)
            keys.append(segment.path[first:])
        places = to_device(torch.from_numpy(np.concatenate(keys)), device)
        return cls(places, [segment.length for segment in forest.segments], list(map(len, keys)))


class SegmentAttention:
    """Attention for one forest. Its layers share the spans and the masks."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self._plans: dict[Any, Any] = {}
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """[1, heads, tokens, head size] -> [1, tokens, heads, head size]"""
        spans, inputs = self.plan(Spans.of, spec, query.device), [by_token(part) for part in (query, key, value)]
        if not query.is_cpu:
            return self.by_span(inputs, spec)
        inputs = [part.to(value.dtype) for part in inputs]
        if spec.is_plain and max(spans.key_counts) <= chunked.MAX_KEYS:
            return _ShortAttention.apply(self, spec, *inputs)
        return self.by_span(inputs, spec)

    def by_span(self, inputs: list[Tensor], spec: AttentionSpec) -> Tensor:
        """From queries, keys and values, each [tokens, heads, head size]."""
        spans = self.plan(Spans.of, spec, inputs[0].device)
        # One split is cheaper than many slices, as each slice's gradient would have the size of the whole row.
        queries = inputs[0].split(spans.query_counts)
        keys, values = (part.index_select(0, spans.keys).split(spans.key_counts) for part in inputs[1:])
        outputs = []
        for parts in zip(queries, keys, values, strict=True):
            q, k, v = (part.transpose(0, 1)[None] for part in parts)
            outputs.append(attend(q, k, v, self._mask(q, k.shape[2], spec), spec).transpose(1, 2))
        return torch.cat(outputs, 1)

    def plan(self, make: Callable[..., T], spec: AttentionSpec, device: torch.device) -> T:
        """`make(forest, window, chunk, device)`, computed once for the layers of one reach."""
        if (key := (make, spec.window, spec.chunk)) not in self._plans:
            self._plans[key] = make(self.forest, spec.window, spec.chunk, device)
        return self._plans[key]

    def _mask(self, query: Tensor, keys: int, spec: AttentionSpec) -> Tensor | None:
        queries = query.shape[2]
        window = spec.window if spec.window and spec.window < keys else None
        if queries == keys and window is None and spec.is_plain:
            return None
        if (queries, keys, window) not in self._masks:
            positions = torch.arange(keys, device=query.device)
            # A span lies within one chunk.
            hidden = out_of_reach(positions[keys - queries :, None], positions, replace(spec, chunk=None))
            self._masks[queries, keys, window] = additive(hidden, query)
        return self._masks[queries, keys, window]


class _ShortAttention(torch.autograd.Function):
    """Attention on a CPU, with the backward pass of chunked.py."""

    @staticmethod
    def forward(ctx: Any, attention: SegmentAttention, spec: AttentionSpec, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.spans, ctx.spec = attention.plan(Spans.of, spec, inputs[0].device), spec
        # Without AMX, the kernel multiplies bf16 in small calls of oneDNN, which is slower than fp32.
        dtype = inputs[0].dtype if torch.cpu.get_capabilities().get("amx_bf16") else torch.float32
        with torch.autocast("cpu", enabled=False):
            return attention.by_span([part.to(dtype) for part in inputs], spec).to(inputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        spans, spec = ctx.spans, ctx.spec
        chunks = chunked.chunks_of(spans.query_counts, spans.key_counts, spec.window)
        with torch.autocast("cpu", enabled=False):
            return None, None, *chunked.gradients(upstream[0], ctx.saved_tensors, spans.keys, chunks, spec.scale)


def by_token(part: Tensor) -> Tensor:
    """[1, heads, tokens, head size] -> [tokens, heads, head size]"""
    return part.squeeze(0).transpose(0, 1)

"""Attention on a forest, on a GPU: one call of a variable-length kernel for a layer.

Each span is one of the kernel's sequences, and the kernel aligns the causal mask to the last key. FlashAttention needs
16 bits and an Ampere or later. Otherwise the memory-efficient kernel runs. Neither is compiled, so a batch of a new
shape costs nothing extra. Layers with a soft cap or sinks go to FlexAttention.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batching.batches import HoldsTensors
from data.batching.forest import Forest
from trainers.kernels import flex
from trainers.kernels.attention import AttentionSpec, SegmentAttention, Spans, by_token
from trainers.kernels.casts import compute_dtype
from trainers.kernels.linear import is_ampere

_MAX_HEAD_SIZE = 256
_CAUSAL_FROM_THE_LAST_KEY = 2


def suits_kernel(spec: AttentionSpec, key_size: int, value_size: int) -> bool:
    """Whether the kernels support such a layer."""
    return spec.is_plain and key_size == value_size <= _MAX_HEAD_SIZE and key_size % 8 == 0


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and is_ampere(device)


@dataclass(frozen=True)
class Layout(HoldsTensors):
    """Spans in the form that the kernels take."""

    keys: Tensor  # [gathered] as in `Spans`
    by_place: Tensor  # [gathered] the indices of `keys`, sorted by the place that they refer to
    first_use: Tensor  # [tokens] where each place's indices start in `by_place`
    query_bounds: Tensor  # [spans + 1] cumulative counts, which FlashAttention calls cu_seqlens
    key_bounds: Tensor
    most_queries: int  # in one span, or more
    most_keys: int

    @classmethod
    def of(cls, spans: Spans) -> "Layout":
        """On the CPU, as `spans` must be."""
        keys = spans.keys.numpy()
        uses = np.bincount(keys)
        bounds = [np.cumsum([0, *counts]) for counts in (spans.query_counts, spans.key_counts)]
        arrays = [keys, keys.argsort(kind="stable"), uses.cumsum() - uses, *bounds]
        fields: list[Any] = [torch.from_numpy(array.astype(np.int32)) for array in arrays]
        fields += [max(spans.query_counts), max(spans.key_counts)]
        return cls(*fields)


class _Gather(torch.autograd.Function):
    """Copies each span's keys or values. A shared token's gradients are summed in fp32, and in a fixed order."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return tokens.index_select(0, layout.keys)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        sums = nn.functional.embedding_bag(ctx.layout.by_place, upstream.flatten(1), ctx.layout.first_use, mode="sum")
        return sums.unflatten(1, upstream.shape[1:]), None


def flash_kernel(query: Tensor, key: Tensor, value: Tensor, layout: Layout, spec: AttentionSpec) -> Tensor:
    """What `varlen_attn` calls. Its Python wrappers take the host longer than the kernel takes the GPU."""
    sizes = (layout.query_bounds, layout.key_bounds, layout.most_queries, layout.most_keys)
    window = {"window_size_left": spec.window - 1 if spec.window else -1, "window_size_right": 0}
    kernel = torch.ops.aten._flash_attention_forward.default
    return kernel(query, key, value, *sizes, 0.0, True, False, scale=spec.scale, **window)[0]


def efficient_kernel(query: Tensor, key: Tensor, value: Tensor, layout: Layout, spec: AttentionSpec) -> Tensor:
    """It has no grouped keys, and its backward pass ignores a window."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    sizes = (layout.query_bounds, layout.key_bounds, layout.most_queries, layout.most_keys)
    kernel, mask = torch.ops.aten._efficient_attention_forward.default, _CAUSAL_FROM_THE_LAST_KEY
    return kernel(query[None], key[None], value[None], None, *sizes, 0.0, mask, True, scale=spec.scale)[0][0]


def attend_in(layout: Layout, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """[1, heads, tokens, head size] -> [1, tokens, heads, head size]"""
    dtype = compute_dtype(value)  # unfused rotary embeddings leave queries and keys in fp32
    query, key, value = (by_token(part).to(dtype) for part in (query, key, value))
    kernel = flash_kernel if has_flash(query.device, dtype) else efficient_kernel
    return kernel(query.contiguous(), _Gather.apply(key, layout), _Gather.apply(value, layout), layout, spec)[None]


def _layout(forest: Forest, window: int | None, chunk: int | None, device: torch.device) -> Layout:
    return Layout.of(Spans.of(forest, window, chunk, torch.device("cpu"))).to(device)


class VarlenAttention(SegmentAttention):
    """A layer that the kernels do not support runs one segment at a time."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if suits_kernel(spec, key.shape[3], value.shape[3]):
            layout = self.plan(_layout, spec, query.device)
            if not spec.window or spec.window >= layout.most_keys or has_flash(query.device, compute_dtype(value)):
                return attend_in(layout, query, key, value, spec)
        return super().__call__(query, key, value, spec)


class FlexAttention(VarlenAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.is_plain:
            return super().__call__(query, key, value, spec)
        inputs = [part.to(compute_dtype(value)) for part in (query, key, value)]
        return flex.attend(inputs, self.plan(flex.block_mask, spec, query.device), spec)

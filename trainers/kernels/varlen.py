"""Attention on a forest, on a GPU: one call of FlashAttention's variable-length kernel for a layer.

Each span is one of the kernel's sequences, and the kernel aligns the causal mask to the last key. Nothing is compiled,
so a batch of a new shape costs nothing extra.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainers.kernels.attention import AttentionSpec, SegmentAttention, by_token

_MAX_HEAD_SIZE = 256


def suits_kernel(spec: AttentionSpec, key_size: int, value_size: int) -> bool:
    """Whether the kernel supports such a layer. Other layers run one segment at a time."""
    return spec.is_plain and key_size == value_size <= _MAX_HEAD_SIZE


@cache
def _grouping_options(kernel: Any) -> dict[str, Any]:
    """The option for grouped-query attention. torch 2.11 has no such option, and supports grouped keys without it."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(kernel).parameters else {}


class VarlenAttention(SegmentAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if not suits_kernel(spec, key.shape[3], value.shape[3]):
            return super().__call__(query, key, value, spec)
        spans = self.spans(spec, query.device)
        # Unfused rotary embeddings leave queries and keys in fp32 under autocast.
        query, key, value = (by_token(part).to(torch.bfloat16) for part in (query, key, value))
        key, value = key.index_select(0, spans.keys), value.index_select(0, spans.keys)
        options: dict[str, Any] = {"scale": spec.scale, "window_size": (spec.window - 1 if spec.window else -1, 0)}
        options |= _grouping_options(varlen_attn)
        query_bounds, key_bounds = spans.bounds
        most = max(spans.query_counts), max(spans.key_counts)
        output = varlen_attn(query.contiguous(), key, value, query_bounds, key_bounds, *most, **options)
        assert isinstance(output, Tensor)
        return output[None]

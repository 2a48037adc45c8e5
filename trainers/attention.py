"""Attention for the packed layout: a prompt sees itself, and a response sees its prompt and itself.

It is registered with transformers as an attention implementation, and works a segment at a time, so
that its cost follows the examples' lengths and not the length of the packed row.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "preftune_packed"


class CannotPack(Exception):
    """The packed layout would not give this model's numbers. The message says why."""


@dataclass
class Packing:
    """Travels through the model's `forward` to each attention layer."""

    lengths: list[list[int]]  # for each example: its prompt's length, then each response's
    windows: list[int | None] = field(default_factory=list)  # what each layer asked for, for the probe
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)  # shared by the layers

    def mask(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """Additive, for queries that are the last of the keys."""
        if (queries, keys, window) not in self.masks:
            positions = torch.arange(keys, device=like.device)
            distance = positions[keys - queries :, None] - positions
            hidden = (distance < 0) | (distance >= (window or keys))
            self.masks[queries, keys, window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self.masks[queries, keys, window]


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        raise CannotPack("its layers do not pass arguments on to attention")
    if attention_mask is not None or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise CannotPack("its attention adds a mask, a bias or sinks of its own")
    packing.windows.append(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys = q.shape[2], k.shape[2]
        window = sliding_window if sliding_window and sliding_window < keys else None
        if softcap is not None:
            logits = softcap * torch.tanh(q @ k.mT * (scale / softcap)) + packing.mask(queries, keys, window, q)
            return logits.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        mask = None if queries == keys and window is None else packing.mask(queries, keys, window, q)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)

    # Only the CPU kernel takes grouped keys together with a mask.
    grouped = query.shape[1] != key.shape[1] and query.device.type == "cpu" and softcap is None
    if not grouped and (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # One split, not many slices: each slice's gradient would be a tensor of the whole row's size.
    sizes = [size for example in packing.lengths for size in example]
    segments = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    outputs = []
    for example in packing.lengths:
        prompt_q, prompt_k, prompt_v = next(segments)
        outputs.append(attend(prompt_q, prompt_k, prompt_v))
        for _ in example[1:]:
            q, k, v = next(segments)
            outputs.append(attend(q, torch.cat([prompt_k, k], 2), torch.cat([prompt_v, v], 2)))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


AttentionInterface.register(NAME, packed_attention)

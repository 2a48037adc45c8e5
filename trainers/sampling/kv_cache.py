"""The KV cache of continuous batching, and the attention that reads it.

A prompt has a slot, which its completions' queries read together. Each unfinished completion has a row for its own
tokens. One softmax spans both.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from data.batching.batches import to_device
from trainers.kernels.attention import AttentionSpec, additive, attention_weights, out_of_reach
from trainers.kernels.linear import product_in_fp32

_ALIGNMENT = 16  # tokens. A GPU's fastest products need aligned sizes.
_MIN_GROWTH = 64  # tokens
Layers = list[list[Tensor]]  # for each attention layer, its keys and its values


def _aligned(tokens: int) -> int:
    return tokens + -tokens % _ALIGNMENT


def cache_dtype(value: Tensor) -> torch.dtype:
    """Other devices than CUDA would round the logits of a bf16 product, and a CPU compiles one for each new length."""
    return value.dtype if value.is_cuda else torch.float32


class Table:
    """Keys and values, each [rows, key heads, tokens, head size]. A layer's are allocated when it first runs."""

    def __init__(self, rows: int = 0, tokens: int = 0) -> None:
        self.rows, self.tokens, self.layers = rows, _aligned(tokens), Layers()
        self.allocations = 0  # how often it has grown, which moves its tensors

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if number == len(self.layers):
            shapes = ((self.rows, part.shape[1], self.tokens, part.shape[3]) for part in (key, value))
            self.layers.append([value.new_zeros(shape, dtype=cache_dtype(value)) for shape in shapes])
        return self.layers[number]

    def grow(self, rows: int, tokens: int, most_rows: int, most_tokens: int) -> None:
        """Make room for these rows and tokens. Most completions end far below their limit, so it comes in steps."""
        if rows <= self.rows and tokens <= self.tokens:
            return
        kept = (slice(min(self.rows, rows)), slice(None), slice(min(self.tokens, tokens)))
        self.rows, self.tokens = most_rows, _aligned(min(most_tokens, tokens + max(tokens // 2, _MIN_GROWTH)))
        self.allocations += 1
        for layer in self.layers:
            for at, old in enumerate(layer):
                layer[at] = old.new_zeros(self.rows, old.shape[1], self.tokens, old.shape[3])
                layer[at][kept] = old[kept]

    def move(self, source: int, target: int, tokens: int) -> None:
        for part in (part for layer in self.layers for part in layer) if tokens else ():
            part[target, :, :tokens] = part[source, :, :tokens]

    def copy_of(self, row: int, tokens: slice) -> Layers:
        return [[part[row, :, tokens].clone() for part in layer] for layer in self.layers]


class CacheShape(NamedTuple):
    """The part of the tables that a pass reads."""

    slots: int
    width: int  # rows in a slot
    prompt_tokens: int
    own_tokens: int


class CachedAttention:
    """The attention of one new token in each row. Its layers share the indices and the masks."""

    def __init__(self, slots: Tensor, ranks: Tensor, prompts: Tensor, own: Tensor, shape: CacheShape) -> None:
        """For each row: its prompt's slot, its rank there, that prompt's length, and its own tokens in the cache."""
        self.slots, self.ranks, self.prompts, self.own = slots, ranks, prompts, own
        self.used, self.width, self.sizes = shape.slots, shape.width, (shape.prompt_tokens, shape.own_tokens)
        self.rows = torch.arange(len(slots), device=slots.device)
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}

    @classmethod
    def of(cls, slots: Sequence[int], prompts: Sequence[int], own: Sequence[int], device: torch.device) -> Self:
        """In the smallest shape that holds these rows."""
        taken, ranks = [0] * (max(slots) + 1), []
        for slot in slots:
            ranks.append(taken[slot])
            taken[slot] += 1
        shape = CacheShape(len(taken), max(taken), _aligned(max(prompts)), _aligned(max(own) + 1))
        indices = to_device(torch.tensor([slots, ranks, prompts, own]), device)
        return cls(indices[0], indices[1], indices[2], indices[3], shape)

    def __call__(self, fresh: list[Tensor], prompts: list[Tensor], own: list[Tensor], spec: AttentionSpec) -> Tensor:
        """[1, rows, heads, head size], from the new queries, keys and values, each [rows, heads, head size]."""
        query, *fresh = (part.to(own[0].dtype) for part in fresh)
        for stored, part in zip(own, fresh, strict=True):
            stored[self.rows, :, self.own] = part
        shared_keys, shared_values = (part[: self.used, :, : self.sizes[0]] for part in prompts)
        keys, values = (part[: len(query), :, : self.sizes[1]] for part in own)
        query, scale = query.unflatten(1, (keys.shape[1], -1)), spec.scale
        if query.dtype == torch.float16:  # an older GPU writes the products in fp16, where some models' would overflow
            query, scale = query / 16, scale * 16
        logits = torch.cat([self._by_slot(query, shared_keys.mT), _product(query, keys.mT)], 3).mul_(scale)
        of_prompt, of_own = (
            attention_weights(logits, self._mask(spec, logits), spec).to(query.dtype).split(self.sizes, 3)
        )
        return self._by_slot(of_prompt, shared_values).add_(_product(of_own, values)).flatten(1, 2)[None]

    def _by_slot(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its slot's matrix, which is read once for all the slot's rows."""
        spread = rows.new_zeros(self.used, rows.shape[1], self.width, *rows.shape[2:])
        spread[self.slots, :, self.ranks] = rows
        return _product(spread.flatten(2, 3), matrices).unflatten(2, (self.width, -1))[self.slots, :, self.ranks]

    def _mask(self, spec: AttentionSpec, like: Tensor) -> Tensor:
        if (spec.window, spec.chunk) not in self._masks:
            lengths, now = self.prompts[:, None], (self.prompts + self.own)[:, None]
            in_prompt, in_own = (torch.arange(size, device=like.device) for size in self.sizes)
            positions = torch.cat([torch.where(in_prompt < lengths, in_prompt, now + 1), lengths + in_own], 1)
            self._masks[spec.window, spec.chunk] = additive(out_of_reach(now, positions, spec), like)[:, None, None]
        return self._masks[spec.window, spec.chunk]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in fp32."""
    if left.dtype == torch.float32:
        return left @ right
    return product_in_fp32(left.flatten(0, 1), right.flatten(0, 1)).unflatten(0, left.shape[:2])

"""Gradient buffers: the gradients of the vocabulary-sized weights are accumulated in place.

Autograd would allocate a new vocabulary x width tensor for the embedding, and another for the head, in every
micro-batch. If such a weight already has a `.grad`, the two layers add to that buffer and return no gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from trainers.runtime.rounding import stochastic_round_into


def allocate_gradient_buffers(model: PreTrainedModel) -> None:
    """Give the unsharded embedding and head zeroed gradient buffers before a step's first backward pass."""
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        if layer.weight.requires_grad and layer.weight.grad is None:
            layer.weight.grad = torch.zeros_like(layer.weight)


def gradient_buffer(weight: Tensor) -> Tensor | None:
    return weight.grad if weight.is_leaf and weight.requires_grad else None


def look_up_in_place(model: PreTrainedModel) -> None:
    """Make the embedding add to its gradient buffer. Only the lookup is replaced, as some layers also scale it."""

    def replaced(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with Lookups():
            return forward(*args, **kwargs)

    layer = model.get_input_embeddings()
    layer.forward = partial(replaced, layer.forward)


def fp32_placeholder(weight: Tensor) -> Tensor:
    """A placeholder for a 16-bit table that is too large to upcast. `Lookups` reads its `narrow_weight` instead."""
    return weight.new_full((), torch.nan, dtype=torch.float32).expand(weight.shape)


class Lookups(TorchFunctionMode):
    """A context in which lookups add to a gradient buffer, and read a placeholder's rows from its table, in fp32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        plain = not any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        if function is nn.functional.embedding and plain:
            ids, seen = args
            weight = getattr(seen, "narrow_weight", seen)
            if weight is not seen or gradient_buffer(weight) is not None:
                return _Lookup.apply(ids, weight, options.get("padding_idx"), seen.dtype)
        if function.__name__ != "__get__":  # any other use of a placeholder needs the whole table
            args = [item.narrow_weight.float() if hasattr(item, "narrow_weight") else item for item in args]
        return function(*args, **options)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return nn.functional.embedding(ids, weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor | None, None, None]:
        (ids,), buffer = ctx.saved_tensors, gradient_buffer(ctx.weight)
        if ctx.padding is not None:  # the padding row is not trained
            upstream = upstream.masked_fill(ids[..., None] == ctx.padding, 0)
        total = torch.zeros_like(ctx.weight) if buffer is None else buffer
        _add_rows(total, ids.flatten(), upstream.flatten(0, -2))
        return None, total if buffer is None else None, None, None


def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    """total[ids] += rows. In bf16, each id's rows are summed in fp32 and rounded once, stochastically."""
    if total.dtype != torch.bfloat16:
        total.index_add_(0, ids, rows)
        return
    ordered = ids.sort().values
    first = torch.searchsorted(ordered, ids)  # one index for each id. `unique` would make the host wait.
    sums = total[ordered]
    stochastic_round_into(sums, sums.float().index_add_(0, first, rows.float()))
    total[ids] = sums[first]

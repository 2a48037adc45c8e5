"""Reserves the memory of a step's weight gradients on a CPU, before its first forward pass.

A gradient that is allocated during the backward pass lands between that pass's activations. It outlives them, so the
next micro-batch finds the heap in pieces and must grow it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_reserved: dict[Tensor, Tensor] = {}


@contextmanager
def reserved_gradients(model: nn.Module) -> Iterator[None]:
    """Reserve memory for each trained linear layer's first gradient. A layer that no token reaches still gets none."""
    for layer in model.modules():
        weight = layer.weight if type(layer) in (nn.Linear, Conv1D) else None
        if weight is not None and weight.requires_grad and weight.grad is None and weight.dtype == torch.float32:
            _reserved[weight] = weight.new_empty(weight.shape)
    try:
        yield
    finally:
        _reserved.clear()


def take_reserved(weight: Tensor) -> Tensor | None:
    """The uninitialized memory that was reserved for this weight's gradient, if any. It is given out once."""
    return _reserved.pop(weight, None)

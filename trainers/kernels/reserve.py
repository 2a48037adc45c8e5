"""Reserves the memory of a step's weight gradients on a CPU, before its first forward pass.

A gradient that is allocated during the backward pass lands between that pass's activations. It outlives them, so the
next micro-batch finds the heap in pieces and must grow it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_reserved: dict[Tensor, Tensor] = {}


@contextmanager
def reserved_gradients(model: nn.Module) -> Iterator[None]:
    """Reserve memory for each trained linear layer's first gradient. A layer that no token reaches still gets none."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    trained = (layer.weight for layer in layers if layer.weight.requires_grad)
    wanted = (weight for weight in trained if weight.grad is None and weight.dtype == torch.float32)
    _reserved.update({weight: weight.new_empty(weight.shape) for weight in wanted})
    try:
        yield
    finally:
        _reserved.clear()


def take_reserved(weight: Tensor) -> Tensor | None:
    """The uninitialized memory that was reserved for this weight's gradient, if any. It is given out once."""
    return _reserved.pop(weight, None)

"""Giving layers other parameters for the length of a call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def swapped_parameters(others: Mapping[tuple[Any, str], Tensor]) -> Iterator[None]:
    """Set each (layer, name) to a tensor, which need not be a `Parameter`, so that gradients can flow through it."""
    before = {(layer, name): layer._parameters[name] for layer, name in others}
    try:
        for (layer, name), tensor in others.items():
            layer._parameters[name] = tensor
        yield
    finally:
        for (layer, name), weight in before.items():
            layer._parameters[name] = weight

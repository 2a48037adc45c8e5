"""Casts that are made once: of a weight for all micro-batches of a step, and of an input that layers share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_kept: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("casts", default=None)


@contextmanager
def keeping_casts(keep: bool = True) -> Iterator[None]:
    """A context in which no weight changes, so that `cast_weight` may keep its results. Without `keep`, it may not."""
    outer = _kept.get()
    before = _kept.set(None if not keep else {} if outer is None else outer)
    try:
        yield
    finally:
        _kept.reset(before)


def cast_weight(weight: Tensor, dtype: torch.dtype, rows: slice | None = None) -> Tensor:
    """A weight, or some of its rows, in `dtype`. It is for use outside autograd."""
    kept = _kept.get()
    if kept is not None and weight.itemsize > dtype.itemsize and isinstance(weight, nn.Parameter):
        weight = kept[weight] if weight in kept else kept.setdefault(weight, weight.detach().to(dtype))
    return (weight if rows is None else weight[rows]).to(dtype)


def autocast_to(precision: torch.dtype, device: torch.device, keep_casts: bool = False) -> AbstractContextManager[Any]:
    is_wide = precision == torch.float32
    return nullcontext() if is_wide else torch.autocast(device.type, precision, cache_enabled=keep_casts)


def compute_dtype(like: Tensor) -> torch.dtype:
    """Autocast's type on the tensor's device, or the tensor's own where autocast is off."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype


def cast_input(hidden: Any) -> Tensor:
    """A layer's input in autocast's type. The projections that read one tensor share its cast, and save it once."""
    if hidden.dtype == (dtype := compute_dtype(hidden)):
        return hidden
    state = None if hidden.is_inference() else (hidden._version, torch.is_grad_enabled())
    if state is None or getattr(hidden, "cast_at", None) != state:
        hidden.cast_at, hidden.cast = state, hidden.to(dtype)
    return hidden.cast

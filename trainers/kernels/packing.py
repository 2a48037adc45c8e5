"""Runs a transformers model on a packed row: every layer that mixes tokens consults the current `Packing`.

Attention does so as a registered attention implementation, and convolution and recurrent layers through `Mixer`. The
packing is a context variable, because many models do not pass extra arguments on to those layers.

A token's "place" is its index in the packed row. Its "position" is its index in its own sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from data.batching.forest import Forest
from trainers.kernels.attention import AttentionSpec, both_ways

NAME = "preftune_packed"
T = TypeVar("T")
Attention = Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor]
# Runs a convolution or recurrent layer on [rows, tokens, width], optionally with the model's own cache.
RunMixer = Callable[..., Tensor]


class CannotPack(Exception):
    """The packed layout would not give this model's numbers. The message says why."""


@dataclass(frozen=True)
class AttentionCall:
    layer: int | None  # the layer's index, if the layer stores it
    spec: AttentionSpec
    sizes: tuple[tuple[int, int], ...]  # the heads and the head size of its queries, keys and values


@dataclass(frozen=True)
class MixerCall:
    """A call of a convolution or a delta rule in the form for a GPU: `function(*arguments, plan, fused)`."""

    function: Callable[..., Tensor]
    make_plan: Callable[..., Any]
    signature: tuple[Any, ...]


@dataclass(frozen=True)
class RowImages:
    """What a packed row's images put into it."""

    places: Tensor  # [features] in ascending order, on the CPU
    features: Tensor | None  # [layers, features, width], as in `Encoding`
    offsets: Tensor | None  # [3, tokens] with multimodal RoPE, each token's rotary positions less its position
    two_way_layers: frozenset[int]  # in which a run of features also attends to its later ones

    @cached_property
    def runs(self) -> list[range]:
        parts = np.split(places := self.places.numpy(), np.flatnonzero(np.diff(places) > 1) + 1)
        return [range(part[0], part[-1] + 1) for part in parts if len(part)]


@dataclass
class Packing:
    """One forward pass over a packed row."""

    forest: Forest
    positions: Tensor  # [tokens]
    attention: Attention
    needed: Tensor | None = None  # the places whose final hidden state is read, if the others may be skipped
    # In sampling, the function that runs a layer that keeps a state between passes.
    mix: Callable[[nn.Module, RunMixer, Tensor], Tensor] | None = None
    fuses_mixers: bool = False
    images: RowImages | None = None
    plans: dict[Any, Any] = field(default_factory=dict)
    attention_calls: list[AttentionCall] = field(default_factory=list)
    rotation_calls: set[Any] = field(default_factory=set)  # the rotary calls that could be fused
    mixer_calls: int = 0
    batched_calls: set[MixerCall] = field(default_factory=set)

    @property
    def position_ids(self) -> Tensor:
        """[1, tokens], or with images under multimodal RoPE [3, 1, tokens]."""
        offsets = self.images.offsets if self.images else None
        return self.positions[None] if offsets is None else (self.positions + offsets)[:, None]

    def two_way_runs(self, layer: int | None) -> list[range]:
        return self.images.runs if self.images and layer in self.images.two_way_layers else []

    def plan(self, make: Callable[..., T], *settings: Any) -> T:
        """`make(forest, device, *settings)`, computed once for all layers."""
        if (make, settings) not in self.plans:
            self.plans[make, settings] = make(self.forest, self.positions.device, *settings)
        return self.plans[make, settings]


_current: ContextVar[Packing | None] = ContextVar("packing", default=None)
current_packing = _current.get


@contextmanager
def packed_as(packing: Packing | None) -> Iterator[None]:
    before = _current.set(packing)
    try:
        yield
    finally:
        _current.reset(before)


def when_packed(packed_form: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a transformers function so that it calls `packed_form(packing, original, ...)` while there is a packing.

    At any other time, and so for any other user of transformers in this process, the wrapper calls the original.
    """
    if hasattr(original, "packed_form"):
        return original

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        packing = current_packing()
        return original(*args, **kwargs) if packing is None else packed_form(packing, original, *args, **kwargs)

    dispatch.packed_form = packed_form  # type: ignore[attr-defined]
    return dispatch


def packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    packing = current_packing()
    if packing is None:
        raise CannotPack("it has attention inside a convolution or recurrent layer")
    if attention_mask is not None or others.get("position_bias") is not None:
        raise CannotPack("its attention adds a mask or a bias of its own")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _temper_by_position(module, query, packing.positions)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    spec = AttentionSpec(scale, sliding_window, _chunk_size(module), softcap, s_aux)
    sizes = tuple((part.shape[1], part.shape[3]) for part in (query, key, value))
    packing.attention_calls.append(AttentionCall(layer := getattr(module, "layer_idx", None), spec, sizes))
    output = packing.attention(query, key, value, spec)
    if packing.forest.segments and (runs := packing.two_way_runs(layer)):
        output = both_ways(output, (query, key, value), packing.forest, runs, spec)
    return output, None


def _chunk_size(module: Any) -> int | None:
    """The layer's attention chunk size, which transformers passes only to the mask."""
    config = getattr(module, "config", None)
    size = getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None)
    return size if size and (kinds is None or kinds[module.layer_idx] == "chunked_attention") else None


def _temper_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its place in the row. Rescale it by its position instead."""

    def factor(at: Tensor) -> Tensor:
        return 1 + module.attn_scale * torch.log1p(((at + 1) // module.floor_scale).float())

    places = torch.arange(len(positions), device=positions.device)
    return query * (factor(positions) / factor(places))[:, None].to(query.dtype)


AttentionInterface.register(NAME, packed_attention)

"""Three ways to hold fewer activations, none of which changes a result.

A checkpointed block keeps only its input, and runs again in the backward pass. A tiled feed-forward layer does the same
for a few thousand tokens at a time, so its wide tensors never exist for a whole long example. And a block's input can
wait in the host's memory.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trainers.kernels.packing import packed_as
from trainers.models.structure import blocks, feed_forward

TILE_TOKENS = 2048


@dataclass(frozen=True)
class Checkpointing:
    blocks: bool = False
    tile: int | None = None  # the most tokens that a feed-forward layer takes at once
    offload: bool = False

    def savings(self) -> int:
        """How many of the three ways it takes."""
        return self.blocks + bool(self.tile) + self.offload

    def __str__(self) -> str:
        used = {"checkpointing": self.blocks, "tiled feed-forward layers": self.tile, "offloading": self.offload}
        return ", ".join(name for name, on in used.items() if on) or "no checkpointing"


@dataclass
class Switch:
    """What a model's blocks read at each call, so that a run can change it between passes."""

    setting: Checkpointing


def checkpoint_blocks(model: PreTrainedModel) -> Switch:
    """Recompute each block in the backward pass. transformers' own switch needs train mode, and so dropout."""
    switch = Switch(Checkpointing(blocks=True))
    for block in blocks(model):
        block.forward = partial(_recomputed, switch, block.forward)
        if (layer := feed_forward(block)) is not None:
            layer.forward = partial(_tiled, switch, layer.forward)
    return switch


def _recomputed(switch: Switch, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (switch.setting.blocks and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    # These hooks see only the block's inputs: `checkpoint` sets its own for all that the block saves.
    with saved_tensors_hooks(_to_host, _from_host) if switch.setting.offload else nullcontext():
        # The second run must find the packing of the first.
        return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Copy a hidden state out. Not to pinned memory, whose blocks are rounded up to a power of two and never freed."""
    is_state = tensor.is_floating_point() and tensor.ndim == 3  # a mask is shared by all blocks, and stays
    return tensor.detach().to("cpu", copy=True) if is_state else tensor, tensor.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1])


def _tiled(switch: Switch, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The layer on a tile of tokens at a time, if it takes nothing but their states. It must not mix them."""
    tile = switch.setting.tile
    if not tile or kwargs or len(args) != 1 or args[0].shape[:-1].numel() <= tile:
        return forward(*args, **kwargs)
    (hidden,) = args

    def on_tile(tokens: Tensor) -> Any:
        with packed_as(None):  # whose places are those of the whole row
            return forward(tokens[None] if hidden.ndim == 3 else tokens)

    run = partial(checkpoint, on_tile, use_reentrant=False) if torch.is_grad_enabled() else on_tile
    outputs = [run(tokens) for tokens in hidden.flatten(0, -2).split(tile)]
    others = outputs[0][1:] if isinstance(outputs[0], tuple) else None  # a router's scores, which its block drops
    states = [output if others is None else output[0] for output in outputs]
    joined = torch.cat(states, -2)
    joined = joined.view(hidden.shape) if joined.ndim == hidden.ndim else joined
    return joined if others is None else (joined, *[None] * len(others))

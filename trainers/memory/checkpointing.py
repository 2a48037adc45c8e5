"""Three ways to hold fewer activations, none of which changes a result.

A checkpointed block saves only its input, and is recomputed in the backward pass. A tiled feed-forward layer does the
same for a few thousand tokens at a time, so its wide tensors never exist for a whole long example. Offloading moves a
block's saved input to the host's memory.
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
    tile: int | None = None  # the maximum number of tokens that a feed-forward layer takes at once
    offload: bool = False

    def savings(self) -> int:
        """How many of the three methods are on."""
        return self.blocks + bool(self.tile) + self.offload

    def __str__(self) -> str:
        used = {"checkpointing": self.blocks, "tiled feed-forward layers": self.tile, "offloading": self.offload}
        return ", ".join(name for name, on in used.items() if on) or "no checkpointing"


@dataclass
class CheckpointSwitch:
    """The blocks read this setting at each call, so a run can change it between passes."""

    setting: Checkpointing


def checkpoint_blocks(model: PreTrainedModel) -> CheckpointSwitch:
    """Recompute each block in the backward pass. transformers' own option needs train mode, which enables dropout."""
    switch = CheckpointSwitch(Checkpointing(blocks=True))
    for block in blocks(model):
        block.forward = partial(_recomputed, switch, block.forward)
        if (layer := feed_forward(block)) is not None:
            layer.forward = partial(_tiled, switch, layer.forward)
    return switch


def _recomputed(switch: CheckpointSwitch, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (switch.setting.blocks and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    # These hooks see only the block's inputs: `checkpoint` sets its own for all that the block saves.
    with saved_tensors_hooks(_to_host, _from_host) if switch.setting.offload else nullcontext():
        # The recomputation must see the same packing as the first pass.
        return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Offload a hidden state. Pinned memory is avoided: its blocks round up to a power of two and are never freed."""
    is_state = tensor.is_floating_point() and tensor.ndim == 3  # a mask is shared by all blocks, so it stays
    return tensor.detach().to("cpu", copy=True) if is_state else tensor, tensor.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1])


def _tiled(switch: CheckpointSwitch, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the layer on one tile of tokens at a time, if hidden states are its only input. It must not mix tokens."""
    tile = switch.setting.tile
    if not tile or kwargs or len(args) != 1 or args[0].shape[:-1].numel() <= tile:
        return forward(*args, **kwargs)
    (hidden,) = args

    def on_tile(tokens: Tensor) -> Any:
        with packed_as(None):  # the packing's places refer to the whole row
            return forward(tokens[None] if hidden.ndim == 3 else tokens)

    run = partial(checkpoint, on_tile, use_reentrant=False) if torch.is_grad_enabled() else on_tile
    outputs = [run(tokens) for tokens in hidden.flatten(0, -2).split(tile)]
    others = outputs[0][1:] if isinstance(outputs[0], tuple) else None  # a router's scores, which the block discards
    states = [output if others is None else output[0] for output in outputs]
    joined = torch.cat(states, -2)
    joined = joined.view(hidden.shape) if joined.ndim == hidden.ndim else joined
    return joined if others is None else (joined, *[None] * len(others))

"""A short causal convolution on a forest, in which a token's earlier inputs are its ancestors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from data.batching.batches import HoldsTensors
from data.batching.forest import Forest
from trainers.kernels.compiling import differentiable, without_autocast


@dataclass(frozen=True)
class Parents(HoldsTensors):
    places: Tensor  # [tokens] the place of each token's parent, or -1 for a root

    @classmethod
    def of(cls, forest: Forest, device: torch.device) -> "Parents":
        places = np.arange(forest.size) - 1
        for segment in forest.segments:
            places[segment.start] = -1 if segment.parent is None else segment.parent
        return cls(torch.from_numpy(places)).to(device)


def convolve(
    tokens: Tensor,  # [tokens, channels]
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    parents: Parents,
    fused: bool = False,
) -> Tensor:
    """By gathering each token's inputs, which suits a GPU."""
    with without_autocast(tokens):
        step = differentiable(_gathered) if fused else _gathered
        return step(tokens, weight, bias, activation, dilation, parents.places)[0]


def _gathered(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int, parents: Tensor
) -> tuple[Tensor]:
    line = [torch.arange(tokens.shape[0], device=tokens.device)]
    for _ in range((weight.shape[1] - 1) * dilation):
        line.append(torch.where(line[-1] < 0, -1, parents[line[-1]]))
    places = torch.stack(line[::-dilation], 1)
    inputs = torch.where(places[..., None] < 0, 0, tokens.float()[places])
    return (activated((inputs * weight.T).sum(1), bias, activation).to(tokens.dtype),)


def activated(output: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    output = output if bias is None else output + bias
    return output if activation is None else ACT2FN[activation](output)


@dataclass(frozen=True)
class SegmentStarts:
    """The first tokens of each segment. Their earlier inputs are ancestors, not the preceding tokens of the row."""

    places: Tensor  # [starts]
    inputs: Tensor  # [starts, taps] the places that each token reads, its own last
    present: Tensor  # [starts, taps, 1] 0 for an input that would precede the root

    @classmethod
    def of(cls, forest: Forest, device: torch.device, reach: int) -> "SegmentStarts":
        windows = []
        for segment in forest.segments:
            path = np.concatenate([np.full(reach, -1), segment.path])
            windows += [path[at : at + reach + 1] for at in range(segment.depth, len(segment.path))[: max(reach, 1)]]
        inputs = torch.from_numpy(np.stack(windows))
        return cls(inputs[:, -1], inputs.clamp(min=0), (inputs >= 0)[..., None].float())


class ShiftedProducts(torch.autograd.Function):
    """A causal depthwise convolution of [tokens, channels] on a CPU: shifted products, corrected at the starts."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, starts: SegmentStarts) -> Tensor:
        taps = weight.T.contiguous()
        ctx.save_for_backward(tokens, taps)
        ctx.starts, tokens = starts, tokens.float()
        output = tokens * taps[-1]
        for back in range(1, len(taps)):
            output[back:].addcmul_(tokens[:-back], taps[-1 - back])
        output[starts.places] = (tokens[starts.inputs] * starts.present * taps).sum(1)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (tokens, taps), starts = ctx.saved_tensors, ctx.starts
        at_starts = upstream[starts.places, None] * starts.present
        upstream = upstream.index_fill(0, starts.places, 0)
        to_tokens = upstream * taps[-1]
        for back in range(1, len(taps)):
            to_tokens[:-back].addcmul_(upstream[back:], taps[-1 - back])
        to_tokens.index_add_(0, starts.inputs.flatten(), (at_starts * taps).flatten(0, 1))
        if not ctx.needs_input_grad[1]:
            return to_tokens, None, None
        tokens = tokens.float()
        to_taps = (at_starts * tokens[starts.inputs]).sum(0)
        for back in range(min(len(taps), len(tokens))):
            to_taps[-1 - back] += (upstream[back:] * tokens[: len(tokens) - back]).sum(0)
        return to_tokens, to_taps.T, None

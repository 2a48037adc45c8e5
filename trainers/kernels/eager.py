"""Norms, gated activations and linear layers for a CPU, with few passes over memory and few saved tensors.

Nothing is compiled. A product runs in its input's type, and a norm in fp32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trainers.kernels.casts import cast_weight
from trainers.kernels.compiling import without_autocast
from trainers.kernels.linear import product, weight_gradient


def _inverse_root_mean_square(hidden: Tensor, epsilon: float) -> Tensor:
    norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


def _rms_norm_gradients(upstream: Tensor, hidden: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight."""
    both = upstream * hidden
    with without_autocast(both):
        along = (both @ weight)[..., None].mul_(factor.square()).div_(-len(weight))
        return (upstream * weight).addcmul_(hidden, along).mul_(factor), factor.flatten() @ both.flatten(0, -2)


class RMSNorm(torch.autograd.Function):
    """RMSNorm that saves no copy of its input and makes half the passes over memory. PyTorch fuses it only on GPUs."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = _inverse_root_mean_square(wide := hidden.float(), epsilon)
        ctx.save_for_backward(hidden, weight, factor)
        return (wide * factor).mul_(weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_rms_norm_gradients(*(part.float() for part in (upstream, *ctx.saved_tensors))), None


class GatedRMSNorm(torch.autograd.Function):
    """RMSNorm times silu(gate). It saves only its two inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = _inverse_root_mean_square(wide := hidden.float(), epsilon)
        ctx.save_for_backward(hidden, gate, weight, factor)
        return nn.functional.silu(gate.float()).mul_(wide).mul_(factor).mul_(weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        upstream, hidden, gate, weight, factor = (part.float() for part in (upstream, *ctx.saved_tensors))
        to_gate = torch.ops.aten.silu_backward((upstream * hidden).mul_(factor).mul_(weight), gate)
        to_hidden, to_weight = _rms_norm_gradients(nn.functional.silu(gate).mul_(upstream), hidden, weight, factor)
        return to_hidden, to_gate, to_weight, None


class GatedProjection(torch.autograd.Function):
    """(silu(gate) * up) @ weight.T. It saves two wide tensors for the backward pass, where autograd saves four."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        cast = cast_weight(weight, gate.dtype)
        ctx.save_for_backward(gate, up, weight, None if cast is weight else cast)
        return product(nn.functional.silu(gate).mul_(up), cast.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight, cast = ctx.saved_tensors
        active = nn.functional.silu(gate)
        to_weight = weight_gradient(weight, upstream, active * up) if ctx.needs_input_grad[2] else None
        to_product = product(upstream, weight if cast is None else cast)
        to_up = active.mul_(to_product)
        return torch.ops.aten.silu_backward(to_product.mul_(up), gate), to_up, to_weight


class Linear(torch.autograd.Function):
    """A linear layer. If `transposed`, its weight is [inputs, outputs], as in GPT-2."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.transposed, cast = transposed, cast_weight(weight, hidden.dtype)
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight, None if cast is weight else cast)
        bias = None if bias is None else bias.to(hidden.dtype)
        # Detached, because the model could not modify a view in place.
        return product(hidden, cast if transposed else cast.T, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, cast), needs = ctx.saved_tensors, ctx.needs_input_grad
        cast = weight if cast is None else cast
        to_hidden = product(upstream, cast.T if ctx.transposed else cast) if needs[0] else None
        sides = (hidden, upstream) if ctx.transposed else (upstream, hidden)
        to_weight = weight_gradient(weight, *sides) if needs[1] else None
        return to_hidden, to_weight, upstream.flatten(0, -2).sum(0) if needs[2] else None, None

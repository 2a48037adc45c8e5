"""A block's norms, gated activation and products, fused to make few passes over memory. For a GPU in 16 bits.

The forward and backward passes are explicit. The operations between matrix products are compiled as small functions,
so no code of transformers, peft, FSDP or checkpointing is traced, and a new number of tokens causes no recompilation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainers.kernels.casts import compute_dtype
from trainers.kernels.compiling import compiled, differentiable
from trainers.kernels.linear import weight_gradient


def _rows(tensor: Any) -> Any:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])


@compiled
def _norm(
    hidden: Tensor, added: Tensor | None, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    total = hidden if added is None else hidden + added
    factor = (total.float().square().mean(1, keepdim=True) + epsilon).rsqrt()
    return (total.float() * factor * (weight.float() + offset)).to(dtype), factor, None if added is None else total


@compiled
def _norm_to_input(
    upstream: Tensor,
    total: Tensor,
    factor: Tensor,
    weight: Tensor,
    offset: float,
    to_stream: Tensor | None,
    dtypes: tuple[torch.dtype, ...],
) -> list[Tensor]:
    unit, scaled = total.float() * factor, upstream.float() * (weight.float() + offset)
    gradient = (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * factor
    return [(gradient if to_stream is None else gradient + to_stream).to(dtype) for dtype in dtypes]


@compiled
def _norm_to_weight(upstream: Tensor, total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (upstream.float() * total.float() * factor).sum(0).to(dtype)


class AddAndNorm(torch.autograd.Function):
    """Returns the RMSNorm of `hidden + added`, times `weight + offset`, in `dtype`, and that sum, which it saves.

    If the residual stream continues from the returned sum, its gradient is added in the norm's own backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        added: Tensor | None,
        weight: Tensor,
        offset: float,
        epsilon: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        normed, factor, total = _norm(_rows(hidden), _rows(added), weight, offset, epsilon, dtype)
        total = hidden if total is None else total.view(hidden.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(_rows(total), factor, weight)
        ctx.offset, ctx.has_added = offset, added is not None
        ctx.dtypes = tuple(dict.fromkeys(part.dtype for part in (hidden, added) if part is not None))
        return normed.view(hidden.shape).detach(), total.detach()  # views could not be modified in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, to_stream: Tensor | None) -> tuple[Tensor | None, ...]:
        (total, factor, weight), rows = ctx.saved_tensors, _rows(upstream).contiguous()
        gradients = _norm_to_input(rows, total, factor, weight, ctx.offset, _rows(to_stream), ctx.dtypes)
        to_added = gradients[-1].view(upstream.shape) if ctx.has_added else None
        to_weight = _norm_to_weight(rows, total, factor, weight.dtype) if ctx.needs_input_grad[2] else None
        return gradients[0].view(upstream.shape), to_added, to_weight, None, None, None


def _active(gate: Tensor, is_silu: bool) -> Tensor:
    return nn.functional.silu(gate) if is_silu else nn.functional.gelu(gate, approximate="tanh")


@compiled
def _gate(gate: Tensor, up: Tensor, is_silu: bool) -> Tensor:
    return (_active(gate.float(), is_silu) * up).to(up.dtype)


@compiled
def _gate_to_inputs(upstream: Tensor, gate: Tensor, up: Tensor, is_silu: bool) -> tuple[Tensor, Tensor]:
    to_active, wide = upstream.float() * up, gate.float()
    if is_silu:
        to_gate = torch.ops.aten.silu_backward(to_active, wide)
    else:
        to_gate = torch.ops.aten.gelu_backward(to_active, wide, approximate="tanh")
    return to_gate.to(gate.dtype), (_active(wide, is_silu) * upstream).to(up.dtype)


class Gate(torch.autograd.Function):
    """silu(gate) * up, or the same with the tanh form of GELU. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_silu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_silu = is_silu
        return _gate(_rows(gate), _rows(up), is_silu).view(gate.shape).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        to_gate, to_up = _gate_to_inputs(_rows(upstream), *map(_rows, ctx.saved_tensors), ctx.is_silu)
        return to_gate.view(upstream.shape), to_up.view(upstream.shape), None


def gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, epsilon: float | None) -> Tensor:
    """RMSNorm times silu(gate), rounded once."""
    return differentiable(_gated_norm)(_rows(hidden), _rows(gate), weight, epsilon)[0].view(hidden.shape)


def _gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor]:
    wide = hidden.float()
    unit = wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt()
    return ((unit * weight * nn.functional.silu(gate.float())).to(hidden.dtype),)


@contextmanager
def chained_input(hidden: Any) -> Iterator[None]:
    """A context in which each `linear` passes this input on to the next, so their input gradients share one tensor."""
    hidden.chained = hidden
    try:
        yield
    finally:
        del hidden.chained


def linear(hidden: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A trained linear layer whose gradients need no separate passes for casting or accumulation."""
    output, same = _Linear.apply(getattr(hidden, "chained", hidden).to(compute_dtype(hidden)), weight, bias)
    if hasattr(hidden, "chained") and hidden.requires_grad:
        hidden.chained = same
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        cast = weight.to(hidden.dtype)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, cast)
        return nn.functional.linear(hidden, cast, bias).detach(), hidden.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, to_hidden: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return to_hidden, None, None
        (hidden, weight, cast), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, _rows(upstream)
        if to_hidden is not None:
            to_hidden.view(len(rows), -1).addmm_(rows, cast)
        elif needs[0]:
            to_hidden = (rows @ cast).view(hidden.shape)
        to_bias = rows.sum(0, dtype=torch.float32) if needs[2] else None
        return to_hidden, weight_gradient(weight, rows, _rows(hidden)), to_bias


def adapted(hidden: Tensor, base: nn.Module, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """base(hidden) + scale * hidden @ down' @ up', where `base` is a linear layer, which may be quantized.

    The adapter's products are added to the base's output, and to its input's gradient, as they are computed.
    """
    rows = _rows(hidden).to(compute_dtype(hidden))
    same, low = _Down.apply(rows, down)
    output = _Up.apply(base(same if rows.requires_grad else rows).to(rows.dtype), low, up, scale)
    return output.view(*hidden.shape[:-1], len(up))


class _Down(torch.autograd.Function):
    """Returns the input, so that the base layer's input gradient passes through here, and the input times LoRA's A."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        cast = weight.to(rows.dtype)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows, weight, cast)
        return rows.detach(), rows @ cast.T

    @staticmethod
    def backward(ctx: Any, from_base: Tensor | None, to_low: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight, cast = ctx.saved_tensors
        to_rows = None if from_base is None else from_base.addmm_(to_low, cast)
        return to_rows, weight_gradient(weight, to_low, rows) if ctx.needs_input_grad[1] else None


class _Up(torch.autograd.Function):
    """Adds the product with LoRA's B to the base layer's output in place. No linear layer saves its output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, low: Tensor, weight: Tensor, scale: float) -> Tensor:
        cast = weight.to(low.dtype)
        ctx.save_for_backward(low, weight, cast)
        ctx.scale = scale
        return output.detach().addmm_(low, cast.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low, weight, cast = ctx.saved_tensors
        to_low = torch.empty_like(low).addmm_(upstream, cast, beta=0, alpha=ctx.scale)
        to_weight = weight_gradient(weight, upstream, low, ctx.scale) if ctx.needs_input_grad[2] else None
        return upstream, to_low, to_weight, None

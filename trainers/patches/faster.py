"""Faster forms of the layers that transformers writes as many small operations, and their comparisons."""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainers.kernels import rotary
from trainers.kernels.head import without_autocast
from trainers.kernels.linear import product, weight_gradient
from trainers.kernels.packing import when_packed
from trainers.models.structure import language_model
from trainers.patches.fast_path import (
    LayerPatch,
    ModelSetup,
    Results,
    Undo,
    random_tensors,
    set_attribute,
    with_gradients,
)

Forward = Callable[..., Tensor]
SWIGLU = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP", "SmolLM3MLP")
FROM_ZERO = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")  # these multiply by 1 + weight
GATED = ("Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated", "Qwen3NextRMSNormGated")


def faster_forward(layer: Any, device: torch.device) -> Forward | None:
    """A faster `forward` for the layer, if any. It is chosen by class name, so it must be compared before use."""
    name = type(layer).__name__
    if name in ("NewGELUActivation", "FastGELUActivation"):
        return _gelu
    if name.endswith("RMSNorm") and hasattr(layer, "variance_epsilon") and "Gated" not in name:
        return _rms_norm if [name for name, _ in layer.named_parameters()] == ["weight"] else None
    if name in FROM_ZERO:
        return _rms_norm_from_zero
    if name in GATED and device.type == "cpu":
        return _gated_rms_norm
    if name in SWIGLU and device.type == "cpu" and layer.config.hidden_act == "silu":
        return _swiglu if type(layer.down_proj) is nn.Linear and layer.down_proj.bias is None else None
    return None


def find_layers(setup: ModelSetup) -> Iterator[LayerPatch]:
    for layer in language_model(setup.model).modules():
        if forward := faster_forward(layer, setup.device):
            yield LayerPatch(layer, forward, type(layer).__name__, type(layer), setup)


def install(patch: LayerPatch) -> Undo:
    return set_attribute(patch.layer, "forward", partial(patch.forward, patch.layer))


def compare(patch: LayerPatch) -> Results:
    """Run the layer and an unpatched copy of it on random weights, so that the model may be empty."""
    plain = deepcopy(patch.layer)
    del plain.forward
    shapes = {name: weight.shape for name, weight in plain.named_parameters()}
    count = 2 if patch.forward is _gated_rms_norm else 1

    def call(module: nn.Module, *values: Tensor) -> Tensor:
        return torch.func.functional_call(module, dict(zip(shapes, values[count:], strict=True)), values[:count])

    width = next(iter(shapes.values()), [64])[-1]
    inputs = random_tensors(patch.setup.device, *[(1, 7, width)] * count, *shapes.values())
    return with_gradients(partial(call, patch.layer), partial(call, plain), inputs)


def _gelu(layer: Any, hidden: Tensor) -> Tensor:
    return nn.functional.gelu(hidden, approximate="tanh")


def _rms_norm(layer: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != layer.weight.dtype:
        return type(layer).forward(layer, hidden)
    return _normalized(hidden, layer.weight, layer.variance_epsilon)


def _rms_norm_from_zero(layer: Any, hidden: Tensor) -> Tensor:
    if not hidden.dtype == layer.weight.dtype == torch.float32:  # bf16 would round 1 + weight
        return type(layer).forward(layer, hidden)
    return _normalized(hidden, 1 + layer.weight, layer.eps)


def _normalized(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cpu and hidden.dtype == torch.float32:
        return _RMSNorm.apply(hidden, weight, epsilon)
    with without_autocast(hidden):  # autocast would make the output fp32 in a bf16 model
        return nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)


def _gated_rms_norm(layer: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    if not hidden.dtype == gate.dtype == layer.weight.dtype == torch.float32:
        return type(layer).forward(layer, hidden, gate)
    return _GatedRMSNorm.apply(hidden, gate, layer.weight, layer.variance_epsilon)


def _inverse_root_mean_square(hidden: Tensor, epsilon: float) -> Tensor:
    norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


def _rms_norm_gradients(upstream: Tensor, hidden: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight."""
    both = upstream * hidden
    along = (both @ weight)[..., None].mul_(factor.square()).div_(-len(weight))
    return (upstream * weight).addcmul_(hidden, along).mul_(factor), factor.flatten() @ both.flatten(0, -2)


class _RMSNorm(torch.autograd.Function):
    """RMSNorm that saves no copy of its input and makes half the passes over memory. PyTorch fuses it only on GPUs."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = _inverse_root_mean_square(hidden, epsilon)
        ctx.save_for_backward(hidden, weight, factor)
        return (hidden * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_rms_norm_gradients(upstream, *ctx.saved_tensors), None


class _GatedRMSNorm(torch.autograd.Function):
    """RMSNorm times silu(gate). It saves only its two inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = _inverse_root_mean_square(hidden, epsilon)
        ctx.save_for_backward(hidden, gate, weight, factor)
        return nn.functional.silu(gate).mul_(hidden).mul_(factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, gate, weight, factor = ctx.saved_tensors
        to_gate = torch.ops.aten.silu_backward((upstream * hidden).mul_(factor).mul_(weight), gate)
        to_hidden, to_weight = _rms_norm_gradients(nn.functional.silu(gate).mul_(upstream), hidden, weight, factor)
        return to_hidden, to_gate, to_weight, None


def _swiglu(layer: Any, hidden: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, hidden)
    return _GatedProjection.apply(layer.gate_proj(hidden), layer.up_proj(hidden), layer.down_proj.weight)


class _GatedProjection(torch.autograd.Function):
    """(silu(gate) * up) @ weight.T. It saves two wide tensors for the backward pass, where autograd saves four."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(nn.functional.silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active = nn.functional.silu(gate)
        to_weight = weight_gradient(weight, upstream, active * up) if ctx.needs_input_grad[2] else None
        to_product = product(upstream, weight)
        to_up = active.mul_(to_product)
        return torch.ops.aten.silu_backward(to_product.mul_(up), gate), to_up, to_weight


def install_linear(setup: ModelSetup) -> None:
    """Patch the plain linear layers, and GPT-2's transposed ones, to use the products of trainers/kernels/linear.py."""
    for layer in language_model(setup.model).modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_linear, layer)


def _linear(layer: Any, hidden: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or hidden.ndim < 2:
        return type(layer).forward(layer, hidden)
    return _Linear.apply(hidden, layer.weight, layer.bias, isinstance(layer, Conv1D))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        # Detached, because the model could not modify a view in place.
        return product(hidden, weight if transposed else weight.T, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        to_hidden = product(upstream, weight.T if ctx.transposed else weight) if needs[0] else None
        sides = (hidden, upstream) if ctx.transposed else (upstream, hidden)
        to_weight = weight_gradient(weight, *sides) if needs[1] else None
        return to_hidden, to_weight, upstream.flatten(0, -2).sum(0) if needs[2] else None, None


def leave_casts_to_autocast(setup: ModelSetup) -> None:
    """Stop peft from upcasting each adapter's input to its weights' type, as autocast would downcast it again."""
    for layer in setup.model.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False


def skip_padding_check(setup: ModelSetup) -> None:
    """Stop GPT-2 from looking for padding in a packed row, which has none. The host would wait for the answer."""
    language_model(setup.model).warn_if_padding_and_no_attention_mask = lambda *inputs: None


def _source_module(setup: ModelSetup) -> Any:
    return sys.modules[type(language_model(setup.model)).__module__]


def has_rotary(setup: ModelSetup) -> bool:
    return hasattr(_source_module(setup), "apply_rotary_pos_emb")


def install_rotary(setup: ModelSetup) -> Undo:
    home = _source_module(setup)
    return set_attribute(home, "apply_rotary_pos_emb", when_packed(rotary.packed_rotation, home.apply_rotary_pos_emb))


def compare_rotary(setup: ModelSetup) -> Results:
    inputs = random_tensors(setup.device, (1, 4, 5, 8), (1, 2, 5, 8), (1, 5, 8), (1, 5, 8))
    return list(zip(rotary.rotate(*inputs), _source_module(setup).apply_rotary_pos_emb(*inputs), strict=True))

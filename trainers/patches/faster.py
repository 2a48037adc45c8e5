"""Faster forms of the layers that transformers writes as many small operations, and their comparisons."""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainers.kernels import eager, rotary
from trainers.kernels.casts import cast_input, cast_weight, compute_dtype
from trainers.kernels.compiling import without_autocast
from trainers.kernels.packing import when_packed
from trainers.models.structure import fp32_expert_stacks, language_model, vision_parts
from trainers.models.swapping import swapped_parameters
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
    if not (hidden.is_cpu or hidden.dtype == layer.weight.dtype == torch.float32):  # bf16 would round 1 + weight
        return type(layer).forward(layer, hidden)
    return _normalized(hidden, 1 + layer.weight.float(), layer.eps)


def _normalized(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cpu:
        return eager.RMSNorm.apply(hidden, weight, epsilon)
    with without_autocast(hidden):  # autocast would make the output fp32 in a bf16 model
        return nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)


def _gated_rms_norm(layer: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    return eager.GatedRMSNorm.apply(hidden, gate, layer.weight, layer.variance_epsilon)


def _swiglu(layer: Any, hidden: Tensor) -> Tensor:
    gate, up = layer.gate_proj(hidden), layer.up_proj(hidden)
    if not torch.is_grad_enabled():
        return layer.down_proj(nn.functional.silu(gate, inplace=True).mul_(up))
    return eager.GatedProjection.apply(gate, up, layer.down_proj.weight)


def install_linear(setup: ModelSetup) -> None:
    """Patch the plain linear layers, and GPT-2's transposed ones, to use the layer of trainers/kernels/eager.py."""
    parts = [language_model(setup.model), *vision_parts(setup.model)]
    for layer in (layer for part in parts for layer in part.modules()):
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_linear, layer)


def _linear(layer: Any, hidden: Tensor) -> Tensor:
    if hidden.ndim < 2:
        return type(layer).forward(layer, hidden)
    return eager.Linear.apply(cast_input(hidden), layer.weight, layer.bias, isinstance(layer, Conv1D))


def leave_casts_to_autocast(setup: ModelSetup) -> None:
    """Stop peft from upcasting each adapter's input to its weights' type, as autocast would downcast it again."""
    for layer in setup.model.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False


def stacked_experts(setup: ModelSetup) -> list[nn.Module]:
    """The MoE layers whose experts are stacked in fp32, if the run computes in 16 bits on a GPU."""
    is_cast = setup.device.type == "cuda" and setup.precision != torch.float32
    return fp32_expert_stacks(setup.model) if is_cast else []


def cast_experts(layer: nn.Module) -> None:
    """Give the experts their weights in autocast's type. `grouped_mm` ignores autocast, and is slow in fp32."""

    def forward(plain: Forward, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
        dtype, weights = compute_dtype(hidden), dict(layer.named_parameters(recurse=False))
        cast = Tensor.to if torch.is_grad_enabled() else cast_weight
        with swapped_parameters({(layer, name): cast(weight, dtype) for name, weight in weights.items()}):
            return plain(hidden.to(dtype), *others, **options).to(hidden.dtype)

    layer.forward = partial(forward, layer.forward)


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

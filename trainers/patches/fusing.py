"""Fused layers for a GPU in 16 bits, built from trainers/kernels/fused.py, and their comparison with the plain layers.

Each kind of layer is compiled and compared for the types and widths that a real forward pass gives it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from trainers.kernels import fused, rotary
from trainers.kernels.casts import autocast_to, compute_dtype
from trainers.kernels.packing import current_packing, packed_as
from trainers.models.structure import blocks, routers
from trainers.patches.fast_path import (
    LayerPatch,
    ModelSetup,
    Results,
    Undo,
    random_tensors,
    set_attribute,
    trial_forest,
    trial_packing,
    with_gradients,
)
from trainers.patches.faster import FROM_ZERO, GATED, SWIGLU, Forward

_GEMMA_FROM_ZERO = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm")
_OTHER_GLU = (
    *("GemmaMLP", "Gemma2MLP", "Gemma3MLP", "Gemma4TextMLP", "GraniteMLP", "MinistralMLP", "Ministral3MLP"),
    *("Olmo2MLP", "Olmo3MLP", "Qwen2MoeMLP", "Qwen3MoeMLP", "Qwen3NextMLP", "Qwen3_5MoeMLP"),
)
_IS_SILU = {"SiLU": True, "SiLUActivation": True, "GELUTanh": False}
_PRE_NORM = tuple(f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3"))
LayerCalls = dict[nn.Module, tuple[tuple[Tensor, ...], dict[str, Any]]]  # the arguments of each layer in one pass


def own_class(layer: nn.Module) -> type[Any]:
    """The layer's class, without the subclass that FSDP adds."""
    return next(kind for kind in type(layer).__mro__ if not issubclass(kind, FSDPModule))


def fused_forward(layer: Any, downcasts: bool) -> Forward | None:
    """The layer's fused `forward`, if it has one. It is chosen by class name, so it must be compared before use.

    `downcasts` says that only matrix products or attention read a norm's output, which may therefore be 16-bit.
    """
    name = own_class(layer).__name__
    if name in GATED:
        return _fused_gated_norm
    if name.endswith("RMSNorm") and "Gated" not in name and _epsilon(layer):
        is_plain = [(name, weight.ndim) for name, weight in layer.named_parameters()] == [("weight", 1)]
        return (downcasting_norm if downcasts else _fused_norm) if is_plain else None
    if name in SWIGLU + _OTHER_GLU:
        return fused_feed_forward if type(layer.act_fn).__name__ in _IS_SILU else None
    if name in _PRE_NORM:
        return fused_block
    if type(layer) is nn.Linear:
        return fused_linear if layer.weight.requires_grad else None
    return fused_adapter if is_plain_lora(layer) else None


class FusedForward:
    """Replaces a layer's `forward` under autocast. At other times, as in a check in fp32, the layer runs as before."""

    def __init__(self, layer: nn.Module, forward: Forward) -> None:
        self.layer, self.fused, self.plain = layer, forward, layer.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and torch.is_autocast_enabled(args[0].device.type):
            return self.fused(self.layer, *args, **kwargs)
        return self.plain(*args, **kwargs)


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _add_and_norm(layer: Any, hidden: Tensor, added: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    offset = float(own_class(layer).__name__ in FROM_ZERO + _GEMMA_FROM_ZERO)
    return fused.AddAndNorm.apply(hidden, added, layer.weight, offset, _epsilon(layer), dtype)


def _fused_norm(layer: Any, hidden: Tensor) -> Tensor:
    return _add_and_norm(layer, hidden, None, hidden.dtype)[0]


def downcasting_norm(layer: Any, hidden: Tensor, added: Tensor | None = None, *, with_stream: bool = False) -> Any:
    outputs = _add_and_norm(layer, hidden, added, compute_dtype(hidden))
    return outputs if with_stream else outputs[0]


def _fused_gated_norm(layer: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    return fused.gated_norm(hidden, gate, layer.weight, _epsilon(layer))


def fused_feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    with fused.chained_input(hidden):
        gate, up = layer.gate_proj(hidden), layer.up_proj(hidden)
    return layer.down_proj(fused.Gate.apply(gate, up, _IS_SILU[type(layer.act_fn).__name__]))


def fused_block(block: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    """A block whose two norms, both `downcasting_norm`, also do the residual additions, forward and backward."""
    if others or current_packing() is None:  # in `generate`, a block may rename its cache argument
        return type(block).forward(block, hidden, *others, **options)
    normed, hidden = block.input_layernorm(hidden, with_stream=True)
    with fused.chained_input(normed):
        attended = block.self_attn(hidden_states=normed, **options)[0]
    normed, hidden = block.post_attention_layernorm(hidden, attended, with_stream=True)
    return hidden + block.mlp(normed)


def fused_linear(layer: Any, hidden: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and layer.weight.requires_grad):  # in sampling, autocast keeps the cast weight
        return nn.functional.linear(hidden, layer.weight, layer.bias)
    return fused.linear(hidden, layer.weight, layer.bias)


def is_plain_lora(layer: Any, *, or_dora: bool = False) -> bool:
    """Whether this is peft's LoRA layer with a single adapter that is no variant, such as DoRA."""
    if not isinstance(getattr(layer, "base_layer", None), nn.Linear | Conv1D) or len(getattr(layer, "lora_B", ())) != 1:
        return False
    is_known = not layer.lora_variant or (or_dora and bool(layer.lora_magnitude_vector))
    return is_known and all(up.bias is None for up in layer.lora_B.values())


def fused_adapter(layer: Any, hidden: Tensor) -> Tensor:
    if layer.merged or layer.disable_adapters or any(each.training for each in layer.lora_dropout.values()):
        return type(layer).forward(layer, hidden)
    ((name, up),) = layer.lora_B.items()
    return fused.adapted(hidden, layer.base_layer, layer.lora_A[name].weight, up.weight, layer.scaling[name])


@dataclass(frozen=True)
class FusedPatch(LayerPatch):
    inputs: tuple[Tensor, ...]
    options: dict[str, Any]


def find_layers(setup: ModelSetup, calls: LayerCalls, packed: bool) -> Iterator[FusedPatch]:
    """`calls` lists a layer after its parts, so a block's norms have been patched or rejected by the block's turn."""
    model = setup.model
    # The experts of an MoE model may not run under autocast.
    downcasting = set() if routers(model) else {layer for block in blocks(model) for layer in block.modules()}
    for layer, (inputs, options) in calls.items():
        forward = fused_forward(layer, downcasts=layer in downcasting)
        norms = [getattr(part.forward, "fused", None) for name, part in layer.named_children() if name.endswith("norm")]
        if not forward or (forward is fused_block and not (packed and norms == 2 * [downcasting_norm])):
            continue
        is_compiled = forward not in (fused_linear, fused_adapter)
        weights = tuple((w.dtype, w.requires_grad, is_compiled and w.shape) for w in layer.parameters())
        kind = (forward, own_class(layer), weights, *(part.dtype for part in inputs))
        name = "LoRA layer" if forward is fused_adapter else own_class(layer).__name__
        yield FusedPatch(layer, forward, name, kind, setup, inputs, options)


def install(patch: FusedPatch) -> Undo:
    return set_attribute(patch.layer, "forward", FusedForward(patch.layer, patch.forward))


def install_rotary(call: rotary.RotationCall) -> Undo:
    rotary.FUSED.add(call)
    return partial(rotary.FUSED.discard, call)


def _realistic_rows(device: torch.device, width: int) -> int:
    """The compiler tunes its kernels for the first shape that it sees."""
    return 7 if device.type == "cpu" else (1 << 23) // width + 1


def _random_copy(layer: nn.Module, device: torch.device, **parts: nn.Module) -> nn.Module:
    """An unpatched copy of the layer with unsharded random weights, and with `parts` in place of some children."""
    twin = object.__new__(own_class(layer))
    vars(twin).update({name: value for name, value in vars(layer).items() if name != "forward"})
    nn.Module.__init__(twin)  # this drops the weights, children and hooks
    for name, weight in layer._parameters.items():
        twin._parameters[name] = weight if weight is None else _random_weight(weight, device)
    for name, child in layer.named_children():
        is_quantized = name == "base_layer" and type(child) not in (nn.Linear, Conv1D)
        twin._modules[name] = parts[name] if name in parts else child if is_quantized else _random_copy(child, device)
    twin.training = False
    return twin


def _random_weight(like: Tensor, device: torch.device) -> nn.Parameter:
    (values,) = random_tensors(device, like.shape)
    return nn.Parameter((values * like.shape[1:].numel() ** -0.5).to(like.dtype), like.requires_grad)


class _DummyPart(nn.Module):
    """A cheap replacement for part of a block. Its output reveals its input and how many options it received."""

    def __init__(self, shift: int, is_attention: bool) -> None:
        super().__init__()
        self.shift, self.is_attention = shift, is_attention

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        given = sum(value is not None and value is not False for value in options.values())
        output = hidden_states.to(compute_dtype(hidden_states)).roll(self.shift + given, -1)
        return (output, None) if self.is_attention else output


def compare(patch: FusedPatch) -> Results:
    """Compare the output and the gradients after two backward passes, as the second may accumulate in place."""
    layer, forward, given, device = patch.layer, patch.forward, patch.inputs, patch.setup.device
    width = given[0].shape[-1]
    parts, rows = dict[str, nn.Module](), _realistic_rows(device, width)
    if forward is fused_block:
        parts = {"self_attn": _DummyPart(1, True), "mlp": _DummyPart(-1, False)}
    elif forward is fused_feed_forward:  # only its inner width matters
        width, inner = 64, layer.down_proj.in_features
        sizes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        parts = {
            name: _random_copy(nn.Linear(*size, bias=False, device="meta"), device) for name, size in sizes.items()
        }
        rows = _realistic_rows(device, inner)
    elif forward in (fused_linear, fused_adapter):
        rows = 100
    twin = _random_copy(layer, device, **parts)
    values = random_tensors(device, (len(given), 1, rows, width))[0]

    @torch.enable_grad()
    def results() -> list[Any]:
        leaves = [value.to(like.dtype, copy=True).requires_grad_() for value, like in zip(values, given, strict=True)]
        for _ in range(2):
            with autocast_to(patch.setup.precision, device):
                output = twin(*leaves, **patch.options)
            upstream = random_tensors(device, output.shape)[0].flip(1)  # flipped, so that it differs from the input
            output.backward(upstream.to(output.dtype))
        found = [output.detach(), *(part.grad for part in (*leaves, *twin.parameters()) if part.requires_grad)]
        twin.zero_grad()
        return found

    with packed_as(trial_packing(trial_forest(4), "cpu")):
        plain = results()
        twin.forward = FusedForward(twin, forward)
        for part in twin.children() if forward in (fused_block, fused_feed_forward) else ():
            if part_forward := fused_forward(part, downcasts=True):
                part.forward = FusedForward(part, part_forward)
        return list(zip(results(), plain, strict=True))


def compare_rotary(call: rotary.RotationCall) -> Results:
    tokens, (size, turning) = _realistic_rows(call.device, sum(call.heads) * call.sizes[0]), call.sizes
    shapes = [(1, tokens, heads, size) for heads in call.heads] + [(1, tokens, turning)] * 2
    values = random_tensors(call.device, *shapes)
    query, key, cos, sin = (value.to(dtype) for value, dtype in zip(values, call.dtypes, strict=True))

    def joined(rotate: Callable[..., Any], query: Tensor, key: Tensor) -> Tensor:
        with autocast_to(call.precision, call.device):
            return torch.cat(rotate(query.transpose(1, 2), key.transpose(1, 2), cos, sin), 1)

    return with_gradients(partial(joined, rotary.fused_rotate), partial(joined, call.original), [query, key])

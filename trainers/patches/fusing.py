"""The forms that a GPU gives a model's layers in bf16, made of the functions in trainers/kernels/fused.py."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from trainers.kernels import fused
from trainers.kernels.packing import current_packing
from trainers.patches.faster import FROM_ZERO, GATED, SWIGLU, Forward

_GEMMA_FROM_ZERO = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm")
_OTHER_GLU = (
    *("GemmaMLP", "Gemma2MLP", "Gemma3MLP", "Gemma4TextMLP", "GraniteMLP", "MinistralMLP", "Ministral3MLP"),
    *("Olmo2MLP", "Olmo3MLP", "Qwen2MoeMLP", "Qwen3MoeMLP", "Qwen3NextMLP", "Qwen3_5MoeMLP"),
)
_IS_SILU = {"SiLU": True, "SiLUActivation": True, "GELUTanh": False}
_PRE_NORM = tuple(f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3"))


def own_class(layer: nn.Module) -> type[Any]:
    """The layer's class, without what FSDP adds to it."""
    return next(kind for kind in type(layer).__mro__ if not issubclass(kind, FSDPModule))


def fused_forward(layer: Any, narrows: bool) -> Forward | None:
    """The layer's `forward` for a GPU in bf16, if it has one. It too is chosen by name, and must be proved.

    With `narrows`, only matrix products or attention read a norm's output, so it may be bf16 whatever its input is.
    """
    name = own_class(layer).__name__
    if name in GATED:
        return _fused_gated_norm
    if name.endswith("RMSNorm") and "Gated" not in name and _epsilon(layer):
        is_plain = [(name, weight.ndim) for name, weight in layer.named_parameters()] == [("weight", 1)]
        return (narrowing_norm if narrows else _fused_norm) if is_plain else None
    if name in SWIGLU + _OTHER_GLU:
        return fused_feed_forward if type(layer.act_fn).__name__ in _IS_SILU else None
    if name in _PRE_NORM:
        return fused_block
    if type(layer) is nn.Linear:
        return fused_linear if layer.weight.requires_grad else None
    return fused_adapter if _is_plain_lora(layer) else None


def use_fused(layer: nn.Module, forward: Forward) -> None:
    """Give the layer that `forward` under autocast. At other times, as when it is checked in fp32, it is as before."""
    layer.forward = partial(_by_autocast, partial(forward, layer), layer.forward)


def _by_autocast(under: Forward, outside: Forward, *args: Any, **kwargs: Any) -> Any:
    return (under if args and torch.is_autocast_enabled(args[0].device.type) else outside)(*args, **kwargs)


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _add_and_norm(layer: Any, hidden: Tensor, added: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    offset = float(own_class(layer).__name__ in FROM_ZERO + _GEMMA_FROM_ZERO)
    return fused.AddAndNorm.apply(hidden, added, layer.weight, offset, _epsilon(layer), dtype)


def _fused_norm(layer: Any, hidden: Tensor) -> Tensor:
    return _add_and_norm(layer, hidden, None, hidden.dtype)[0]


def narrowing_norm(layer: Any, hidden: Tensor, added: Tensor | None = None, *, with_stream: bool = False) -> Any:
    outputs = _add_and_norm(layer, hidden, added, fused.NARROW)
    return outputs if with_stream else outputs[0]


def _fused_gated_norm(layer: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    return fused.Gate.apply(gate, _fused_norm(layer, hidden), True)


def fused_feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    with fused.read_in_turn(hidden):
        gate, up = layer.gate_proj(hidden), layer.up_proj(hidden)
    return layer.down_proj(fused.Gate.apply(gate, up, _IS_SILU[type(layer.act_fn).__name__]))


def fused_block(block: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    """A block whose two norms, which must be `narrowing_norm`s, also add to the residual stream and to its gradient."""
    if others or current_packing() is None:  # a block may rename the cache of `generate` as it passes it on
        return type(block).forward(block, hidden, *others, **options)
    normed, hidden = block.input_layernorm(hidden, with_stream=True)
    with fused.read_in_turn(normed):
        attended = block.self_attn(hidden_states=normed, **options)[0]
    normed, hidden = block.post_attention_layernorm(hidden, attended, with_stream=True)
    return hidden + block.mlp(normed)


def fused_linear(layer: Any, hidden: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and layer.weight.requires_grad):  # in sampling, autocast keeps the cast weight
        return nn.functional.linear(hidden, layer.weight, layer.bias)
    return fused.linear(hidden, layer.weight, layer.bias)


def _is_plain_lora(layer: Any) -> bool:
    """Whether it is peft's LoRA layer with one adapter of no special kind, such as DoRA."""
    if not isinstance(getattr(layer, "base_layer", None), nn.Linear | Conv1D) or len(getattr(layer, "lora_B", ())) != 1:
        return False
    return not layer.lora_variant and all(up.bias is None for up in layer.lora_B.values())


def fused_adapter(layer: Any, hidden: Tensor) -> Tensor:
    if layer.merged or layer.disable_adapters:
        return type(layer).forward(layer, hidden)
    ((name, up),) = layer.lora_B.items()
    return fused.adapted(hidden, layer.base_layer, layer.lora_A[name].weight, up.weight, layer.scaling[name])

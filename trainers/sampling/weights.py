"""Copies of the linear layers' weights that suit sampling: with LoRA merged in, and on a CPU in oneDNN's own layout.

A pass over a few tokens spends much of its time on the adapters' small products and on rearranging each matrix. The
copies do both once for all passes. The model's own weights never change.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainers.kernels.linear import can_prepack, product
from trainers.models.structure import blocks
from trainers.patches.fast_path import set_attribute
from trainers.patches.fusing import is_plain_lora
from trainers.runtime.rounding import stochastic_round_into
from trainers.scoring.scorer import Scorer

_USUAL_ROWS = 64  # a hint for oneDNN's choice of layout


@contextmanager
def sampling_weights(scorer: Scorer) -> Iterator[None]:
    """Run the model on such copies within the block, which must not need gradients."""
    model, rng = scorer.model, np.random.default_rng(0)
    prepacks = model.device.type == "cpu" and can_prepack(scorer.precision)
    layers = [layer for block in blocks(model) for layer in _linear_layers(block)]
    if type(head := model.get_output_embeddings()) is nn.Linear and "forward" not in vars(head):
        layers.append(head)
    with ExitStack() as patches:
        for layer in layers:
            if prepacks or is_plain_lora(layer, or_dora=True):
                multiply = _product(layer, scorer.precision, rng, prepacks)
                forward = partial(_forward, multiply, scorer.precision, layer.forward)
                patches.callback(set_attribute(layer, "forward", forward))
        yield


def _linear_layers(part: Any) -> Iterator[nn.Module]:
    """The plain linear layers, alone or under LoRA or DoRA. Quantized layers and other adapters run as they are."""
    if type(getattr(part, "base_layer", part)) in (nn.Linear, Conv1D):
        if not hasattr(part, "base_layer") or (
            is_plain_lora(part, or_dora=True) and not (part.merged or part.disable_adapters)
        ):
            yield part
    elif not hasattr(part, "base_layer"):
        for child in part.children():
            yield from _linear_layers(child)


@torch.no_grad()
def _product(layer: Any, dtype: torch.dtype, rng: np.random.Generator, prepacks: bool) -> Callable[[Tensor], Tensor]:
    base = getattr(layer, "base_layer", layer)
    weight, bias = base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias
    if base is not layer:
        ((name, up),) = layer.lora_B.items()
        down = layer.lora_A[name].weight
        weight = merged = torch.addmm(weight.float(), up.weight.float(), down.float(), alpha=layer.scaling[name])
        if layer.lora_variant:
            merged *= (layer.lora_magnitude_vector[name].weight.float() / merged.norm(dim=1))[:, None]
        if dtype == torch.bfloat16:  # rounding to nearest would drop every small change to a bf16 base
            stochastic_round_into(weight := merged.new_empty(merged.shape, dtype=dtype), merged.contiguous(), rng)
    weight, bias = weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype)
    if not prepacks:
        return partial(product, right=weight.T, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda hidden: torch.ops.mkldnn._linear_pointwise.default(hidden, packed, bias, "none", [], "")


def _forward(multiply: Callable[[Tensor], Tensor], dtype: torch.dtype, plain: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != dtype and not torch.is_autocast_enabled(hidden.device.type):  # as some routers ask for fp32
        return plain(hidden)
    return multiply(hidden.to(dtype))

"""Computing in fp32 with 16-bit weights. On a CPU without bf16 instructions, that is over ten times faster.

Outside autocast, each block sees fp32 copies of its weights while it runs, so no model family needs special code. The
backward pass upcasts a weight again instead of saving the copy. Embeddings upcast only the rows that are looked up.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from trainers.kernels.embeddings import Lookups, fp32_placeholder
from trainers.kernels.mixers import owns_convolution
from trainers.models.structure import blocks, body, language_model
from trainers.models.swapping import swapped_parameters

NARROW = (torch.bfloat16, torch.float16)


def upcast_layers(model: PreTrainedModel) -> None:
    """Make the model compute in fp32 wherever autocast is off. A second call does nothing."""
    if getattr(model, "upcasts", False):
        return
    model.upcasts = True
    tables = [layer for layer in language_model(model).modules() if isinstance(layer, nn.Embedding)]
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    below = {*blocks(model), *tables}
    # Checkpointing may rerun one of these parts without its block. A mixer's `forward` must remain a `Mixer`.
    parts = [part for block in blocks(model) for part in block.children() if not owns_convolution(part)]
    # Each unit maps to the submodules that it skips, because they upcast their own weights.
    units = dict.fromkeys([*below, *parts, *ends, language_model(model)], below) | {model: {body(model)}}
    for unit, others in units.items():
        upcasting = partial(_forward, list(_layers(unit, others)), unit.forward)
        unit.forward = update_wrapper(upcasting, unit.forward, (), ())  # `generate` reads the signature


def _layers(unit: nn.Module, others: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield unit
    for child in unit.children():
        if child not in others:
            yield from _layers(child, others)


def _forward(layers: list[nn.Module], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(_accelerator()):
        return forward(*args, **kwargs)
    with upcast_weights(layers), Lookups() if isinstance(layers[0], nn.Embedding) else nullcontext():
        return forward(*args, **kwargs)


def _accelerator() -> str:
    return "mps" if torch.backends.mps.is_built() else "cuda"


def upcast_weights(layers: Collection[nn.Module]) -> AbstractContextManager[None]:
    """A context in which these layers' 16-bit weights are replaced by fp32 copies, through which gradients flow."""
    copies = {
        (layer, name): _upcast(layer, weight)
        for layer in layers
        for name, weight in layer._parameters.items()
        if weight is not None and weight.dtype in NARROW and not isinstance(weight, DTensor)
    }
    return swapped_parameters(copies)


def _upcast(layer: nn.Module, weight: Tensor) -> Tensor:
    copy: Any = fp32_placeholder(weight) if isinstance(layer, nn.Embedding) else weight.float()
    if not (weight.requires_grad or isinstance(layer, nn.Embedding)):
        copy = nn.Parameter(copy, requires_grad=False)  # peft adapts stacked experts only as parameters
    copy.narrow_weight = weight
    return copy


def saving_narrow_weights(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """A context in which autograd saves the 16-bit weight in place of its fp32 copy, or of a view of that copy."""
    if not getattr(model, "upcasts", False):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(saved: Tensor) -> tuple[Tensor, torch.dtype]:
    weight = getattr(saved if saved._base is None else saved._base, "narrow_weight", None)
    if weight is None or not weight.is_contiguous():
        return saved.detach(), saved.dtype
    offset = weight.storage_offset() + saved.storage_offset()
    return weight.detach().as_strided(saved.shape, saved.stride(), offset), saved.dtype


def _unpack(packed: tuple[Tensor, torch.dtype]) -> Tensor:
    return packed[0].to(packed[1])

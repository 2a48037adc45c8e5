"""Computing in fp32 with weights that are held in bf16. Without bf16 instructions that is over ten times faster.

Outside autocast, each block sees fp32 copies of its weights while it runs, so no family needs code of its own. The
backward pass widens a weight again where it would have kept the copy. Embeddings widen only the rows that are read.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from trainers.kernels.embeddings import Lookups, fp32_stand_in
from trainers.kernels.mixers import owns_convolution
from trainers.models.structure import blocks, body, language_model


def widen_layers(model: PreTrainedModel) -> None:
    """Make the model compute in fp32 wherever autocast is off. A second call does nothing."""
    if getattr(model, "widens", False):
        return
    model.widens = True
    tables = [layer for layer in language_model(model).modules() if isinstance(layer, nn.Embedding)]
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    below = {*blocks(model), *tables}
    # The backward pass may run one of these again without its block. A mixer's `forward` must stay a `Mixer`.
    parts = [part for block in blocks(model) for part in block.children() if not owns_convolution(part)]
    # Each unit, and the parts of it that are left to widen themselves.
    units = dict.fromkeys([*below, *parts, *ends, language_model(model)], below) | {model: {body(model)}}
    for unit, others in units.items():
        unit.forward = partial(_forward, list(_layers(unit, others)), unit.forward)


def _layers(unit: nn.Module, others: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield unit
    for child in unit.children():
        if child not in others:
            yield from _layers(child, others)


def _forward(layers: list[nn.Module], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(_accelerator()):
        return forward(*args, **kwargs)
    with widened(layers), Lookups() if isinstance(layers[0], nn.Embedding) else nullcontext():
        return forward(*args, **kwargs)


def _accelerator() -> str:
    return "mps" if torch.backends.mps.is_built() else "cuda"


@contextmanager
def widened(layers: Collection[nn.Module]) -> Iterator[None]:
    """A block in which these layers' own bf16 weights are fp32 copies, through which gradients flow."""
    narrow: list[tuple[Any, str, Tensor]] = [
        (layer, name, weight)
        for layer in layers
        for name, weight in layer._parameters.items()
        if weight is not None and weight.dtype == torch.bfloat16 and not isinstance(weight, DTensor)
    ]
    try:
        for layer, name, weight in narrow:
            copy: Any = fp32_stand_in(weight) if isinstance(layer, nn.Embedding) else weight.float()
            if not (weight.requires_grad or isinstance(layer, nn.Embedding)):
                copy = nn.Parameter(copy, requires_grad=False)  # peft adapts stacked experts only as parameters
            copy.held_as, layer._parameters[name] = weight, copy
        yield
    finally:
        for layer, name, weight in narrow:
            layer._parameters[name] = weight


def dropping_copies(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """A block in which autograd saves a widened weight, or a view of one, as the same view of the bf16 weight."""
    if not getattr(model, "widens", False):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(saved: Tensor) -> tuple[Tensor, torch.dtype]:
    weight = getattr(saved if saved._base is None else saved._base, "held_as", None)
    if weight is None or not weight.is_contiguous():
        return saved.detach(), saved.dtype
    offset = weight.storage_offset() + saved.storage_offset()
    return weight.detach().as_strided(saved.shape, saved.stride(), offset), saved.dtype


def _unpack(packed: tuple[Tensor, torch.dtype]) -> Tensor:
    return packed[0].to(packed[1])

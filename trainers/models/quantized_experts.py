"""An MoE layer whose stacked experts are held in 4 or 8 bits.

The layer keeps its class, so each family computes as it always does. Its stacked parameters are None between calls,
and are dequantized for each. The backward pass repeats the call, so that no dequantized or adapted stack is saved.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainers.kernels.casts import compute_dtype
from trainers.models.quantized_matrix import quantize
from trainers.models.swapping import swapped_parameters

_SUFFIX = "_quantized"  # of a stack's name in its layer, after that of the parameter
_PIECE = 2**30  # bitsandbytes' kernels count a matrix's numbers in 32 bits


class QuantizedStack(nn.Module):
    """[experts, rows, columns], held as matrices that each have the rows of many experts."""

    def __init__(self, stack: Tensor, kind: str) -> None:
        super().__init__()
        self.shape, self.dtype = stack.shape, stack.dtype
        pieces = stack.split(max(1, _PIECE // stack[0].numel()))
        self.pieces: Any = nn.ModuleList(quantize(piece.flatten(0, 1).contiguous(), kind) for piece in pieces)

    def dequantized(self) -> Tensor:
        matrices = [piece.dequantized() for piece in self.pieces]
        return (torch.cat(matrices) if matrices[1:] else matrices[0]).view(self.shape)

    def placeholder(self) -> nn.Parameter:
        """A parameter of the stack's shape, type and device, which takes no memory."""
        return _frozen(self.pieces[0].codes.new_zeros((), dtype=self.dtype).expand(self.shape))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def add_stack(layer: nn.Module, name: str, stack: QuantizedStack) -> None:
    layer.add_module(name + _SUFFIX, stack)


def stacks_of(layer: nn.Module) -> dict[str, QuantizedStack]:
    """A layer's own stacks, by the name of the parameter that each stands for."""
    children = layer.named_children()
    return {name.removesuffix(_SUFFIX): child for name, child in children if isinstance(child, QuantizedStack)}


def _stacks_within(part: nn.Module) -> Iterator[tuple[nn.Module, str, QuantizedStack]]:
    return ((layer, name, stack) for layer in list(part.modules()) for name, stack in stacks_of(layer).items())


def dequantize_in_calls(model: nn.Module) -> None:
    """Set up the layers that have stacks. Call it again after peft has wrapped them, as a wrapper reads the stack."""
    for layer, name, _ in _stacks_within(model):
        layer.register_parameter(name, None)
    outer: Any
    for outer in model.modules():
        layer = outer.get_base_layer() if hasattr(outer, "parameter_name") else outer
        if stacks_of(layer) and "forward" not in vars(outer):
            outer.forward = partial(_forward, layer, outer.forward)


def _forward(layer: nn.Module, forward: Callable[..., Any], hidden: Tensor, *others: Any, **options: Any) -> Any:
    stacks = stacks_of(layer)
    if not any(layer._parameters.get(name, ...) is None for name in stacks):  # a wrapper around it has filled them in
        return forward(hidden, *others, **options)

    def call(hidden: Tensor, *others: Any) -> Any:
        dtype = compute_dtype(hidden)
        with swapped_parameters({(layer, name): _frozen(one.dequantized().to(dtype)) for name, one in stacks.items()}):
            return forward(hidden, *others, **options)

    if not torch.is_grad_enabled():
        return call(hidden, *others)
    return checkpoint(call, hidden, *others, use_reentrant=False, preserve_rng_state=False)


def with_placeholders(model: nn.Module) -> AbstractContextManager[None]:
    """A context for code that looks for the experts' parameters and reads no values, as when adapters are added."""
    return swapped_parameters({(layer, name): stack.placeholder() for layer, name, stack in _stacks_within(model)})


def dequantized_stacks(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each stack, under its name in the plain model."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedStack):
            yield name.removesuffix(_SUFFIX), layer.dequantized()


def make_experts_plain(part: nn.Module) -> None:
    for layer, name, stack in _stacks_within(part):
        layer.register_parameter(name, _frozen(stack.dequantized()))
        delattr(layer, name + _SUFFIX)

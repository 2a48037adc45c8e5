"""FSDP2: a model's weights, gradients and optimizer state, sharded across the ranks.

A layer's matrices are gathered in the compute precision, to which a single process would cast them too. Norms,
embeddings and gradients are communicated in fp32, so the results match those of a single process.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from trainers.distributed.ranks import Ranks

Casts = Mapping[Tensor, torch.dtype]  # the tensors that are gathered in another type


def is_sharded(root: nn.Module) -> bool:
    return isinstance(root, FSDPModule)


def reshard(root: nn.Module) -> None:
    """Free the gathered weights that the root and the norms keep after a forward pass without a backward pass."""
    for unit in root.modules() if is_sharded(root) else ():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def full_tensor(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded tensor, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard(
    root: nn.Module, blocks: Sequence[nn.Module], precision: torch.dtype, ranks: Ranks, parallel: str = "fsdp"
) -> None:
    """Shard a module whose weights are on the meta device. Each of `blocks` is gathered separately."""
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # With autocast alone, every rank would keep the full cast copies until the backward pass.
    cast = MixedPrecisionPolicy(precision, reduce_dtype=torch.float32, cast_forward_inputs=False)
    uses = Counter(weight for block in blocks for weight in block.parameters())
    for block in blocks:
        if any(uses[weight] > 1 for weight in block.parameters()):  # the root shards blocks that share weights
            continue
        for layer in block.modules() if precision != torch.float32 else ():
            kinds = {(weight.ndim, weight.dtype) for weight in layer.parameters()}
            if kinds == {(1, torch.float32)} and not any(layer.children()):
                # A norm is so small that it stays gathered for the backward pass.
                fully_shard(layer, mesh=mesh, reshard_after_forward=False)
        fully_shard(block, mesh=mesh, mp_policy=cast)
    fully_shard(root, mesh=mesh)
    # By default a block would prefetch the module that finished just before it, which is its own last norm.
    for earlier, later in pairwise(block for block in blocks if isinstance(block, FSDPModule)):
        later.set_modules_to_backward_prefetch([earlier])
    root.to_empty(device=ranks.device)


@torch.no_grad()
def scatter_into(model: nn.Module, source: nn.Module | None, ranks: Ranks) -> None:
    """Fill a sharded model from `source`, which rank 0 alone holds."""
    state = {name: source.get_parameter(name).contiguous() for name, _ in model.named_parameters()} if source else {}
    # This broadcasts one weight at a time. It is not strict, because a tied weight is given under one name only.
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(model, dict(state), options=options)
    for name, buffer in model.named_buffers():  # a state dict lacks the non-persistent ones
        if source is not None:
            buffer.copy_(source.get_buffer(name))
        dist.broadcast(buffer, 0)


def gather_state(state: Mapping[str, Tensor], device: torch.device | None, casts: Casts) -> dict[str, Tensor]:
    """Full copies of the tensors on `device`, as parameters. A rank that passes None takes part but keeps nothing.

    torch's get_model_state_dict needs more memory: it cannot cast before gathering, and it copies tied weights twice.
    """
    copies: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(state.values()):
        full = full_tensor(tensor.detach().to(casts.get(tensor, tensor.dtype)))
        if device:
            copies[tensor] = nn.Parameter(full.to(device), tensor.requires_grad)
    return {name: copies[tensor] for name, tensor in state.items()} if device else {}


@torch.no_grad()
def gather_into(empty: nn.Module | None, model: nn.Module, device: torch.device, casts: Casts | None = None) -> None:
    """Fill `empty`, a copy of the sharded model without weights. A rank that needs no copy passes None."""
    weights = gather_state(dict(model.named_parameters(remove_duplicate=False)), device if empty else None, casts or {})
    if empty:
        for name, weight in weights.items():
            owner, _, leaf = name.rpartition(".")
            setattr(empty.get_submodule(owner), leaf, weight)
        empty.to(device)
        for name, buffer in model.named_buffers():
            empty.get_buffer(name).copy_(buffer)

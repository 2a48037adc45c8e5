"""FSDP2: a model's weights, gradients and optimizer state, divided between the ranks.

A layer's matrices are gathered in the compute precision, to which one process would cast them too.
Norms, embeddings and gradients travel in fp32, so the numbers are those of one process.
"""

from collections import Counter
from collections.abc import Sequence, Set
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

from trainers.distributed.ranks import Ranks


def is_sharded(root: nn.Module) -> bool:
    return isinstance(root, FSDPModule)


def reshard(root: nn.Module) -> None:
    """Free the whole weights that the root and the norms hold after a forward pass that no backward pass follows."""
    for unit in root.modules() if is_sharded(root) else ():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def whole(tensor: Tensor) -> Tensor:
    """The tensor with all its shards. Every rank must call this for a sharded one."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard(root: nn.Module, blocks: Sequence[nn.Module], precision: torch.dtype, ranks: Ranks) -> None:
    """Divide a module whose weights are empty between the ranks. Each of its `blocks` is gathered by itself."""
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # Left to autocast, the cast copies would be whole on every rank until the backward pass.
    cast = MixedPrecisionPolicy(precision, reduce_dtype=torch.float32, cast_forward_inputs=False)
    uses = Counter(weight for block in blocks for weight in block.parameters())
    for block in blocks:
        if any(uses[weight] > 1 for weight in block.parameters()):  # blocks that share weights go with the root
            continue
        for layer in block.modules() if precision != torch.float32 else ():
            kinds = {(weight.ndim, weight.dtype) for weight in layer.parameters()}
            if kinds == {(1, torch.float32)} and not any(layer.children()):
                fully_shard(
                    layer, mesh=mesh, reshard_after_forward=False
                )  # so small that it stays for the backward pass
        fully_shard(block, mesh=mesh, mp_policy=cast)
    fully_shard(root, mesh=mesh)
    # By itself a block would prefetch what finished just before it, which is its own last norm.
    for earlier, later in pairwise(block for block in blocks if isinstance(block, FSDPModule)):
        later.set_modules_to_backward_prefetch([earlier])
    root.to_empty(device=ranks.device)


@torch.no_grad()
def scatter_into(model: nn.Module, source: nn.Module | None, ranks: Ranks) -> None:
    """Fill a sharded model from `source`, which rank 0 alone holds."""
    for name, weight in model.named_parameters():
        assert isinstance(weight, DTensor)
        if source is None:
            full = torch.empty(weight.shape, dtype=weight.dtype, device=ranks.device)
        else:
            full = source.get_parameter(name).detach().to(ranks.device)
        weight.copy_(distribute_tensor(full, weight.device_mesh, weight.placements))
    for name, buffer in model.named_buffers():
        if source is not None:
            buffer.copy_(source.get_buffer(name))
        dist.broadcast(buffer, 0)


@torch.no_grad()
def gather_into(
    empty: nn.Module | None, model: nn.Module, device: torch.device, in_bf16: Set[Tensor] = frozenset()
) -> None:
    """Fill an empty twin of a sharded model with its whole weights. A rank that needs none passes None."""
    gathered: dict[int, Any] = {}  # by the sharded weight, so that tied weights stay tied
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in gathered:
            full = whole(weight.bfloat16() if weight in in_bf16 else weight)
            gathered[id(weight)] = None if empty is None else nn.Parameter(full.to(device), weight.requires_grad)
        if empty is not None:
            owner, _, leaf = name.rpartition(".")
            setattr(empty.get_submodule(owner), leaf, gathered[id(weight)])
    if empty is not None:
        empty.to(device)
        for name, buffer in model.named_buffers():
            empty.get_buffer(name).copy_(buffer)

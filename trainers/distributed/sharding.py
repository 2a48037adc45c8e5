"""FSDP2: a model's weights, gradients and optimizer state, sharded across all ranks or, with HSDP, across each node's.

A layer's matrices are gathered in the compute precision, to which a single process would cast them too. Norms,
embeddings and gradients are communicated in fp32, so the results match those of a single process.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, init_device_mesh

from trainers.distributed.ranks import Ranks
from trainers.distributed.store import WAIT_FOR_RANKS

Casts = Mapping[Tensor, torch.dtype]  # the tensors that are gathered in another type


def is_sharded(root: nn.Module) -> bool:
    return isinstance(root, FSDPModule)


def reshard(root: nn.Module) -> None:
    """Free the gathered weights that the root keeps after a forward pass without a backward pass."""
    for unit in root.modules() if is_sharded(root) else ():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def reduce_across_nodes(root: nn.Module, reduces: bool) -> None:
    """Whether HSDP's backward passes sum the nodes' gradients. If not, they wait in each node for a pass that does."""
    if isinstance(root, FSDPModule):
        root.set_requires_all_reduce(reduces)


def full_tensor(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded tensor, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard(
    root: nn.Module, blocks: Sequence[nn.Module], precision: torch.dtype, ranks: Ranks, parallel: str = "fsdp"
) -> None:
    """Shard a module whose weights are on the meta device. Each of `blocks` is gathered separately."""
    per_node = ranks.per_node() if parallel == "hsdp" else ranks.size
    mesh = (
        _mesh_of_nodes(ranks, per_node) if per_node < ranks.size else init_device_mesh(ranks.device.type, (per_node,))
    )
    # With autocast alone, every rank would keep the full cast copies until the backward pass.
    cast = MixedPrecisionPolicy(precision, reduce_dtype=torch.float32, cast_forward_inputs=False)
    uses, norms = Counter(weight for block in blocks for weight in block.parameters()), nn.ModuleList()
    for block in blocks:
        if all(uses[weight] == 1 for weight in block.parameters()):  # the root shards blocks that share weights
            own = nn.ModuleList(filter(_is_fp32_norm, block.modules()) if precision != torch.float32 else ())
            fully_shard(block, mesh=mesh, mp_policy=cast, ignored_params=set(own.parameters()))
            norms += own
    # The blocks' norms travel with the root's weights, in fp32 and at no further collective. FSDP does not look for
    # weights inside a sharded block, so the root holds the norms itself while FSDP collects its weights.
    root.block_norms = norms
    fully_shard(root, mesh=mesh)
    del root.block_norms
    root.to_empty(device=ranks.device)


def _is_fp32_norm(layer: nn.Module) -> bool:
    kinds = {(weight.ndim, weight.dtype) for weight in layer.parameters()}
    return kinds == {(1, torch.float32)} and not any(layer.children())


@cache
def _mesh_of_nodes(ranks: Ranks, per_node: int) -> DeviceMesh:
    """[nodes, ranks of a node]. The groups that `init_device_mesh` makes would time out sooner than the run's own."""
    grid = torch.arange(ranks.size).view(-1, per_node)
    groups = [dist.new_subgroups_by_enumeration(rows.tolist(), WAIT_FOR_RANKS)[0] for rows in (grid.T, grid)]
    return DeviceMesh.from_group(groups, ranks.device.type, grid, mesh_dim_names=("replicate", "shard"))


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

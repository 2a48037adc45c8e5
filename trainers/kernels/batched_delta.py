"""The gated delta rule on a forest, for a GPU. delta.py gives the formulas.

All that does not depend on a chunk's first state is computed for every chunk at once. The states then pass down the
forest one generation of chunks at a time, so the number of operations follows the longest sequence and not the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import to_device
from data.batching.forest import Forest
from trainers.kernels.compiling import without_autocast
from trainers.kernels.delta import CHUNK, EPSILON, chunks_of


@dataclass(frozen=True)
class Generations:
    """A forest's chunks, sorted by how many chunks precede each one on its path."""

    sizes: list[int]  # the number of chunks in each generation
    parents: tuple[Tensor, ...]  # for each generation, the index of each chunk's parent in the previous one
    cells: Tensor  # [tokens] each token's index in [chunks x CHUNK]

    @classmethod
    def of(cls, forest: Forest, device: torch.device) -> "Generations":
        chunks, members, parents = chunks_of(forest, device), list[list[int]](), list[list[int]]()
        found: dict[int | None, tuple[int, int]] = {None: (-1, 0)}  # by a chunk's last token: its generation and index
        for number, chunk in enumerate(chunks):
            above, parent = found[chunk.parent]
            if above + 1 == len(members):
                members.append([])
                parents.append([])
            found[chunk.last] = above + 1, len(members[above + 1])
            members[above + 1].append(number)
            parents[above + 1].append(parent)
        ranks, sizes = np.concatenate(members).argsort(), list(map(len, members))
        cells = [rank * CHUNK + np.arange(chunk.length) for rank, chunk in zip(ranks, chunks, strict=True)]
        on_device = [to_device(torch.from_numpy(np.concatenate(parts)), device) for parts in (parents, cells)]
        return cls(sizes, on_device[0].split(sizes), on_device[1])

    def by_chunk(self, tokens: Tensor) -> Tensor:
        """[tokens, heads, size] -> [chunks, heads, CHUNK, size]. The padding's g and beta of 0 keep the state."""
        cells = tokens.new_zeros(sum(self.sizes) * CHUNK, *tokens.shape[1:]).index_copy_(0, self.cells, tokens)
        return cells.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    def each(self, *by_chunk: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each generation: its parents, and a view [chunks x heads, ...] of each tensor."""
        sizes = [size * by_chunk[0].shape[1] for size in self.sizes]
        return zip(self.parents, *(part.flatten(0, 1).split(sizes) for part in by_chunk), strict=True)


def _unit(vectors: Tensor) -> Tensor:
    """Of length 1. RMSNorm is one kernel, and gives a length of the root of the size."""
    size = vectors.shape[2]
    return torch.rms_norm(vectors, (size,), vectors.new_full((size,), size**-0.5), EPSILON / size)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, plan: Generations) -> Tensor:
    """As in delta.py. Products run in the values' type. The decays, the inverse and the states are fp32."""
    dtype, repeats = value.dtype, value.shape[1] // key.shape[1]
    if repeats > 1:
        query, key = query.repeat_interleave(repeats, 1), key.repeat_interleave(repeats, 1)
    with without_autocast(value):
        q, k, v = map(plan.by_chunk, (_unit(query.to(dtype)), _unit(key.to(dtype)), value))
        g, beta = plan.by_chunk(torch.stack([g.float(), beta.float()], 2)).split(1, 3)
        total, identity = g.mT.cumsum(3).mT, torch.eye(CHUNK, device=g.device)
        e, decay = total.exp(), (total - total.mT + torch.full_like(identity, -torch.inf).triu_(1)).exp()
        system = k @ k.mT * decay * beta
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
        fresh, held = inverse.to(dtype) @ v, (inverse * e.mT).to(dtype) @ k
        first, corrections = _States.apply(plan, fresh, held, (k * decay[:, :, -1:].mT).to(dtype), e[:, :, -1:])
        scale = key.shape[2] ** -0.5
        output = torch.addcmul((q @ k.mT * (decay * scale)).to(dtype) @ corrections, q @ first, (e * scale).to(dtype))
        return output.transpose(1, 2).flatten(0, 1).index_select(0, plan.cells)


class _States(torch.autograd.Function):
    """Each chunk's first state S and its corrections U = fresh - held S. Its children start from kept S + written' U.

    The backward pass is written out, as autograd would launch twice the kernels for each generation.
    """

    @staticmethod
    def forward(ctx: Any, plan: Generations, fresh: Tensor, held: Tensor, written: Tensor, kept: Tensor) -> Any:
        firsts, corrections = fresh.new_empty(*fresh.shape[:2], held.shape[3], fresh.shape[3]), fresh.clone()
        size = firsts[0].numel()
        states = firsts.new_zeros(size, dtype=torch.float32)
        for parents, first, own, holds, writes, keeps in plan.each(firsts, corrections, held, written.mT, kept):
            states = states.view(-1, size).index_select(0, parents).view(first.shape)
            own.baddbmm_(holds, first.copy_(states), alpha=-1)
            states = torch.addcmul(torch.bmm(writes, own), states, keeps)
        ctx.plan = plan
        ctx.save_for_backward(firsts, corrections, held, written, kept)
        return firsts, corrections

    @staticmethod
    def backward(ctx: Any, to_firsts: Tensor, to_corrections: Tensor) -> tuple[Tensor | None, ...]:
        (firsts, corrections, held, written, kept), plan = ctx.saved_tensors, ctx.plan
        to_finals, to_fresh = torch.empty_like(firsts), to_corrections.clone(memory_format=torch.contiguous_format)
        generations, size = list(plan.each(to_firsts, to_fresh, to_finals, held.mT, written, kept)), firsts[0].numel()
        children: tuple[Tensor, Tensor] | None = None
        for parents, to_first, to_own, to_final, holds, writes, keeps in reversed(generations):
            exact = torch.zeros_like(to_final, dtype=torch.float32)
            if children:
                exact.view(-1, size).index_add_(0, *children)
            to_own.baddbmm_(writes, to_final.copy_(exact))
            children = parents, torch.addcmul(to_first.baddbmm(holds, to_own, alpha=-1), exact, keeps).view(-1, size)
        to_kept = (to_finals * firsts).sum((2, 3), keepdim=True, dtype=torch.float32)
        return None, to_fresh, (to_fresh @ firsts.mT).neg_(), corrections @ to_finals.mT, to_kept

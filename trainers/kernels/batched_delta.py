"""The gated delta rule on a forest, for a GPU. delta.py gives the formulas.

All that does not depend on a chunk's first state is computed for every chunk at once. The states then pass down the
forest: in one Triton kernel if the rule is fused, and otherwise one generation of chunks at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import HoldsTensors
from data.batching.forest import Forest
from trainers.kernels.compiling import Step, compiled, differentiable, without_autocast
from trainers.kernels.delta import CHUNK, EPSILON, chunks_of

_CHUNK_MULTIPLE = 8  # so that shapes repeat


@dataclass(frozen=True)
class ChunkPlan(HoldsTensors):
    """A forest's chunks, sorted by how many chunks precede each one on its path. Spare chunks are empty roots."""

    sizes: list[int]  # the number of chunks in each generation
    cells: Tensor  # [tokens] each token's index in [chunks x CHUNK]
    parents: Tensor  # [chunks] 1 + the index of each chunk's parent, or 0 for a root
    by_tree: Tensor  # [chunks] the indices, a tree at a time, with parents before their children
    tree_bounds: Tensor  # [chunks + 1] where each tree starts in `by_tree`. The last trees are empty.

    @classmethod
    def of(cls, forest: Forest, device: torch.device, count: int = 0) -> "ChunkPlan":
        chunks = chunks_of(forest, device)
        count = count or len(chunks) + -len(chunks) % _CHUNK_MULTIPLE
        parents, generations, roots = np.full(count, -1), np.zeros(count, dtype=int), np.arange(count)
        ending_at = {chunk.last: number for number, chunk in enumerate(chunks)}
        for number, chunk in enumerate(chunks):
            if chunk.parent is not None:
                parents[number] = parent = ending_at[chunk.parent]
                generations[number], roots[number] = generations[parent] + 1, roots[parent]
        order = generations.argsort(kind="stable")
        ranks, tree_sizes = order.argsort(), np.unique(roots, return_counts=True)[1]
        arrays = [
            np.concatenate([ranks[number] * CHUNK + np.arange(chunk.length) for number, chunk in enumerate(chunks)]),
            np.where(parents < 0, 0, ranks[parents] + 1)[order],
            ranks[roots.argsort(kind="stable")],
            np.pad(tree_sizes, (1, count - len(tree_sizes))).cumsum(),
        ]
        return cls(np.bincount(generations).tolist(), *map(torch.from_numpy, arrays)).to(device)

    def by_generation(self, *by_chunk: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(part.split(self.sizes) for part in (self.parents, *by_chunk)), strict=True)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, plan: ChunkPlan, fused: bool = False
) -> Tensor:
    """As in delta.py. Products run in the values' type. The decays, the inverse and the states are fp32."""

    def run(step: Step, *arguments: Tensor) -> Any:
        return (differentiable(step) if fused else step)(*arguments)

    with without_autocast(value):
        q, k, v, total, *betas, system = run(_in_chunks, query, key, value, g, beta, plan.cells, plan.parents)
        identity = torch.eye(CHUNK, device=value.device)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        firsts, corrections = _States.apply(plan, fused, *run(_before_states, inverse, k, v, total, *betas))
        return run(_after_states, q, k, total, firsts, corrections, plan.cells)[0]


def _over_length(vectors: Tensor) -> Tensor:
    return (vectors.float().square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def _decay(total: Tensor) -> Tensor:
    places = torch.arange(CHUNK, device=total.device)
    return (total - total.mT).masked_fill(places[:, None] < places, -torch.inf).exp()


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, cells: Tensor, parents: Tensor
) -> tuple[Tensor, ...]:
    """[tokens, heads, size] -> [chunks, heads, CHUNK, size]. The padding's g and beta of 0 keep the state."""

    def by_chunk(tokens: Tensor, dtype: torch.dtype) -> Tensor:
        heads, size = tokens.shape[1:]
        at = (cells[:, None] // CHUNK, torch.arange(heads, device=cells.device), cells[:, None] % CHUNK)
        return tokens.new_zeros(parents.shape[0], heads, CHUNK, size, dtype=dtype).index_put(at, tokens.to(dtype))

    # Normalising a key would round it again. With corrections that are divided by its length, that is not needed.
    factor = _over_length(key)
    if value.dtype == torch.float16:  # whose range is too small for that
        query, key, factor = query * _over_length(query), key * factor, torch.ones_like(factor)
    q, k, v = (by_chunk(part, value.dtype) for part in (query, key, value))
    of_v = beta[..., None] * factor
    g, of_v, of_k = (by_chunk(part, torch.float32) for part in (g[..., None], of_v, of_v * factor))
    total = g.squeeze(3).cumsum(2)[..., None]
    return q, k, v, total, of_v, of_k, k @ k.mT * _decay(total) * of_k


def _before_states(
    inverse: Tensor, k: Tensor, v: Tensor, total: Tensor, of_v: Tensor, of_k: Tensor
) -> tuple[Tensor, ...]:
    """The factors that `_States` takes. `of_v` and `of_k` stand for beta beside the values and the keys."""
    last = total[:, :, -1:]
    fresh, held = (inverse * of_v.mT).to(v.dtype) @ v, (inverse * (of_k * total.exp()).mT).to(k.dtype) @ k
    return fresh, held, (k * (last - total).exp()).to(k.dtype), last.exp()


def _after_states(
    q: Tensor, k: Tensor, total: Tensor, firsts: Tensor, corrections: Tensor, cells: Tensor
) -> tuple[Tensor]:
    """The queries too are not rounded again: their norm is applied last."""
    output = (q @ k.mT * _decay(total)).to(q.dtype) @ corrections + q @ firsts * total.exp()
    output = output * _over_length(q) * q.shape[3] ** -0.5
    return (output[cells // CHUNK, :, cells % CHUNK].to(q.dtype),)


class _States(torch.autograd.Function):
    """Each chunk's first state S and its corrections U = fresh - held S. Its children start from kept S + written' U.

    `finals` holds those, after a row of zeros for the roots.
    """

    @staticmethod
    def forward(ctx: Any, plan: ChunkPlan, fused: bool, *factors: Tensor) -> tuple[Tensor, Tensor]:
        fresh, held, written, kept = (part.contiguous() for part in factors)
        firsts, corrections = fresh.new_empty(*fresh.shape[:2], held.shape[3], fresh.shape[3]), fresh.clone()
        finals = firsts.new_empty(1 + len(firsts), *firsts.shape[1:], dtype=torch.float32)
        finals[0].zero_()
        (walk_trees if fused else _walk_generations)(plan, False, finals, firsts, corrections, held, written, kept)
        ctx.plan, ctx.fused = plan, fused
        ctx.save_for_backward(firsts, corrections, held, written, kept)
        return firsts, corrections

    @staticmethod
    def backward(ctx: Any, to_firsts: Tensor, to_corrections: Tensor) -> tuple[Tensor | None, ...]:
        firsts, corrections, *factors = ctx.saved_tensors
        to_finals = firsts.new_zeros(1 + len(firsts), *firsts.shape[1:], dtype=torch.float32)
        to_fresh = to_corrections.clone(memory_format=torch.contiguous_format)
        walk, to_factors = (walk_trees, compiled(_to_factors)) if ctx.fused else (_walk_generations, _to_factors)
        walk(ctx.plan, True, to_finals, to_firsts.contiguous(), to_fresh, *factors)
        return None, None, to_fresh, *to_factors(to_finals[1:], to_fresh, firsts, corrections)


def _to_factors(to_finals: Tensor, to_fresh: Tensor, firsts: Tensor, corrections: Tensor) -> tuple[Tensor, ...]:
    to_kept = (to_finals * firsts).sum((2, 3), keepdim=True)
    return -(to_fresh @ firsts.mT), corrections @ to_finals.to(firsts.dtype).mT, to_kept


def _walk_generations(plan: ChunkPlan, backward: bool, finals: Tensor, *others: Tensor) -> None:
    """Fill in `finals`, the firsts and the corrections, in place. Backward, those three are their gradients."""
    generations = list(plan.by_generation(finals[1:], *others))
    for parents, final, first, own, held, written, kept in reversed(generations) if backward else generations:
        if backward:
            own += written @ final.to(own.dtype)
            finals.index_add_(0, parents, torch.addcmul(first - held.mT @ own, final, kept))
        else:
            state = finals.index_select(0, parents)
            own -= held @ first.copy_(state)
            final.copy_(torch.addcmul(written.mT @ own, state, kept))


def walk_trees(plan: ChunkPlan, backward: bool, *tensors: Tensor) -> None:
    """The same in one kernel, whose launch depends only on the number of chunks."""
    from trainers.kernels.state_kernel import launch  # a CPU's PyTorch comes without Triton

    launch([plan.parents, plan.by_tree, plan.tree_bounds], backward, *tensors)

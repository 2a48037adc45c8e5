# mypy: allow-untyped-defs
"""The Triton kernel that passes a delta net's states along a forest, in 16 bits. batched_delta.py gives its plain form.

A program takes one tree, one head and some of the value's columns, and visits that tree's chunks in turn.
"""

import triton
import triton.language as tl
from torch import Tensor

_SIDE = 16  # the least that Triton multiplies
# Four warps would take Hopper's warp-group products, which Triton 3.6 miscompiles here: in some processes the results
# are wrong. With more stages, a state could be read ahead of the write that it depends on.
_OPTIONS = {"num_warps": 2, "num_stages": 1}


def launch(plan: list[Tensor], backward: bool, *tensors: Tensor) -> None:
    """The tensors are contiguous: finals, firsts, corrections, held, written and kept."""
    (chunks, heads, keys, values), tokens = tensors[1].shape, tensors[2].shape[2]
    rows, grid = max(triton.next_power_of_2(keys), _SIDE), (chunks, heads, triton.cdiv(values, _SIDE))
    _walk[grid](*plan, *tensors, backward, heads, tokens, keys, values, rows, _SIDE, **_OPTIONS)


@triton.jit
def _walk(
    parents,
    by_tree,
    tree_bounds,
    finals,
    firsts,
    corrections,
    held,
    written,
    kept,
    backward: tl.constexpr,
    heads: tl.constexpr,
    tokens: tl.constexpr,
    keys: tl.constexpr,
    values: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
):
    dtype: tl.constexpr = firsts.dtype.element_ty
    head = tl.program_id(1)
    token, key, value = tl.arange(0, tokens), tl.arange(0, rows), tl.program_id(2) * columns + tl.arange(0, columns)
    in_state, is_state = key[:, None] * values + value[None, :], (key[:, None] < keys) & (value[None, :] < values)
    in_own, is_own = token[:, None] * values + value[None, :], value[None, :] < values
    in_keys, is_key = token[:, None] * keys + key[None, :], key[None, :] < keys
    start, stop = tl.load(tree_bounds + tl.program_id(0)), tl.load(tree_bounds + tl.program_id(0) + 1)
    for at in range(start, stop):
        chunk = tl.load(by_tree + (start + stop - 1 - at if backward else at))
        index, parent = chunk * heads + head, tl.load(parents + chunk)
        above = finals + (parent * heads + head) * keys * values + in_state
        final = finals + (index + heads) * keys * values + in_state
        first, own = firsts + index * keys * values + in_state, corrections + index * tokens * values + in_own
        holds = tl.load(held + index * tokens * keys + in_keys, is_key, 0.0)
        writes = tl.load(written + index * tokens * keys + in_keys, is_key, 0.0)
        given, keeps = tl.load(own, is_own, 0.0), tl.load(kept + index)
        if backward:
            state = tl.load(final, is_state, 0.0)
            result = (given + tl.dot(writes, state.to(dtype))).to(dtype)
            passed = keeps * state - tl.dot(tl.trans(holds), result)
            passed += tl.load(first, is_state, 0.0) + tl.load(above, is_state & (parent > 0), 0.0)
            tl.debug_barrier()
            tl.store(above, passed, is_state & (parent > 0))
        else:
            state = tl.load(above, is_state, 0.0)
            result = (given - tl.dot(holds, state.to(dtype))).to(dtype)
            passed = keeps * state + tl.dot(tl.trans(writes), result)
            tl.debug_barrier()
            tl.store(first, state.to(dtype), is_state)
            tl.store(final, passed, is_state)
        tl.store(own, result, is_own)
        tl.debug_barrier()  # the next chunk's threads read what others have written

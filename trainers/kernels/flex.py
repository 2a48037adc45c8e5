"""Attention on a forest through FlexAttention, for layers with a soft cap or sinks.

The packed row lists each tree depth first, so a token's descendants are the tokens right after it. The mask therefore
needs two numbers for each key: the place where its descendants end, and the first position that is out of its reach.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from data.batching.batches import to_device
from data.batching.forest import Forest
from trainers.kernels.attention import AttentionSpec
from trainers.kernels.compiling import without_autocast

MIN_HEAD_SIZE = 16
_BLOCK = 128
_MIN_BLOCKS = 2  # a size of 1 would cause a recompilation


def block_mask(forest: Forest, window: int | None, chunk: int | None, device: torch.device) -> BlockMask:
    """The mask of the row, padded to whole blocks with tokens that see only themselves."""
    blocks = max(-(-forest.size // _BLOCK), _MIN_BLOCKS)
    positions = np.pad(forest.positions, (0, blocks * _BLOCK - forest.size))
    ends = np.arange(1, len(positions) + 1)
    for segment in forest.segments:
        ends[segment.path] = segment.last + 1
    limits = positions + (window or len(positions))
    limits = np.minimum(limits, (positions // chunk + 1) * chunk) if chunk else limits
    last_end, last_limit = (part.reshape(blocks, -1).max(1) for part in (ends, limits))
    first_place, first_position = np.arange(blocks) * _BLOCK, positions.reshape(blocks, -1).min(1)
    is_seen = np.tril((first_place[:, None] < last_end) & (first_position[:, None] < last_limit))
    arrays = (positions, ends, limits, is_seen.sum(1)[None, None], (~is_seen).argsort(1, kind="stable")[None, None])
    position, end, limit, counts, indices = (to_device(torch.from_numpy(part).int(), device) for part in arrays)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (position[query] < limit[key])

    mask = BlockMask.from_kv_blocks(counts, indices, mask_mod=sees)
    for part in (position, end, limit):
        torch._dynamo.maybe_mark_dynamic(part, 0)
    return mask


@cache
def _kernel(scale: float, softcap: float | None) -> Callable[..., Any]:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    def run(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Any:
        options: dict[str, Any] = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        return flex_attention(query, key, value, capped, mask, scale, kernel_options={"BACKEND": "TRITON"}, **options)

    run.__code__ = run.__code__.replace()  # PyTorch compiles one code object at most eight times
    return torch.compile(run)


def attend(inputs: list[Tensor], mask: BlockMask, spec: AttentionSpec) -> Tensor:
    """Queries, keys and values, each [1, heads, tokens, head size] -> [1, tokens, heads, head size]"""
    tokens = inputs[0].shape[2]
    padded = [nn.functional.pad(part, (0, 0, 0, mask.seq_lengths[0] - tokens)).contiguous() for part in inputs]
    for part in padded:
        torch._dynamo.maybe_mark_dynamic(part, 2)
    with without_autocast(padded[0]):
        output, totals = _kernel(spec.scale, spec.softcap)(*padded, mask)
    if spec.sinks is not None:  # a sink is a key with a value of zero, which takes its share of the softmax
        output = (output * torch.sigmoid(totals.lse - spec.sinks.float()[:, None])[..., None]).to(output.dtype)
    return output[:, :, :tokens].transpose(1, 2)

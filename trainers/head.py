"""The output head and its log-softmax, a tile of the vocabulary at a time.

Tokens x vocabulary is never one tensor. Up to a fixed amount of memory, a tile's exponentials are
kept for the backward pass; the tiles beyond that are computed again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# In elements. On a CPU a tile should stay in the cache; on a GPU it should outweigh its kernel launches.
TILE = {"cpu": 1 << 20, "gpu": 1 << 27}
KEPT = {"cpu": 1 << 26, "gpu": 1 << 29}


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's output before the softmax."""

    scale: float = 1.0
    softcap: float | None = None

    def of(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(hidden.dtype)
        logits = nn.functional.linear(hidden, weight.to(hidden.dtype), bias).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)


def token_log_probs(hidden: Tensor, head: nn.Linear, targets: Tensor, logits: Logits) -> Tensor:
    """log p(target), fp32, for each row of `hidden`. The matrix products run in `hidden`'s type."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _TiledLogProbs.apply(hidden, head.weight, head.bias, targets, logits, torch.is_grad_enabled())


def _local(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the tile, and whether it lies there at all."""
    columns = (targets - tile.start).clamp_(0, tile.stop - tile.start - 1)
    return columns[:, None], columns + tile.start == targets


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        form: Logits,
        training: bool,
    ) -> Tensor:
        kind, rows, vocabulary = "cpu" if hidden.is_cpu else "gpu", len(hidden), len(weight)
        width = max(TILE[kind] // rows // 64, 8) * 64
        ctx.tiles = [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
        ctx.kept, ctx.form = {}, form
        picked = hidden.new_zeros(rows, dtype=torch.float32)
        totals = []
        for tile in ctx.tiles:
            logits = form.of(hidden, weight[tile], None if bias is None else bias[tile])
            columns, inside = _local(targets, tile)
            picked = torch.where(inside, logits.gather(1, columns)[:, 0], picked)
            peak = logits.amax(1, keepdim=True)
            totals.append(logits.sub_(peak).exp_().sum(1, keepdim=True).log_().add_(peak))
            if training and form.softcap is None and rows * tile.stop <= KEPT[kind]:
                ctx.kept[tile.start] = logits, peak
        normalizer = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, targets, normalizer)
        return picked - normalizer[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer = ctx.saved_tensors
        form, upstream = ctx.form, upstream[:, None] * ctx.form.scale
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for tile in ctx.tiles:
            # d log p(target) / d logits = onehot(target) - softmax
            slope = None
            if tile.start in ctx.kept:
                exponentials, peak = ctx.kept.pop(tile.start)
                to_logits = exponentials.mul_((peak - normalizer).exp_().mul_(-upstream))
            else:
                logits = form.of(hidden, weight[tile], None if bias is None else bias[tile])
                slope = None if form.softcap is None else 1 - (logits / form.softcap).square_()
                to_logits = logits.sub_(normalizer).exp_().mul_(-upstream)
            columns, inside = _local(targets, tile)
            to_logits.scatter_add_(1, columns, upstream * inside[:, None])
            if slope is not None:
                to_logits.mul_(slope)
            if to_bias is not None:
                to_bias[tile] = to_logits.sum(0)
            to_logits = to_logits.to(hidden.dtype)
            to_hidden += to_logits @ weight[tile].to(hidden.dtype)
            if to_weight is not None:
                to_weight[tile] = to_logits.T @ hidden
        return to_hidden.to(hidden.dtype), to_weight, to_bias, None, None, None

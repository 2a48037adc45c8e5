"""The output head and its log-softmax, a tile of the vocabulary at a time.

The tokens x vocabulary logits are never held as one tensor. Up to a memory limit, tiles of logits are saved for the
backward pass, and the rest are recomputed. Logits are fp32 in any precision, because some models' logits are near
1,000, where bf16 has steps of 4.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainers.kernels.casts import cast_weight, compute_dtype
from trainers.kernels.compiling import compiled, without_autocast
from trainers.kernels.divergence import REVERSE_KL, slopes, terms
from trainers.kernels.embeddings import gradient_buffer
from trainers.kernels.linear import add_product, product_in_fp32, row_multiple

CPU_TILE = 1 << 20  # elements, so that it stays in the cache
# A kernel that is compiled for any width is slow, so a GPU has one width, and a narrower one for very long examples.
GPU_TILE_WIDTH, _GPU_TILE_ROWS = 8192, 16384
KEPT = {"cpu": 1 << 28, "gpu": 1 << 31}  # in bytes


def tile_width(rows: int, device: str) -> int:
    if device == "cpu":
        return max(CPU_TILE // rows // 64, 8) * 64
    return GPU_TILE_WIDTH if rows <= _GPU_TILE_ROWS else GPU_TILE_WIDTH // 4


@dataclass(frozen=True)
class LogitTransform:
    """The scale and the soft cap that a model applies to its head's output before the softmax."""

    scale: float = 1.0
    softcap: float | None = None

    def of(self, raw: Tensor) -> Tensor:
        logits = raw if self.scale == 1 else raw * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def at(self, temperature: float) -> "LogitTransform":
        """The transform that also divides the logits by a temperature."""
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature)

    def back(self, slope: Tensor, logits: Tensor) -> Tensor:
        """Backpropagate through the soft cap, in place. The caller applies the scale, to a smaller tensor."""
        return slope if self.softcap is None else slope.mul_(1 - (logits / self.softcap).square())


@dataclass(frozen=True)
class OtherHead:
    """Another model's hidden states and head, which give its logits for the same tokens. It gets no gradient.

    Both distributions are over the rows of this `weight`. `mix` selects the divergence, as in divergence.py.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    mix: float = REVERSE_KL

    def logits(self, tile: slice) -> Tensor:
        return self.transform.of(_raw(self.hidden, self.weight, self.bias, tile))


def _logsumexp(raw: Tensor, transform: LogitTransform) -> Tensor:
    return transform.of(raw).logsumexp(1)


def _add_at(slope: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Add each row's value at its column, in place, if the tile has that column."""
    if isinstance(
        slope.shape[0], torch.SymInt
    ):  # when compiled, a comparison fuses with its neighbours, and a scatter does not
        is_own = torch.arange(slope.shape[1], device=slope.device, dtype=columns.dtype) == columns[:, None]
        return slope.addcmul_(is_own.float(), values)
    columns, inside = _within(columns[:, None].long(), slice(0, slope.shape[1]))
    return slope.scatter_add_(1, columns, values * inside)


def _to_raw(
    raw: Tensor, transform: LogitTransform, columns: Tensor, normalizer: Tensor, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    """d log p(target) / d logits = onehot(target) - softmax, backpropagated to the head's output."""
    logits, upstream = transform.of(raw), upstream[:, None] * transform.scale
    slope = (logits - normalizer[:, None]).exp_().mul_(-upstream)
    return transform.back(_add_at(slope, columns, upstream), logits).to(dtype)


def _entropy_and_kl(raw: Tensor, transform: LogitTransform, other: Tensor | None) -> Tensor:
    """[4, rows] within one tile: the logsumexp, the entropy, the logsumexp of `other`, and the KL from `other`."""
    logits = transform.of(raw)
    top = logits.amax(1, keepdim=True)
    shifted = logits - top
    weights = shifted.exp()
    total = weights.sum(1)
    log_total, entropy = top[:, 0] + total.log(), total.log() - shifted.mul_(weights).sum(1) / total
    if other is None:
        return torch.stack([log_total, entropy, log_total, torch.zeros_like(total)])
    other_total = other.logsumexp(1)
    kl = (logits - other).sub_((log_total - other_total)[:, None]).mul_(weights).sum(1) / total
    return torch.stack([log_total, entropy, other_total, kl])


def _joined(tiles: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Combine the tiles' `_entropy_and_kl` into that of the whole vocabulary, by the chain rules of entropy and KL."""
    totals, entropies, other_totals, kls = torch.stack(tiles, 1)
    log_mass, other_log_mass = totals.log_softmax(0), other_totals.log_softmax(0)
    entropy, kl = ((log_mass.exp() * part).sum(0) for part in (entropies - log_mass, kls + log_mass - other_log_mass))
    return totals.logsumexp(0), entropy, other_totals.logsumexp(0), kl


def _to_raw_with_kl(
    raw: Tensor, transform: LogitTransform, columns: Tensor, other: Tensor, known: Tensor, dtype: torch.dtype
) -> Tensor:
    """`_to_raw`, and d KL / d logits = softmax * (log p - log q - KL).

    `known`'s columns are the normalizer, the bracket's offset from `logits - other`, and the two upstream gradients.
    """
    normalizer, offset, to_log_prob, to_kl = known.split(1, 1)
    logits, to_log_prob, to_kl = transform.of(raw), to_log_prob * transform.scale, to_kl * transform.scale
    slope = (logits - other).sub_(offset).mul_(to_kl).sub_(to_log_prob).mul_((logits - normalizer).exp_())
    return transform.back(_add_at(slope, columns, to_log_prob), logits).to(dtype)


def _to_raw_with_mix(
    raw: Tensor, transform: LogitTransform, columns: Tensor, other: Tensor, known: Tensor, mix: float
) -> Tensor:
    """`_to_raw`, and d divergence / d logits = slopes - softmax * the sum of the slopes.

    `known`'s columns are the normalizer, that sum, the two upstream gradients, and the normalizer of `other`.
    """
    normalizer, total, to_log_prob, to_divergence, other_normalizer = known.split(1, 1)
    to_log_prob, to_divergence = to_log_prob * transform.scale, to_divergence * transform.scale
    log_probs = (logits := transform.of(raw)) - normalizer
    slope = slopes(log_probs, other - other_normalizer, mix).mul_(to_divergence)
    slope.addcmul_(log_probs.exp_(), to_log_prob + to_divergence * total, value=-1)
    return transform.back(_add_at(slope, columns, to_log_prob), logits)


@dataclass(frozen=True)
class Kernels:
    """The operations on a tile, apart from its matrix products."""

    logsumexp: Callable[..., Tensor] = _logsumexp
    to_raw: Callable[..., Tensor] = _to_raw
    entropy_and_kl: Callable[..., Tensor] = _entropy_and_kl
    to_raw_with_kl: Callable[..., Tensor] = _to_raw_with_kl


def fused_kernels() -> Kernels:
    """Compiled kernels for `token_log_probs`, each of which reads its tile once."""
    return Kernels(compiled(_logsumexp), compiled(_to_raw))


def with_fused_entropy(kernels: Kernels) -> Kernels:
    """These kernels, with compiled ones for the entropy and the KL."""
    return replace(kernels, entropy_and_kl=compiled(_entropy_and_kl), to_raw_with_kl=compiled(_to_raw_with_kl))


def token_log_probs(hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, kernels: Kernels) -> Tensor:
    """log p(target), fp32, for each row of `hidden`. The matrix products run in `hidden`'s type."""
    return _tiled(hidden, head, targets, transform, kernels, False, None)


def token_log_probs_entropy_kl(
    hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, kernels: Kernels, other: OtherHead | None
) -> Tensor:
    """[3, rows]: the log-probability, the entropy (without gradient), and the divergence from `other`, or else 0."""
    return _tiled(hidden, head, targets, transform, kernels, True, other)


def token_log_probs_at(
    hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, kernels: Kernels, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """`token_log_probs_entropy_kl` without another head, and the log-probabilities of [rows, K] other tokens."""
    scores = _tiled(hidden, head, targets, transform, kernels, True, None, torch.cat([targets[:, None], tokens], 1))
    logits = transform.of(scores[3:])
    return scores[:3], (scores[0] + (logits[1:] - logits[0])).T


def _tiled(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    transform: LogitTransform,
    kernels: Kernels,
    with_entropy: bool,
    other: OtherHead | None,
    also: Tensor | None = None,
) -> Tensor:
    """The head's outputs at the [rows, K] tokens of `also` become K further rows of the result."""
    delta, ids = getattr(head, "rows_lora_delta", None), getattr(head, "rows_lora_ids", None)  # see token_rows.py
    padding = -len(targets) % row_multiple(hidden.device, hidden.dtype)
    if padding:
        pad = partial(nn.functional.pad, pad=(0, 0, 0, padding))
        hidden, targets, also = (
            pad(hidden),
            nn.functional.pad(targets, (0, padding)),
            also if also is None else pad(also),
        )
        other = other and replace(other, hidden=pad(other.hidden))
    with without_autocast(hidden):
        added = None if delta is None else hidden.float() @ delta.float().T
        options = (transform, kernels, with_entropy, other, also, torch.is_grad_enabled())
        scores = _TiledLogProbs.apply(hidden, head.weight, head.bias, added, ids, targets, *options)
    return scores[..., :-padding] if padding else scores


def _within(ids: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """The column of each id in a tile, and whether it is in that tile at all."""
    columns = (ids - tile.start).clamp_(0, tile.stop - tile.start - 1)
    return columns, columns + tile.start == ids


def _tile_output(hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Any, ids: Tensor, tile: slice) -> Tensor:
    """A tile of the head's output, including what its trained rows add. `added` is [rows, ids], or None."""
    raw = _raw(hidden, weight, bias, tile)
    if added is None:
        return raw
    columns, inside = _within(ids, tile)
    return raw.index_add_(1, columns, added * inside)


def _raw(hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: slice) -> Tensor:
    """[rows, tile] the head's output in fp32, outside autograd. The product runs in `hidden`'s type."""
    raw = product_in_fp32(hidden, cast_weight(weight, hidden.dtype, tile).T)
    return raw if bias is None else raw.add_(bias[tile])


def keep_output_in_fp32(head: nn.Module) -> None:
    """Make a head output fp32 when the model calls it directly, as in `generate`."""
    layer = getattr(head, "base_layer", head)  # the layer inside an adapter
    if isinstance(layer, nn.Linear):
        layer.forward = partial(_in_fp32, layer)  # type: ignore[method-assign]


def _in_fp32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    dtype = compute_dtype(hidden)
    with without_autocast(hidden):
        if torch.is_grad_enabled():
            bias = None if layer.bias is None else layer.bias.float()
            return nn.functional.linear(hidden.float(), layer.weight.float(), bias)
        raw = _raw(hidden.flatten(0, -2).to(dtype), layer.weight, layer.bias, slice(None))
        return raw.unflatten(0, hidden.shape[:-1])


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        added: Tensor | None,
        ids: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        kernels: Kernels,
        with_entropy: bool,
        other: OtherHead | None,
        also: Tensor | None,
        training: bool,
    ) -> Tensor:
        kind, rows, vocabulary = "cpu" if hidden.is_cpu else "gpu", len(hidden), len(other.weight if other else weight)
        width, reads_twice = tile_width(rows, kind), other is not None and other.mix != REVERSE_KL
        ctx.tiles = [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
        ctx.kept, ctx.transform, ctx.kernels, ctx.other, ctx.also = {}, transform, kernels, other, also
        ctx.weight = weight  # not saved: a saved-tensor hook would return an alias without the gradient buffer
        columns, candidates, parts = (targets % width)[:, None], [], []
        outputs = hidden.new_zeros((rows, 0) if also is None else also.shape, dtype=torch.float32)
        for tile in ctx.tiles:
            raw, other_logits = _tile_pair(ctx, hidden, bias, added, ids, tile)
            candidates.append(raw.gather(1, columns if raw.shape[1] == width else columns % raw.shape[1]))
            if also is not None:
                places, inside = _within(also, tile)
                outputs += raw.gather(1, places) * inside
            parts.append(
                kernels.entropy_and_kl(raw, transform, other_logits)
                if with_entropy
                else kernels.logsumexp(raw, transform)
            )
            if (training or reads_twice) and rows * tile.stop * raw.element_size() * (2 if other else 1) <= KEPT[kind]:
                ctx.kept[tile.start] = raw, other_logits
        picked = torch.cat(candidates, 1).gather(1, (targets // width)[:, None])[:, 0]
        if not with_entropy:
            normalizer = torch.stack(parts).logsumexp(0)
            ctx.save_for_backward(hidden, bias, added, ids, targets, normalizer, None, None)
            return transform.of(picked) - normalizer
        normalizer, entropy, other_normalizer, divergence = _joined(parts)
        offset = normalizer - other_normalizer + divergence
        if other and reads_twice:  # any other divergence than the reverse KL needs both normalizers first
            divergence, offset = torch.zeros(2, rows, device=hidden.device).unbind()
            for tile in ctx.tiles:
                raw, other_logits = _tile_pair(ctx, hidden, bias, added, ids, tile)
                both = (transform.of(raw) - normalizer[:, None], other_logits - other_normalizer[:, None], other.mix)
                divergence, offset = divergence + terms(*both).sum(1), offset + slopes(*both).sum(1)
        ctx.save_for_backward(hidden, bias, added, ids, targets, normalizer, offset, other_normalizer)
        return torch.vstack([transform.of(picked) - normalizer, entropy, divergence, outputs.T])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, bias, added, ids, targets, normalizer, offset, other_normalizer = ctx.saved_tensors
        weight, other = ctx.weight, ctx.other
        to_added = torch.zeros_like(added) if ctx.needs_input_grad[3] else None
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = buffer = gradient_buffer(weight)
        if buffer is None and ctx.needs_input_grad[1]:
            to_weight = torch.zeros_like(weight)
        to_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        targets, to_log_prob = targets.int(), (upstream if offset is None else upstream[0]).contiguous()
        known = torch.stack([normalizer, offset, to_log_prob, upstream[2]], 1) if other else hidden
        for tile in ctx.tiles:
            raw, other_logits = _tile_pair(ctx, hidden, bias, added, ids, tile)
            ctx.kept.pop(tile.start, None)
            given = (raw, ctx.transform, targets - tile.start)
            if other and other.mix != REVERSE_KL:
                with_other = torch.column_stack([known, other_normalizer])
                to_raw = _to_raw_with_mix(*given, other_logits, with_other, other.mix).to(hidden.dtype)
            elif other:
                to_raw = ctx.kernels.to_raw_with_kl(*given, other_logits, known, hidden.dtype)
            elif ctx.also is not None:
                places, inside = _within(ctx.also, tile)
                to_raw = _to_raw(*given, normalizer, to_log_prob, torch.float32)
                to_raw = to_raw.scatter_add_(1, places, upstream[3:].T * inside).to(hidden.dtype)
            else:
                to_raw = ctx.kernels.to_raw(*given, normalizer, to_log_prob, hidden.dtype)
            add_product(to_hidden, to_raw, cast_weight(weight, hidden.dtype, tile), cancels=True)
            if to_weight is not None:
                add_product(to_weight[tile], to_raw.T, hidden)
            if to_bias is not None:
                to_bias[tile] = to_raw.sum(0, dtype=torch.float32)
            if to_added is not None:
                columns, inside = _within(ids, tile)
                to_added += to_raw[:, columns] * inside
        return to_hidden.to(hidden.dtype), to_weight if buffer is None else None, to_bias, to_added, *[None] * 8


def _tile_pair(
    ctx: Any, hidden: Tensor, bias: Tensor | None, added: Any, ids: Tensor, tile: slice
) -> tuple[Tensor, Any]:
    """A tile of the head's output, and of the other head's logits if there is one. They may have been kept."""
    if tile.start in ctx.kept:
        return ctx.kept[tile.start]
    return _tile_output(hidden, ctx.weight, bias, added, ids, tile), ctx.other.logits(tile) if ctx.other else None

"""Computes the tokens of some prompts that `Prefixes` does not hold yet. A token that they share is computed once."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from data.batching.batches import to_device
from data.batching.forest import Forest
from data.images import cut_point, has_images
from trainers.kernels.attention import AttentionSpec, additive, attend, out_of_reach, within_runs
from trainers.kernels.compiling import without_autocast
from trainers.kernels.packing import Packing, RunMixer
from trainers.memory.estimate import PREFILL_TOKENS
from trainers.sampling.kv_cache import cache_dtype
from trainers.sampling.prefixes import Prefix, Prefixes
from trainers.scoring.scorer import Scorer

_PIECE_TOKENS = 2048  # this bounds a piece's attention mask


def prefill(scorer: Scorer, prefixes: Prefixes, prompts: Sequence[list[int]]) -> list[Prefix]:
    """Each prompt as a computed prefix. A piece may continue one of the same pass, which each layer fills first."""
    found, passes, room = [], list[list[Prefix]](), 0
    for ids in prompts:
        prefix, seen = prefixes.longest(ids)
        known = len(prefix.ids)
        # A piece ends where the prompt leaves an earlier one, so that the next prompt finds a recurrent state there.
        cuts = (cut_point(ids, at) for at in range(known, len(ids), _PIECE_TOKENS))
        for start, stop in pairwise(sorted({*cuts, seen, len(ids)})):
            if stop - start > room:
                passes.append([])
                room = PREFILL_TOKENS["cpu" if scorer.model.device.type == "cpu" else "gpu"]
            passes[-1].append(prefix := prefix.extended(ids[start:stop]))
            room -= stop - start
        if known < len(ids):
            prefixes.add(prefix)
        found.append(prefix)
    for unfilled in passes:
        _fill(scorer, unfilled)
    return found


def _fill(scorer: Scorer, prefixes: list[Prefix]) -> None:
    """Compute the last piece of each prefix, in one pass."""
    device, pieces = scorer.model.device, [prefix.pieces[-1] for prefix in prefixes]
    spans = [slice(*ends) for ends in pairwise(accumulate((piece.stop - piece.start for piece in pieces), initial=0))]
    tokens = [(prefix.ids[at], at) for prefix in prefixes for at in range(prefix.pieces[-1].start, len(prefix.ids))]
    ids, positions = to_device(torch.tensor(tokens).T.contiguous(), device)
    masks, images = dict[object, Tensor](), None
    if any(has_images(prefix.ids) for prefix in prefixes):
        with scorer.autocast(keep_casts=True):
            images = scorer.require_vision().in_row([(prefix.ids, prefix.pieces[-1].start) for prefix in prefixes])

    def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        outputs = []
        with without_autocast(query):
            for prefix, piece, span in zip(prefixes, pieces, spans, strict=True):
                piece.layers.append([part[0, :, span].to(cache_dtype(value), copy=True) for part in (key, value)])
                parts = [parts for _, parts in prefix.parts(len(piece.layers) - 1)]
                keys, values = (torch.cat(side, 1)[None] for side in zip(*parts, strict=True))
                runs = images.runs if images and len(piece.layers) - 1 in images.two_way_layers else []
                if (kind := (piece, spec.window, spec.chunk, bool(runs))) not in masks:
                    places, moved = (
                        (positions[span, None], torch.arange(piece.stop, device=device)),
                        piece.start - span.start,
                    )
                    own = [
                        range(run.start + moved, run.stop + moved)
                        for run in runs
                        if span.start <= run.start < span.stop
                    ]
                    hidden = out_of_reach(*places, spec) & ~within_runs(*places, own)
                    masks[kind] = additive(hidden, keys)
                outputs.append(attend(query[:, :, span].to(keys.dtype), keys, values, masks[kind], spec))
            return torch.cat(outputs, 2).transpose(1, 2).to(value.dtype)

    def mix(mixer: Any, run: RunMixer, hidden: Tensor) -> Tensor:
        outputs = []
        for prefix, piece, span in zip(prefixes, pieces, spans, strict=True):
            cache = (
                deepcopy(prefix.pieces[-2].states[mixer]) if piece.start else DynamicCache(config=scorer.model.config)
            )
            outputs.append(run(hidden[:, span].contiguous(), cache))
            piece.states[mixer] = cache
        return torch.cat(outputs, 1)

    scorer.next_logits(ids, Packing(Forest([]), positions, attention, mix=mix, images=images), positions.new_zeros(1))

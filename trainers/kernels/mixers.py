"""Convolution and recurrent layers on a forest. A mixer is any module that owns a `Conv1d`.

There are two exact methods. With whole rows, the mixer runs on each segment's whole path, which recomputes shared
prefixes but needs no code for the model's family. With state passing, the mixer runs once on the packed row, and only
its convolution and its delta rule are replaced: the convolution reads its earlier inputs from a segment's ancestors,
and the delta rule starts from their state.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batching.batches import pad, to_device
from data.batching.forest import Forest
from trainers.kernels.packing import CannotPack, Packing, current_packing, packed_as

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def owns_convolution(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def continues_one_token_at_a_time(model: nn.Module) -> bool:
    """Mamba-1 layers discard their cached state when they are given several tokens at once."""
    return any(hasattr(module, "dt_proj") for module in model.modules())


class Mixer:
    """Replaces a mixer's `forward`. Without a packing, it calls the original."""

    def __init__(self, module: nn.Module, passes_state: bool) -> None:
        self.module, self.passes_state = module, passes_state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, packing = type(self.module).forward, current_packing()
        if packing is None:
            return forward(self.module, *args, **kwargs)
        packing.mixer_calls += 1
        if self.passes_state and packing.mix is None:
            return forward(self.module, *args, **kwargs)
        hidden, *others = args or [kwargs.pop("hidden_states")]
        if hidden.shape[:2] != (1, len(packing.positions)):
            raise CannotPack(f"its {type(self.module).__name__} does not take one state for each token")

        def run(rows: Tensor, cache: Any = None) -> Tensor:
            given = {} if cache is None else {next(name for name in _CACHE_NAMES if name in kwargs): cache}
            with packed_as(None):
                return forward(self.module, rows, *others, **kwargs | given)

        if packing.mix:
            return packing.mix(self.module, run, hidden)
        return on_whole_rows(packing, run, hidden)


def passes_state(layer: nn.Module) -> bool:
    return isinstance(layer.forward, Mixer) and layer.forward.passes_state


def group_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group the lengths' indices so that padding to a group's longest adds at most a quarter to any member."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    while order:
        size = sum(5 * lengths[at] >= 4 * lengths[order[0]] for at in order)
        yield order[:size]
        order = order[size:]


@dataclass(frozen=True)
class _WholeRows:
    groups: list[Tensor]  # each [rows, longest]: the places of some segments' paths, then any padding
    own: Tensor  # [tokens] where each token is, in its own segment's row, among all the groups' cells

    @classmethod
    def of(cls, forest: Forest, device: torch.device) -> "_WholeRows":
        groups, own, offset = [], np.empty(forest.size, dtype=np.int64), 0
        for members in group_by_length([len(segment.path) for segment in forest.segments]):
            segments = [forest.segments[at] for at in members]
            groups.append(pad([segment.path for segment in segments], 0))
            for segment in segments:
                own[segment.start : segment.last + 1] = offset + np.arange(segment.depth, len(segment.path))
                offset += groups[-1].shape[1]
        return cls([to_device(group, device) for group in groups], to_device(torch.from_numpy(own), device))


def on_whole_rows(packing: Packing, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Run [1, tokens, width] through a causal layer. Padding is on the right, so it affects no real token."""
    rows, tokens = packing.plan(_WholeRows.of), hidden.squeeze(0)
    outputs = [run(tokens.index_select(0, group.flatten()).unflatten(0, group.shape)) for group in rows.groups]
    return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, rows.own)[None]

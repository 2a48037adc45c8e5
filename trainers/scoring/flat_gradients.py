"""Gradients at fixed addresses, which CUDA graphs add to. They lie in one buffer, so the ranks need one collective."""

from itertools import accumulate

import torch
from torch import nn

from trainers.distributed.ranks import Ranks

_ALIGNMENT = 64  # elements. A GPU's fastest kernels need aligned addresses.


class FlatGradients:
    """For a model whose trained weights are fp32."""

    def __init__(self, model: nn.Module) -> None:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        *starts, size = accumulate((weight.numel() + -weight.numel() % _ALIGNMENT for weight in weights), initial=0)
        self._buffer = buffer = torch.zeros(size, device=weights[0].device)
        self._views = {w: buffer.as_strided(w.shape, w.stride(), at) for w, at in zip(weights, starts, strict=True)}

    def attach(self) -> None:
        """Give the trained weights their gradients. These are zeroed, unless a weight has one already."""
        if not (kept := {weight: weight.grad for weight in self._views if weight.grad is not None}):
            self._buffer.zero_()
        for weight, view in self._views.items():
            if kept:
                view[...] = kept.get(weight, 0)
            weight.grad = view if weight.requires_grad else None

    def average(self, ranks: Ranks) -> None:
        ranks.sum(self._buffer).div_(ranks.size)

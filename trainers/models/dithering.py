"""Lets 16-bit passes see updates that are smaller than their rounding step.

Most checkpoints hold 16-bit values, so each fp32 weight starts in the middle of the interval that rounds to it. Passes
would see no change until it had moved half a step, and the fp32 model would run ahead of the one that is trained and
measured. So each weight starts at a random place in its interval instead. It still rounds to the same value, but an
update of a tenth of a step now moves a tenth of the rounded weights. The rounded weights are the ones to save.
"""

import zlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.distributed.sharding import full_tensor
from trainers.models.structure import fp32_expert_stacks, is_reward_model, routers, weights_kept_in_fp32
from trainers.runtime.rounding import REMAINDERS, chunk_size, pieces

_INTERVAL = {torch.bfloat16: REMAINDERS, torch.float16: REMAINDERS >> 3}  # fp32 values that round to one value
_PERIOD = 65_521  # of a matrix's offsets. It is a prime, so that they do not repeat down a column.


class Dithering:
    """Create it before any weight changes. On a sharded model, every rank must call each method."""

    def __init__(self, model: PreTrainedModel, precision: torch.dtype, *, casts_head: bool = True) -> None:
        self.model, self.precision, self._interval = model, precision, _INTERVAL[precision]
        cast = _cast_matrices(model, casts_head)
        self._names = [name for name, weight in model.named_parameters() if weight in cast and self._is_round(weight)]

    @torch.no_grad()
    def spread(self) -> None:
        """Move the weights within their intervals, the same way on any ranks. A restored checkpoint stays as it is."""
        for name in self._names:
            weight = self.model.get_parameter(name)
            if self._is_round(whole := full_tensor(weight).contiguous()):
                offsets = self._offsets(name, whole.view(-1))
                for piece in whole.view(-1).split(len(offsets)):
                    piece.view(torch.int32).add_(offsets[: len(piece)] * (piece != 0))
                if isinstance(weight, DTensor):
                    whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
                weight.copy_(whole)

    @torch.no_grad()
    def settle(self) -> None:
        """Give the weights the values that the passes read."""
        for weight in map(self.model.get_parameter, self._names):
            weight.copy_(weight.to(self.precision))

    def _offsets(self, name: str, values: Tensor) -> Tensor:
        """The values seed them too, so that a run on another run's model does not move the same weights first."""
        seed = zlib.crc32(name.encode() + values[:_PERIOD].cpu().numpy().tobytes())
        limit = self._interval // 2  # which is a tie, and could round away
        drawn = torch.from_numpy(np.random.default_rng(seed).integers(1 - limit, limit, _PERIOD, np.int32))
        return drawn.to(values.device).repeat(min(len(values), chunk_size(values.device)) // _PERIOD + 1)

    def _is_round(self, weight: Tensor) -> bool:
        chunks = pieces(full_tensor(weight.detach()).contiguous())
        return not any((piece.view(torch.int32) & (self._interval - 1)).any() for (piece,) in chunks)


def _cast_matrices(model: PreTrainedModel, casts_head: bool) -> set[Tensor]:
    """The trained fp32 weights that passes read only in 16 bits: linear layers' and, on a GPU, stacked experts'."""
    layers: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)]
    layers += fp32_expert_stacks(model) if model.device.type == "cuda" else []
    found: set[Tensor] = {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1}
    exact = [model.get_input_embeddings(), *routers(model)]
    if is_reward_model(model) or not casts_head:
        exact.append(model.score if is_reward_model(model) else model.get_output_embeddings())
    found -= {weight for part in exact for weight in part.parameters()} | weights_kept_in_fp32(model)
    return {weight for weight in found if weight.requires_grad and weight.dtype == torch.float32}

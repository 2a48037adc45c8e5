"""Lets 16-bit passes see updates that are smaller than their rounding step.

Most checkpoints hold 16-bit values, so each fp32 weight starts in the middle of the interval that rounds to it. Passes
would see no change until it had moved half a step, and the fp32 model would run ahead of the one that is trained and
measured. So each weight starts at a random place in its interval instead. It still rounds to the same value, but an
update of a tenth of a step now moves a tenth of the rounded weights. The rounded weights are the ones to save.
"""

import zlib

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.distributed.sharding import full_tensor
from trainers.models.structure import is_reward_model, routers, weights_kept_in_fp32
from trainers.runtime.rounding import REMAINDERS, chunk_size, noise_table, pieces

_INTERVAL = {torch.bfloat16: REMAINDERS, torch.float16: REMAINDERS >> 3}  # fp32 values that round to one value


class Dithering:
    """Create it before any weight changes. On a sharded model, every rank must call each method."""

    def __init__(self, model: PreTrainedModel, precision: torch.dtype) -> None:
        self.model, self.precision, self._interval = model, precision, _INTERVAL[precision]
        cast = _cast_matrices(model)
        self._names = [name for name, weight in model.named_parameters() if weight in cast and self._is_round(weight)]

    @torch.no_grad()
    def spread(self) -> None:
        """Move the weights within their intervals, the same way on any ranks. A restored checkpoint stays as it is."""
        for name in self._names:
            if self._is_round(weight := self.model.get_parameter(name)):
                whole = full_tensor(weight).contiguous()
                noise = noise_table(whole.device, chunk_size(whole.device))[zlib.crc32(name.encode()) % REMAINDERS :]
                noise = (noise[: min(whole.numel(), chunk_size(whole.device))] % self._interval) - self._interval // 2
                noise.clamp_(min=1 - self._interval // 2)  # a tie could round away
                for (piece,) in pieces(whole):
                    piece.view(torch.int32).add_(noise[: len(piece)] * (piece != 0))
                if isinstance(weight, DTensor):
                    whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
                weight.copy_(whole)

    @torch.no_grad()
    def settle(self) -> None:
        """Give the weights the values that the passes read."""
        for weight in map(self.model.get_parameter, self._names):
            weight.copy_(weight.to(self.precision))

    def _is_round(self, weight: Tensor) -> bool:
        chunks = pieces(full_tensor(weight.detach()).contiguous())
        return not any((piece.view(torch.int32) & (self._interval - 1)).any() for (piece,) in chunks)


def _cast_matrices(model: PreTrainedModel) -> set[Tensor]:
    """The trained fp32 weights that passes read only in 16 bits: those of linear layers and of stacked experts."""
    found: set[Tensor] = set()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) or name.endswith("experts"):
            found.update(weight for weight in layer.parameters(recurse=False) if weight.ndim > 1)
    exact = [model.get_input_embeddings(), *routers(model), *([model.score] if is_reward_model(model) else [])]
    found -= {weight for part in exact for weight in part.parameters()} | weights_kept_in_fp32(model)
    return {weight for weight in found if weight.requires_grad and weight.dtype == torch.float32}

"""AdamW variants that use less memory: one with 8-bit moments, and one with bf16 weights and moments.

Both pass this rank's shard of each weight, in chunks, to a library's kernel: bitsandbytes' for 8 bits, and PyTorch's
fused kernel otherwise. Nothing is compiled, and the state is plain tensors that are sharded like their weights.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed.tensor as sharded
from torch import Tensor
from torch.optim.adamw import adamw

from trainers.runtime.moments import BLOCK, MIN_SIZE_FOR_8_BITS
from trainers.runtime.rounding import accumulate_without_bias, chunk_size, local, pieces, stochastic_round_into

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = ("exp_avg_scales", "exp_avg_sq_scales")  # each [shards of the weight, blocks in a shard]
Group = dict[str, Any]


class _ChunkedAdamW(torch.optim.Optimizer):
    def __init__(self, groups: Any, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        for _, weight in self._weights():
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()
            accumulate_without_bias(weight)

    def _weights(self) -> list[tuple[Group, Any]]:
        return [(group, weight) for group in self.param_groups for weight in group["params"]]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for index, (group, weight) in enumerate(self._weights()):
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(self._new_moments(weight), step=0)
                state["step"] += 1
                self._update(weight, state, group, index)

    def _new_moments(self, weight: Tensor) -> dict[str, Tensor]:
        return {name: torch.zeros_like(weight) for name in MOMENTS}

    def _update(self, weight: Any, state: dict[str, Any], group: Group, index: int) -> None:
        raise NotImplementedError


def _fp32_step(tensors: Sequence[Tensor], step: int, group: Group) -> None:
    """Update a weight and its moments in place. The tensors are the weight, its gradient and the moments."""
    weight, gradient, first, second = tensors
    done, (beta1, beta2) = weight.new_full((), step - 1), group["betas"]
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    settings |= {"beta1": beta1, "beta2": beta2, "fused": True, "amsgrad": False, "maximize": False}
    adamw([weight], [gradient], [first], [second], [], [done], **settings)


class AdamWBf16(_ChunkedAdamW):
    """Computes the step in fp32, then rounds the weight and both moments stochastically.

    With rounding to nearest, the second moment could never decay: 0.999 times a bf16 value rounds back to that value.
    """

    def _update(self, weight: Any, state: dict[str, Any], group: Group, index: int) -> None:
        # The loop seeds each step. Using that seed, and not the generator's state, makes all replicas round alike.
        rng = np.random.default_rng([torch.initial_seed(), state["step"], index])
        for stored in pieces(weight, weight.grad, *(state[name] for name in MOMENTS)):
            upcast = [part.float() for part in stored]
            _fp32_step(upcast, state["step"], group)
            for at in (0, 2, 3):  # all but the gradient
                if stored[at].dtype == torch.bfloat16:
                    stochastic_round_into(stored[at], upcast[at], rng)


class AdamW8bit(_ChunkedAdamW):
    """Stores each moment in one byte, with a scale for each block (Dettmers et al., arXiv:2110.02861)."""

    def _new_moments(self, weight: Tensor) -> dict[str, Tensor]:
        if weight.numel() < MIN_SIZE_FOR_8_BITS:
            return super()._new_moments(weight)
        codes = {name: torch.zeros_like(weight, dtype=torch.uint8) for name in MOMENTS}
        return codes | {name: _zero_scales(weight) for name in SCALES}

    def _update(self, weight: Any, state: dict[str, Any], group: Group, index: int) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        blocks = chunk_size(weight.device) // BLOCK
        for at, parts in enumerate(pieces(weight, weight.grad, *(state[name] for name in MOMENTS))):
            if SCALES[0] not in state:
                _fp32_step(parts, state["step"], group)
                continue
            part, gradient, first, second = parts
            scales = [local(state[name])[0, at * blocks :][: math.ceil(len(part) / BLOCK)] for name in SCALES]
            settings = {name: group[name] for name in ("lr", "eps", "weight_decay")} | {"step": state["step"]}
            settings["beta1"], settings["beta2"] = group["betas"]
            settings["qmap1"], settings["qmap2"] = _code_values(weight.device)
            settings["absmax1"], settings["absmax2"] = scales
            optimizer_update_8bit_blockwise("adam", gradient, part, first, second, beta3=0.0, alpha=0.0, **settings)
            second.clamp_(min=1)  # a second moment that rounds to zero would leave the first divided by eps alone


def _zero_scales(weight: Tensor) -> Tensor:
    if not isinstance(weight, sharded.DTensor):
        return weight.new_zeros(1, math.ceil(weight.numel() / BLOCK))
    mesh, rows = weight.device_mesh, len(weight)
    largest_shard = math.ceil(rows / mesh.size()) * (weight.numel() // rows)
    return sharded.zeros(mesh.size(), math.ceil(largest_shard / BLOCK), device_mesh=mesh, placements=[sharded.Shard(0)])


@cache
def _code_values(device: torch.device) -> tuple[Tensor, Tensor]:
    """The values that the 256 codes stand for, in the first moment and in the second."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=True).to(device), create_dynamic_map(signed=False).to(device)

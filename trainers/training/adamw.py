"""AdamW variants that use less memory: one with 8-bit moments, and one with bf16 weights and moments.

Both pass this rank's shard of each weight, in chunks, to a library's kernel: bitsandbytes' for 8 bits, and PyTorch's
fused kernel otherwise. On a GPU, the bf16 update is one compiled kernel. The state is plain tensors that are sharded
like their weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed.tensor as sharded
from torch import Tensor
from torch.optim.adamw import adamw

from data.batching.batches import to_device
from trainers.kernels.compiling import compiled
from trainers.patches.fast_path import Results, proves, random_tensors
from trainers.runtime.moments import BLOCK, MIN_SIZE_FOR_8_BITS
from trainers.runtime.rounding import (
    REMAINDERS,
    accumulate_without_bias,
    chunk_size,
    local,
    noise_table,
    pieces,
    stochastic_round_into,
)

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = ("exp_avg_scales", "exp_avg_sq_scales")  # each [shards of the weight, blocks in a shard]
Group = dict[str, Any]
_TRIAL_SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5}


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
        is_compiled = weight.is_cuda and weight.dtype == torch.bfloat16 and _compiled_step_is_right(weight.device)
        for stored in pieces(weight, weight.grad, *(state[name] for name in MOMENTS)):
            (_compiled_bf16_step if is_compiled else _bf16_step)(stored, state["step"], group, rng)


def _bf16_step(stored: Sequence[Tensor], step: int, group: Group, rng: np.random.Generator) -> None:
    upcast = [part.float() for part in stored]
    _fp32_step(upcast, step, group)
    for at in (0, 2, 3):  # all but the gradient
        if stored[at].dtype == torch.bfloat16:
            stochastic_round_into(stored[at], upcast[at], rng)


def _compiled_bf16_step(stored: Sequence[Tensor], step: int, group: Group, rng: np.random.Generator) -> None:
    """The same with the same noise, in one pass over memory."""
    (beta1, beta2), lr, device = group["betas"], group["lr"], stored[0].device
    factors = [1 - lr * group["weight_decay"], lr / (1 - beta1**step), (1 - beta2**step) ** -0.5]
    numbers = [*factors, 1 - beta1, 1 - beta2, group["eps"], *(int(rng.integers(REMAINDERS)) for _ in range(3))]
    _in_one_pass(*stored, noise_table(device, REMAINDERS), to_device(torch.tensor(numbers), device))


@compiled
def _in_one_pass(
    weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, noise: Tensor, numbers: Tensor
) -> None:
    kept, rate, correction, share1, share2, eps, *offsets = (numbers[at] for at in range(9))
    gradient, places = gradient.float(), torch.arange(weight.shape[0], device=weight.device, dtype=torch.int32)
    mean, square = first.float().lerp(gradient, share1), second.float().lerp(gradient.square(), share2)
    moved = weight.float() * kept - rate * mean / (square.sqrt() * correction + eps)
    for stored, exact, offset in zip((weight, first, second), (moved, mean, square), offsets, strict=True):
        bits = exact.view(torch.int32) + noise[(places + offset.int()) & (REMAINDERS - 1)]
        stored.copy_((bits & -REMAINDERS).view(torch.float32))


@cache
def _compiled_step_is_right(device: torch.device) -> bool:
    def changes(step: Callable[..., None]) -> list[Tensor]:
        start = [part.abs().bfloat16() for part in random_tensors(device, *[(chunk_size(device),)] * 4)]
        step(stored := [part.clone() for part in start], 3, _TRIAL_SETTINGS, np.random.default_rng(0))
        return [stored[at].float() - start[at] for at in (0, 2, 3)]

    def compare() -> Results:
        return list(zip(changes(_compiled_bf16_step), changes(_bf16_step), strict=True))

    return proves("The compiled adamw_bf16", torch.bfloat16, compare)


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
    shards = mesh.shape[-1]  # under HSDP, the first dimension counts replicas
    largest_shard = math.ceil(rows / shards) * (weight.numel() // rows)
    return sharded.zeros(shards, math.ceil(largest_shard / BLOCK), device_mesh=mesh, placements=weight.placements)


@cache
def _code_values(device: torch.device) -> tuple[Tensor, Tensor]:
    """The values that the 256 codes stand for, in the first moment and in the second."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=True).to(device), create_dynamic_map(signed=False).to(device)

"""Stochastic rounding to bf16, and bf16 gradient accumulation that uses it.

bf16 has 8 significant bits, so rounding to nearest drops any term below 1/512 of the sum. Rounding up with a
probability proportional to the remainder keeps every term on average. On a CPU, a random number for each element would
cost more than the rest of the update, so the noise is one fixed table that is read from a random offset.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# Elements that are upcast at once: few enough for a CPU's cache, and enough to amortize a GPU's kernel launches.
PIECE = {"cpu": 1 << 18, "gpu": 1 << 24}
REMAINDERS = 1 << 16  # fp32 values from one bf16 value to the next


def chunk_size(device: torch.device) -> int:
    return PIECE["cpu" if device.type == "cpu" else "gpu"]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, which shares the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split this rank's shards of some contiguous tensors into matching flat chunks, as views."""
    flat, size = [local(tensor).view(-1) for tensor in tensors], chunk_size(tensors[0].device)
    for start in range(0, len(flat[0]), size):
        yield tuple(tensor[start : start + size] for tensor in flat)


@cache
def noise_table(device: torch.device, size: int) -> Tensor:
    """A random permutation of all remainders, repeated. A uniform offset gives each element a uniform remainder."""
    order = np.random.default_rng(0).permutation(REMAINDERS).astype(np.int32)
    return torch.from_numpy(order).to(device).repeat(math.ceil(size / REMAINDERS) + 1)


def stochastic_round_into(out: Tensor, values: Tensor, rng: np.random.Generator | None = None) -> None:
    """Round `values` (fp32, overwritten) into `out` (bf16). Without `rng`, it uses numpy's global generator."""
    noise = noise_table(values.device, chunk_size(values.device))
    for target, chunk in pieces(out, values):
        offset = np.random.randint(REMAINDERS) if rng is None else int(rng.integers(REMAINDERS))
        chunk.nan_to_num_(math.nan, math.inf, -math.inf)  # a GPU's NaN has all bits set, and would overflow to zero
        chunk.view(torch.int32).add_(noise[offset : offset + len(chunk)]).bitwise_and_(-REMAINDERS)
        target.copy_(chunk)


def accumulate_without_bias(weight: nn.Parameter) -> None:
    """Keep small terms when a bf16 weight's gradient accumulates over micro-batches. A second call does nothing."""
    marked: Any = weight
    if weight.dtype != torch.bfloat16 or getattr(weight, "accumulates_without_bias", False):
        return
    marked.accumulates_without_bias = True
    if isinstance(weight, DTensor):  # FSDP accumulates its shards itself, where no hook can round them
        marked.grad_dtype = None
        weight.register_post_accumulate_grad_hook(_upcast_gradient)
    else:
        weight.register_hook(lambda term: _accumulate(weight, term))


def _upcast_gradient(weight: Tensor) -> None:
    if weight.grad is not None:
        weight.grad = weight.grad.float()


def _accumulate(weight: Tensor, term: Tensor | None) -> Tensor | None:
    """Add `term` to the accumulated gradient and return the sum. `weight.grad` is cleared, so autograd adds nothing."""
    if term is None or weight.grad is None:
        return term
    total, weight.grad = weight.grad, None
    for part, addend in pieces(total, term.contiguous()):
        stochastic_round_into(part, part.float().add_(addend))
    return total

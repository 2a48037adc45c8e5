"""Matrix products and the gradients of weights, and linear layers for a CPU.

A CPU's products go to the faster of PyTorch's two matrix libraries. And from a step's second micro-batch on, autograd
would write each weight's new gradient and then read it again to add it. Here it is added while it is still in the
cache, so that small micro-batches, which need less memory, cost little more.
"""

from functools import cache

import torch
from torch import Tensor, nn

from trainers.kernels.embeddings import standing_gradient
from trainers.runtime.rounding import round_into

LEAST_FOR_ONEDNN = 1 << 23  # multiplications. It compiles a kernel for each shape, which a small product cannot repay.


@cache
def onednn_is_faster() -> bool:
    """Whether this is an AMD processor with AVX-512, which oneDNN uses and MKL does not.

    Timing the two would choose no better, and a restart that chose otherwise would round otherwise.
    """
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    return plain and left.numel() * right.shape[1] >= LEAST_FOR_ONEDNN and onednn_is_faster()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, outside autograd."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return nn.functional.linear(left, right.T, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """Add a product to a total, so that small ones are not lost: unrounded to fp32, and stochastically to bf16."""
    if total.dtype == torch.bfloat16:
        add_product(wide := total.float(), left, right, scale)
        round_into(total, wide)
    elif _suits_onednn(left, right):
        total.add_(product(left, right), alpha=scale)
    else:
        _multiply_into(total, left, right, scale, adds=True)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, scale: float, *, adds: bool) -> Tensor:
    """Write or add scale * left @ right, summed in the total's type. A GPU does that without wider factors."""
    if total.is_cuda and total.dtype != left.dtype:
        return torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), alpha=scale, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(adds), alpha=scale)


def weight_gradient(weight: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor | None:
    """scale * left' @ right over all tokens, in the weight's type; or nothing, once that is added to its gradient."""
    left, right, standing = left.flatten(0, -2).T, right.flatten(0, -2), standing_gradient(weight)
    if standing is not None and standing.dtype != torch.bfloat16:  # whose sums are rounded as autograd hands them on
        add_product(standing, left, right, scale)
        return None
    if scale == 1 and _suits_onednn(left, right):
        return product(left, right)
    return _multiply_into(weight.new_empty(weight.shape), left, right, scale, adds=False)

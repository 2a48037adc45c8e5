"""Matrix products and weight gradients.

On a CPU, products use the faster of PyTorch's two matrix libraries. From a step's second micro-batch on, autograd would
write each weight's new gradient and read it again to accumulate it. Here it is accumulated while it is still in the
cache, so small micro-batches, which need less memory, cost little extra time.
"""

from functools import cache

import torch
from torch import Tensor, nn

from trainers.kernels.embeddings import gradient_buffer
from trainers.kernels.reserve import take_reserved
from trainers.runtime.rounding import stochastic_round_into

MIN_FOR_ONEDNN = 1 << 23  # multiplications. oneDNN compiles a kernel per shape, which small products cannot repay.


@cache
def onednn_is_faster() -> bool:
    """Whether this is an AMD processor with AVX-512, which oneDNN uses and MKL does not.

    Timing the two libraries would choose no better, and a resumed run that chose differently would round differently.
    """
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_bf16() -> bool:
    """Whether this processor multiplies bf16 matrices with instructions of its own."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def is_ampere(device: torch.device) -> bool:
    """Whether this is a GPU of that generation or a later one, with bf16, FlashAttention and products into fp32."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


def row_multiple(device: torch.device, dtype: torch.dtype) -> int:
    """What to pad the rows of products to.

    For each new shape in 16 bits, a CPU compiles a kernel and cuBLAS picks one. MPS compiles and keeps one in any type.
    """
    if device.type == "mps":
        return 64
    return 1 if dtype == torch.float32 else {"cpu": 32, "cuda": 128}.get(device.type, 1)


def can_prepack(dtype: torch.dtype) -> bool:
    """Whether oneDNN has fast kernels here for a weight of this type in its own layout."""
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 if dtype == torch.float32 else has_bf16()


def _writes_16_bits(factor: Tensor) -> bool:
    """Whether products of such factors are fast here, but round their result to the factors' type."""
    if factor.is_cuda:
        return factor.dtype == torch.float16 and not is_ampere(factor.device)
    return factor.is_cpu and factor.dtype == torch.bfloat16 and has_bf16()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    return plain and left.numel() * right.shape[1] >= MIN_FOR_ONEDNN and onednn_is_faster()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, outside autograd."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    if left.is_cpu and left.itemsize == 2 and not _writes_16_bits(left):  # the same sums, ten times as fast
        with torch.autocast("cpu", enabled=False):
            return product(left.float(), right.float(), None if bias is None else bias.float()).to(left.dtype)
    return nn.functional.linear(left, right.T, bias)


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for two matrices, or batches of them, of one type, without rounding the result to that type."""
    if left.dtype == torch.float32:
        return product(left, right) if left.ndim == 2 else left @ right
    multiply, add = (torch.mm, Tensor.addmm_) if left.ndim == 2 else (torch.bmm, Tensor.baddbmm_)
    if is_ampere(left.device):
        return multiply(left, right, out_dtype=torch.float32)
    if not _writes_16_bits(left):
        return product_in_fp32(left.float(), right.float())
    # The sums are in fp32. A second product, less the first, gives what was rounded off.
    result = (rounded := multiply(left, right)).float()
    return result.add_(add(rounded, left, right, beta=-1))


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0, *, cancels: bool = False) -> None:
    """Add a product to a total without losing small terms, which in bf16 takes stochastic rounding.

    Some devices round a product before it is added, as autocast does, unless the total `cancels` most of each term.
    """
    if total.dtype == torch.bfloat16:
        add_product(wide := total.float(), left, right, scale)
        stochastic_round_into(total, wide)
    elif _suits_onednn(left, right) or _writes_16_bits(left):
        total.add_((product_in_fp32 if cancels else product)(left, right), alpha=scale)
    else:
        _multiply_into(total, left, right, scale, adds=True)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, scale: float, *, adds: bool) -> Tensor:
    """Write or add scale * left @ right, accumulated in the total's type. A GPU need not upcast the factors."""
    if total.dtype != left.dtype and is_ampere(total.device):
        return torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), alpha=scale, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(adds), alpha=scale)


def weight_gradient(weight: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor | None:
    """scale * left' @ right over all tokens, in the weight's type, or None if it was added to the gradient buffer."""
    left, right, buffer = left.flatten(0, -2).T, right.flatten(0, -2), gradient_buffer(weight)
    if buffer is not None and buffer.dtype != torch.bfloat16:  # an autograd hook rounds bf16 sums
        add_product(buffer, left, right, scale)
        return None
    reserved = take_reserved(weight)
    if _suits_onednn(left, right) or _writes_16_bits(left):
        gradient = product(left, right).to(weight.dtype) if reserved is None else reserved.copy_(product(left, right))
        return gradient if scale == 1 else gradient.mul_(scale)
    gradient = weight.new_empty(weight.shape) if reserved is None else reserved
    return _multiply_into(gradient, left, right, scale, adds=False)

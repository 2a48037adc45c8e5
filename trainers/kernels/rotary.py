"""The rotary embedding in two passes over its input, or compiled into one. transformers' own takes five."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainers.kernels.attention import by_token
from trainers.kernels.casts import compute_dtype
from trainers.kernels.compiling import compiled
from trainers.kernels.packing import Packing


class RotationCall(NamedTuple):
    """Everything that the compiled rotation depends on."""

    original: Callable[..., Any]
    device: torch.device
    heads: tuple[int, int]  # of queries and of keys
    sizes: tuple[int, int]  # of a head, and of its rotated part
    dtypes: tuple[torch.dtype, ...]  # of queries, keys, cosines and sines
    precision: torch.dtype


# The calls for which `fused_rotate` has passed its comparison. Like the replaced function, this is process-wide.
FUSED: set[RotationCall] = set()


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Rotate each pair of elements that lie half a head apart. [rows, heads, tokens, size] by [rows, tokens, size]."""
    return tuple(_Rotation.apply(part, cos[:, None], sin[:, None]) for part in (query, key))


def fused_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """`rotate` for one row, in autocast's type. If `cos` is narrower than a head, the rest of the head is unchanged."""
    rotated = _FusedRotation.apply(by_token(query), by_token(key), cos.squeeze(0), sin.squeeze(0))
    return tuple(part[None].transpose(1, 2) for part in rotated)


def packed_rotation(packing: Packing, original: Callable[..., Any], *parts: Any, **options: Any) -> Any:
    """Use the fastest form that supports the call, and the original function for any unusual call."""
    if len(parts) != 4 or options or parts[2].ndim != 3 or parts[2].requires_grad:
        return original(*parts, **options)
    query, key, cos, _ = parts
    if not query.shape[-2:] == key.shape[-2:] == (cos.shape[1], query.shape[-1]):
        return original(*parts)
    if torch.is_autocast_enabled(query.device.type) and query.ndim == 4 and len(query) == len(cos) == 1:
        heads, sizes = (query.shape[1], key.shape[1]), (query.shape[3], cos.shape[2])
        call = RotationCall(
            original, query.device, heads, sizes, tuple(part.dtype for part in parts), compute_dtype(query)
        )
        packing.rotation_calls.add(call)
        if call in FUSED:
            return fused_rotate(*parts)
    return rotate(*parts) if cos.shape[2] == query.shape[-1] else original(*parts)


def _rotate_halves(vectors: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    if vectors.is_cpu:  # its loops over half a head are vectorized only in fp32
        vectors, cos, sines = vectors.float(), cos.float(), tuple(part.float() for part in sines)
    output, half = vectors * cos, vectors.shape[-1] // 2
    output[..., :half].addcmul_(vectors[..., half:], sines[0], value=-sign)
    output[..., half:].addcmul_(vectors[..., :half], sines[1], value=sign)
    return output


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_halves(vectors, cos, sin.chunk(2, -1), 1).to(torch.result_type(vectors, cos))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate_halves(upstream, cos, sin.chunk(2, -1)[::-1], -1), None, None


@compiled
def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool, dtype: torch.dtype) -> list[Tensor]:
    """[tokens, heads, size] by [tokens, rotated size]"""
    width, outputs = cos.shape[1], []
    cos, sin = (part.float().view(-1, 1, 2, width // 2) for part in (cos, sin))
    sin = sin * (2 * torch.arange(2, device=sin.device) - 1)[:, None]
    for vectors in (query, key):
        halves = vectors[..., :width].float().unflatten(2, (2, -1))
        turned = (halves * cos + halves.flip(2) * (sin.flip(2) if backward else sin)).flatten(2).to(dtype)
        outputs.append(turned if width == vectors.shape[2] else torch.cat([turned, vectors[..., width:].to(dtype)], 2))
    return outputs


class _FusedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return tuple(part.detach() for part in _rotated(query, key, cos, sin, False, compute_dtype(query)))

    @staticmethod
    def backward(ctx: Any, to_query: Tensor, to_key: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotated(to_query, to_key, *ctx.saved_tensors, True, to_query.dtype), None, None

"""A frozen matrix that is held in 4 or 8 bits, in bitsandbytes' formats."""

from typing import Any

import torch
from torch import Tensor, nn


class QuantizedMatrix(nn.Module):
    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
        """`dtype` is the type that the matrix is dequantized to."""
        nn.Module.__init__(self)
        self.shape, self.dtype = shape, dtype
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def dequantized(self) -> Tensor:
        raise NotImplementedError


class Matrix8Bit(QuantizedMatrix):
    """Each row holds integers up to 127, where 127 stands for the row's largest magnitude."""

    def __init__(self, codes: Tensor, largest: Tensor, dtype: torch.dtype) -> None:
        # A GPU and a CPU would round a quotient differently, and so give one model two fingerprints.
        super().__init__(codes, largest[:, None].float() * (1 / 127), codes.shape, dtype)

    def dequantized(self) -> Tensor:
        return torch.mul(self.codes, self.scales, out=torch.empty_like(self.codes, dtype=self.dtype))


class Matrix4Bit(QuantizedMatrix):
    """Each block of weights has a scale. Under double quantization, the scales are themselves quantized to 8 bits."""

    table: Tensor
    outer_scales: Tensor
    offset: Tensor

    def __init__(self, codes: Tensor, state: Any, dtype: torch.dtype) -> None:
        super().__init__(codes, state.absmax, state.shape, dtype)
        self.kind, self.block, self.outer_block = state.quant_type, state.blocksize, None
        if state.nested:
            self.outer_block = state.state2.blocksize
            self.register_buffer("table", state.state2.code)
            self.register_buffer("outer_scales", state.state2.absmax)
            self.register_buffer("offset", state.offset)

    def dequantized(self) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        scales = self.scales
        if self.outer_block:
            scales = dequantize_blockwise(scales, None, self.outer_scales, self.table, blocksize=self.outer_block)
            scales += self.offset
        state = QuantState(scales, self.shape, blocksize=self.block, quant_type=self.kind, dtype=self.dtype)
        return dequantize_4bit(self.codes, state)


def quantize(matrix: Tensor, kind: str) -> QuantizedMatrix:
    """In nf4 or int8, as bitsandbytes quantizes a linear layer."""
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    if kind == "int8":
        codes, largest, _ = int8_vectorwise_quant(matrix.half())
        return Matrix8Bit(codes, largest, matrix.dtype)
    codes, state = quantize_4bit(matrix, quant_type=kind, compress_statistics=True)
    return Matrix4Bit(codes, state, matrix.dtype)

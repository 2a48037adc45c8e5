"""A frozen linear layer whose matrix is held in 4 or 8 bits, in bitsandbytes' formats.

The matrix is dequantized for each product, and again for the backward pass. The library's own layers are not used: the
8-bit one also quantizes activations, with outliers that depend on the rest of the batch, and on some CPUs the 4-bit one
switches to a form without gradients in eval mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainers.kernels.casts import compute_dtype
from trainers.kernels.compiling import without_autocast
from trainers.kernels.linear import product


class QuantizedLinear(nn.Linear):
    codes: Tensor
    scales: Tensor

    def __init__(self, loaded: Any, scales: Tensor, dtype: torch.dtype) -> None:
        """Take over the tensors of a bitsandbytes layer. `dtype` is the type that the matrix is dequantized to."""
        nn.Module.__init__(self)
        self.in_features, self.out_features = loaded.in_features, loaded.out_features
        self.dtype, self.was_transposed = dtype, loaded.source_cls is Conv1D
        self.register_parameter("bias", loaded.bias)
        self.register_buffer("codes", loaded.weight.data)
        self.register_buffer("scales", scales)

    def dequantized(self) -> Tensor:
        """[outputs, inputs]"""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The matrix, for code that reads it and does not call the layer."""
        return self.dequantized()

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(compute_dtype(hidden))
        with without_autocast(hidden):
            return _Product.apply(hidden, self)

    def plain(self) -> nn.Module:
        """An equivalent frozen layer of the model's original class."""
        inputs, outputs, matrix = self.in_features, self.out_features, self.dequantized()
        with torch.device("meta"):
            layer = Conv1D(outputs, inputs) if self.was_transposed else nn.Linear(inputs, outputs)
        layer.weight = nn.Parameter(matrix.T.contiguous() if self.was_transposed else matrix, requires_grad=False)
        layer.bias = self.bias
        return layer


class Linear8Bit(QuantizedLinear):
    """Each row holds integers up to 127, where 127 stands for the row's largest magnitude."""

    def __init__(self, loaded: Any, dtype: torch.dtype) -> None:
        # A GPU and a CPU would round a quotient differently, and so give one model two fingerprints.
        super().__init__(loaded, loaded.weight.SCB[:, None].float() * (1 / 127), dtype)

    def dequantized(self) -> Tensor:
        return torch.mul(self.codes, self.scales, out=torch.empty_like(self.codes, dtype=self.dtype))


class Linear4Bit(QuantizedLinear):
    """Each block of weights has a scale. Under double quantization, the scales are themselves quantized to 8 bits."""

    table: Tensor
    outer_scales: Tensor
    offset: Tensor

    def __init__(self, loaded: Any, dtype: torch.dtype) -> None:
        state = loaded.weight.quant_state
        super().__init__(loaded, state.absmax, dtype)
        self.kind, self.block, self.outer_block = state.quant_type, state.blocksize, None
        if state.nested:
            self.outer_block = state.state2.blocksize
            self.register_buffer("table", state.state2.code)
            self.register_buffer("outer_scales", state.state2.absmax)
            self.register_buffer("offset", state.offset)

    def dequantized(self) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        scales, shape = self.scales, torch.Size((self.out_features, self.in_features))
        if self.outer_block:
            scales = dequantize_blockwise(scales, None, self.outer_scales, self.table, blocksize=self.outer_block)
            scales += self.offset
        state = QuantState(scales, shape, blocksize=self.block, quant_type=self.kind, dtype=self.dtype)
        return dequantize_4bit(self.codes, state)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        bias = None if layer.bias is None else layer.bias.to(hidden.dtype)
        # Detached, because the model could not modify a view in place.
        return product(hidden, layer.dequantized().to(hidden.dtype).T, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return product(upstream, ctx.layer.dequantized().to(upstream.dtype)), None


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLinear) for layer in model.modules())


def make_plain(part: nn.Module, keep: frozenset[nn.Module] = frozenset()) -> None:
    """Permanently dequantize the layers within a part of a model, except those in `keep`."""
    for owner in list(part.modules()):
        for name, layer in list(owner.named_children()):
            if isinstance(layer, QuantizedLinear) and layer not in keep:
                setattr(owner, name, layer.plain())
                if name == "base_layer":  # the adapter must know whether the matrix is transposed
                    owner.fan_in_fan_out = layer.was_transposed  # type: ignore[assignment]


def weight_count(model: nn.Module) -> int:
    """The number of a model's weights, with the quantized ones, which are not among its parameters."""
    quantized = (layer for layer in model.modules() if isinstance(layer, QuantizedLinear))
    return sum(map(torch.numel, model.parameters())) + sum(q.in_features * q.out_features for q in quantized)

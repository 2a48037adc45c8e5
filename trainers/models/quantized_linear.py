"""A frozen linear layer whose matrix is held in 4 or 8 bits.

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
from trainers.models.quantized_experts import make_experts_plain
from trainers.models.quantized_matrix import Matrix4Bit, Matrix8Bit, QuantizedMatrix


class QuantizedLinear(QuantizedMatrix, nn.Linear):
    def _take_layer(self, loaded: Any) -> None:
        """Take over all but the matrix of a bitsandbytes layer."""
        self.in_features, self.out_features = loaded.in_features, loaded.out_features
        self.was_transposed = loaded.source_cls is Conv1D
        self.register_parameter("bias", loaded.bias)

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


class Linear8Bit(QuantizedLinear, Matrix8Bit):
    def __init__(self, loaded: Any, dtype: torch.dtype) -> None:
        Matrix8Bit.__init__(self, loaded.weight.data, loaded.weight.SCB, dtype)
        self._take_layer(loaded)


class Linear4Bit(QuantizedLinear, Matrix4Bit):
    def __init__(self, loaded: Any, dtype: torch.dtype) -> None:
        Matrix4Bit.__init__(self, loaded.weight.data, loaded.weight.quant_state, dtype)
        self._take_layer(loaded)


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
    return any(isinstance(layer, QuantizedMatrix) for layer in model.modules())


def make_plain(part: nn.Module) -> None:
    """Permanently dequantize the layers and the experts within a part of a model."""
    make_layers_plain(part)
    make_experts_plain(part)


def make_layers_plain(part: nn.Module, keep: frozenset[nn.Module] = frozenset()) -> None:
    for owner in list(part.modules()):
        for name, layer in list(owner.named_children()):
            if isinstance(layer, QuantizedLinear) and layer not in keep:
                setattr(owner, name, layer.plain())
                if name == "base_layer":  # the adapter must know whether the matrix is transposed
                    owner.fan_in_fan_out = layer.was_transposed  # type: ignore[assignment]


def weight_count(model: nn.Module) -> int:
    """The number of a model's weights, with the quantized ones, which are not among its parameters."""
    quantized = (layer for layer in model.modules() if isinstance(layer, QuantizedMatrix))
    return sum(map(torch.numel, model.parameters())) + sum(matrix.shape.numel() for matrix in quantized)

"""Makes `from_pretrained` quantize each stack of experts as it is read, beside bitsandbytes' linear layers.

Quantizing them afterwards would first need memory for all of them in 16 bits.
"""

from typing import Any

from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from trainers.models.quantized_experts import QuantizedStack, add_stack


def with_stacks(settings: BitsAndBytesConfig, names: list[str]) -> BitsAndBytesConfig:
    """Change the settings so that they also quantize these parameters."""
    settings.quant_method, settings.stacks = "preftune_int8" if settings.load_in_8bit else "preftune_nf4", names
    return settings


class _Quantize(ConversionOps):
    def __init__(self, settings: BitsAndBytesConfig, linear: ConversionOps) -> None:
        self.settings, self.linear = settings, linear

    def convert(self, input_dict: dict[str, Any], model: nn.Module, **options: Any) -> dict[str, Tensor]:
        stacked = {name: value for name, value in input_dict.items() if name in self.settings.stacks}
        others = {name: value for name, value in input_dict.items() if name not in stacked}
        converted = self.linear.convert(others, model=model, **options) if others else {}
        kind = "int8" if self.settings.load_in_8bit else "nf4"
        for name, value in stacked.items():
            stack = QuantizedStack(value[0] if isinstance(value, list) else value, kind)
            owner, _, leaf = name.rpartition(".")
            add_stack(model.get_submodule(owner), leaf, stack)
            converted[name] = stack.placeholder()
        return converted


def _register(method: str, linear: Any) -> None:
    @register_quantizer(method)
    class Quantizer(linear):
        def param_needs_quantization(self, model: nn.Module, param_name: str, **options: Any) -> bool:
            is_stack = param_name in self.quantization_config.stacks
            return is_stack or super().param_needs_quantization(model, param_name, **options)

        def get_quantize_ops(self) -> ConversionOps:
            return _Quantize(self.quantization_config, super().get_quantize_ops())


_register("preftune_nf4", Bnb4BitHfQuantizer)
_register("preftune_int8", Bnb8BitHfQuantizer)

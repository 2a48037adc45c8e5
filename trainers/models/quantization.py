"""Loading a model in 4 or 8 bits: quantized as it is read, or as it was published.

transformers and bitsandbytes quantize one matrix at a time, and their layers are then replaced by `QuantizedLinear`s.
A checkpoint in a third-party format, such as GPTQ, keeps that library's layers, which can only score.
"""

import importlib
from typing import Any

import torch
import transformers
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from data.errors import UserError, first_line
from trainers.models.expert_loading import with_stacks
from trainers.models.quantized_experts import dequantize_in_calls
from trainers.models.quantized_linear import Linear4Bit, Linear8Bit, make_layers_plain
from trainers.models.targets import candidates

NONE = "none"
BITSANDBYTES = ("nf4", "fp4", "int8")
_COMPRESSED = "compressed-tensors"
_FOUR_BITS = 1 / 2 + 1 / 64 + 4 / (64 * 256)  # with a byte for each block of 64, and four for each 256 blocks


def bytes_per_weight(kind: str) -> float:
    return 1.0 if kind == "int8" else _FOUR_BITS


def quantized_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The layers that are quantized, which are the language model's projections. The model may be empty."""
    names = [target.name for target in candidates(model) if target.usual and not target.parameter]
    return {name: model.get_submodule(name) for name in names if ".lora_" not in name}


def quantized_stacks(model: PreTrainedModel) -> list[str]:
    """The names of the experts' stacked matrices, which are quantized too. The model may be empty."""
    return [target.name for target in candidates(model) if target.usual and target.parameter]


def published_kind(config: PreTrainedConfig) -> str:
    """How a checkpoint's matrices are stored: none, nf4, fp4 or int8 by bitsandbytes, or another method's name."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return NONE
    if stored.get("load_in_4bit"):
        return stored.get("bnb_4bit_quant_type", "fp4")
    return "int8" if stored.get("load_in_8bit") else stored.get("quant_method", "a format without a name")


def is_third_party(kind: str) -> bool:
    """Whether a model in this format keeps the layers of a third-party library."""
    return kind not in (NONE, *BITSANDBYTES)


def _is_dequantized(published: str) -> bool:
    """Whether transformers dequantizes this format on loading, as its kernels have no backward. gpt-oss is in mxfp4."""
    if published == _COMPRESSED:  # earlier versions leave the library's wrappers on every layer
        return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
    return published in ("mxfp4", "fp8")


def resolve_kind(name: str, published: str, wanted: str, *, trains: bool) -> str:
    """The format in which a checkpoint loads when `wanted` is requested. Raises if it cannot load or train so."""
    kind = wanted if published == NONE or _is_dequantized(published) else published
    if kind == _COMPRESSED and trains:
        raise UserError(f"Training {name} from {kind} needs transformers 5.27. Run pip install -U transformers.")
    remedy = f"Name the model that it was made from, with model.quantization={'nf4' if wanted == NONE else wanted}"
    if is_third_party(kind) and (trains or kind not in AUTO_QUANTIZER_MAPPING):
        why = "preftune cannot train or merge adapters into" if trains else "transformers cannot load"
        raise UserError(f"{name} is quantized in {kind}, which {why}. {remedy} and model.lora.rank=16.")
    if NONE not in (published, wanted) and published != wanted:
        raise UserError(f"{name} is quantized in {published} already. {remedy}, or leave model.quantization out.")
    if kind in BITSANDBYTES:
        require_bitsandbytes(f"Loading {name} in {kind}")
    return kind


def require_bitsandbytes(purpose: str) -> None:
    try:
        importlib.import_module("bitsandbytes")
    except ImportError as error:
        raise UserError(
            f"{purpose} needs bitsandbytes: {first_line(error)}. Run pip install '.[memory]' in preftune's folder."
        ) from None


def prepare_config(config: PreTrainedConfig, *, empty: bool) -> None:
    """Make a quantized checkpoint's config load as `resolve_kind` says, or build an empty model of plain layers."""
    if _is_dequantized(published_kind(config)):
        config.quantization_config["dequantize"] = True
    if empty and hasattr(config, "quantization_config"):
        del config.quantization_config


def loading_settings(empty: PreTrainedModel, kind: str, dtype: torch.dtype, *, experts: bool) -> BitsAndBytesConfig:
    """The settings with which `from_pretrained` quantizes the right layers of a model like this empty one."""
    chosen = quantized_layers(empty)
    layers = [name for name, layer in empty.named_modules() if isinstance(layer, nn.Linear | Conv1D)]
    settings = BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind != "int8",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[f"{name}$" for name in layers if name not in chosen],  # these are read as regexes
    )
    return with_stacks(settings, stacks) if experts and (stacks := quantized_stacks(empty)) else settings


def adopt(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Replace bitsandbytes' layers in a loaded model with ours, and remove the model's marks of quantization."""
    import bitsandbytes as bnb

    kinds: dict[Any, Any] = {bnb.nn.Linear4bit: Linear4Bit, bnb.nn.Linear8bitLt: Linear8Bit}
    for name, layer in list(model.named_modules()):
        if type(layer) in kinds:
            model.set_submodule(name, kinds[type(layer)](layer, dtype))
    make_layers_plain(model, keep=frozenset(quantized_layers(model).values()))  # a publisher may have quantized more
    dequantize_in_calls(model)
    quantizer, conversions = model.hf_quantizer, model._weight_conversions
    quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions  # these restore the source's tensor names on saving
    for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        for mark in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(part).pop(mark, None)
        for mark in ("_is_quantized", "quantization_config"):
            vars(part.config).pop(mark, None)

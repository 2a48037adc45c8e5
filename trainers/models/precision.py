"""The types in which a model computes, is trained and is saved."""

import torch

from conf.schema import Config
from data.errors import UserError
from trainers.kernels.linear import has_bf16, is_ampere
from trainers.models.files import ModelFiles
from trainers.models.structure import (
    has_experts,
    width_of,
)

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MIN_WIDTH_FOR_BF16 = 256  # on a CPU. In a narrower model, the casts cost more than the products save.


def compute_precision(
    config: Config, device: torch.device, files: ModelFiles | None = None, pinned: str | None = None
) -> torch.dtype:
    """fp16, and bf16 by `auto` on a CPU, are only for a model with `files`, which `LoadedModel` compares with fp32.

    `pinned` is the precision that a resumed run has used so far, which `auto` keeps on any device.
    """
    wanted = config.train.precision
    if wanted == "auto" and pinned:
        wanted = pinned
    elif device.type == "cuda" and is_ampere(device):
        wanted = "bf16" if wanted == "auto" else wanted
    elif device.type == "cuda" and wanted == "bf16":
        raise UserError("This GPU has no bf16 products. Set train.precision=auto, which takes fp16 where it can.")
    elif device.type == "cuda" and wanted == "auto":
        wanted = "fp16" if trained_dtype(config) == torch.float32 else "fp32"
    if wanted != "auto":
        return torch.float32 if wanted == "fp16" and not files else PRECISIONS[wanted]
    takes_bf16 = device.type == "cpu" and files and has_bf16() and _suits_bf16_on_cpu(config, files)
    return torch.bfloat16 if takes_bf16 else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, known in PRECISIONS.items() if known == dtype)


def _suits_bf16_on_cpu(config: Config, files: ModelFiles) -> bool:
    model = files.config()
    if config.model.lora.rank and model.dtype != torch.bfloat16:  # the base would be rounded, in the saved model too
        return False
    # Each expert's product has a new shape in every pass, and a quantized checkpoint brings its own kernels.
    is_plain = not has_experts(model) and not getattr(model, "quantization_config", None)
    return is_plain and width_of(model) >= _MIN_WIDTH_FOR_BF16


def trained_dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.train.optimizer == "adamw_bf16" else torch.float32


def saved_dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.model.save_dtype == "bf16" else torch.float32

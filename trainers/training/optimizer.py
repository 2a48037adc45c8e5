"""The optimizer, the learning-rate schedule, gradient clipping and the guard against non-finite steps."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from conf.schema import Train
from data.errors import UserError
from trainers.distributed.sharding import full_tensor
from trainers.models.quantization import require_bitsandbytes
from trainers.runtime.rounding import pieces
from trainers.training.adamw import AdamW8bit, AdamWBf16

_OPTIMIZERS: dict[str, Any] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adamw_8bit": AdamW8bit,
    "adamw_bf16": AdamWBf16,
}


def require_optimizer(config: Train, device: torch.device) -> None:
    """Reject an optimizer that cannot run on this device. This needs no weights."""
    if config.optimizer != "adamw_8bit":
        return
    if device.type == "mps":
        raise UserError("train.optimizer=adamw_8bit has no kernel for a Mac's GPU. Set train.optimizer=adamw_bf16.")
    require_bitsandbytes("train.optimizer=adamw_8bit, unlike adamw_bf16,")


def make_optimizer(model: nn.Module, config: Train) -> torch.optim.Optimizer:
    """Build `train.optimizer` for the trainable weights. Vectors, such as biases and norms, get no weight decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    settings = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps}
    return _OPTIMIZERS[config.optimizer]([group for group in groups if group["params"]], **settings)


def learning_rate(config: Train, steps_done: int, total: int, inherited_steps: int = 0) -> float:
    """The learning rate of the next step, as in transformers' schedules.

    Steps that are inherited from an earlier run count towards the warm-up, but not towards the decay.
    """
    warmup = config.warmup(total)
    if inherited_steps + steps_done < warmup:
        return config.lr * (inherited_steps + steps_done) / warmup
    warmup_left = max(0, warmup - inherited_steps)
    progress = (steps_done - warmup_left) / max(1, total - warmup_left)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * factors[config.schedule]


def gradient_norm(model: nn.Module) -> Tensor:
    """The norm of all gradients, computed in fp32 whatever their dtype."""
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    if any(gradient.dtype == torch.bfloat16 for gradient in gradients):  # sharded gradients are always fp32
        parts = (part for gradient in gradients for (part,) in pieces(gradient))
        return torch.stack([torch.linalg.vector_norm(part, dtype=torch.float32) for part in parts]).norm()
    return full_tensor(nn.utils.get_total_norm(gradients))


def update(optimizer: torch.optim.Optimizer, lr: float, loss: Tensor, norm: Tensor, max_norm: float) -> None:
    """Clip the gradients and step any optimizer, unless the loss or the norm is not finite."""
    for group in optimizer.param_groups:
        group["lr"] = lr
    finite = (loss + norm).isfinite()
    if _clips_and_skips_itself(optimizer, norm.device):
        fused: Any = optimizer
        fused.grad_scale = ((norm + 1e-6) / max_norm).clamp(min=1.0) if max_norm else None
        fused.found_inf = (~finite).float()
        optimizer.step()
    elif finite:
        if max_norm:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
        optimizer.step()
    optimizer.zero_grad()


def _clips_and_skips_itself(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether the optimizer's kernel reads `grad_scale` and `found_inf`, which saves a clipping pass and a sync.

    Other optimizers ignore both, and so does fused AdamW on a Mac before torch 2.13.
    """
    fused = type(optimizer) is torch.optim.AdamW and all(group["fused"] for group in optimizer.param_groups)
    return fused and device.type in ("cpu", "cuda")

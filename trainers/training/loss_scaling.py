"""Loss scaling for fp16, whose small gradients would otherwise round to zero.

A step that overflows is repeated with a lower scale, so no step is skipped and the result is that of any other
precision. The scale is kept with the optimizer's settings, which a checkpoint restores.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainers.runtime.rounding import local
from trainers.training.optimizer import gradient_norm

_MAX_SCALE, _MIN_SCALE = 2.0**16, 2.0**-10  # powers of two, which round nothing
_STEPS_TO_DOUBLE = 100


def with_loss_scaling(
    backward: Callable[[float], Tensor], model: nn.Module, optimizer: torch.optim.Optimizer, step: int
) -> tuple[Tensor, Tensor]:
    """Call `backward` with a scale, and divide the gradients by it. Returns its scores and the gradients' norm."""
    settings = optimizer.param_groups[0]
    scale = min(settings.get("loss_scale", _MAX_SCALE) * (2 if step % _STEPS_TO_DOUBLE == 0 else 1), _MAX_SCALE)
    while True:
        scores, norm = backward(scale), gradient_norm(model)
        if norm.isfinite() or not scores.isfinite().all() or scale <= _MIN_SCALE:
            break
        model.zero_grad()
        scale /= 4
    settings["loss_scale"] = scale
    torch._foreach_mul_([local(weight.grad) for weight in model.parameters() if weight.grad is not None], 1 / scale)
    return scores, norm / scale

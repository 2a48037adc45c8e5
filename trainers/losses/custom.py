"""A user's own loss: imported, and tried on made-up scores before any weights load."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from conf.schema import Mode
from data.errors import UserError, first_line
from trainers.losses.preference import Scores, needs_reference
from trainers.runtime.plugins import import_function
from trainers.runtime.process_state import state_kept
from trainers.runtime.user_files import forget_files

_TRIAL = 3


@cache
def _imported(name: str) -> Callable[..., Tensor]:
    """The function, imported once, so that an edit to its file cannot change the loss between two rounds."""
    function = import_function(name, "mode.loss")

    @wraps(function)
    def with_copies(*arguments: Any) -> Tensor:
        with state_kept():
            return function(*map(_copy, arguments))

    vars(with_copies)["reference_free"] = not needs_reference(function)  # `wraps` misses a class's attribute
    return with_copies


def _copy(argument: Any) -> Any:
    """An argument that the user's function may change in place without changing the run."""
    if isinstance(argument, Scores):
        return Scores(argument.policy.clone(), argument.reference.clone(), argument.tokens.clone())
    return argument.clone() if isinstance(argument, Tensor) else deepcopy(argument)


def forget_losses() -> None:
    """Let the next run of this process read the files of its loss and its rewards anew."""
    _imported.cache_clear()
    forget_files()


def import_loss(mode: Mode) -> Callable[..., Tensor]:
    function = _imported(str(mode.loss))
    labelled = mode.loss_input == "labels"
    unit, signature = ("example", "scores, desirable, kl, mode") if labelled else ("pair", "chosen, rejected, mode")
    policy = torch.tensor([[-3.0, -9.0, -5.0], [-8.0, -4.0, -6.5]], requires_grad=True)
    reference = torch.tensor([-5.0, -6.0, -7.0]) * (not mode.trains_reward_model and needs_reference(function))
    first, second = (Scores(row, reference, torch.tensor([2.0, 4.0, 3.0])) for row in policy)

    def call(which: Tensor) -> Any:
        others = (which == 0, torch.tensor(0.5)) if labelled else (second[which],)
        return function(first[which], *others, mode)

    def refuse(problem: str) -> UserError:
        return UserError(
            f"mode.loss={mode.loss} {problem}. It must take ({signature}) and return a tensor with one value "
            f"for each {unit}, from that {unit} alone; docs/losses.md has an example."
        )

    try:
        together, *alone = map(call, [torch.arange(_TRIAL), *torch.arange(_TRIAL)[:, None]])
    except Exception as error:
        raise refuse(f"fails with {type(error).__name__}: {first_line(error)}") from error
    if [getattr(values, "shape", None) for values in (together, *alone)] != [(_TRIAL,), *[(1,)] * _TRIAL]:
        raise refuse(f"does not give {_TRIAL} values for {_TRIAL} {unit}s")
    if not together.requires_grad or not together.isfinite().all():
        raise refuse("gives values that have no gradient or are not finite")
    if not torch.allclose(together, torch.cat(alone), atol=1e-6):
        raise refuse(f"mixes the {unit}s of a micro-batch, so its result would depend on how the work is split")
    return function

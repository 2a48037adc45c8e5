"""Custom losses, which are imported and tested on dummy scores before any weights load."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from conf.schema import Mode
from data.errors import UserError, first_line
from trainers.losses.preference import Scores
from trainers.runtime.plugins import import_once
from trainers.runtime.process_state import preserve_process_state

_TRIAL_SIZE = 3
# For each `Mode.loss_input`: the unit that a custom loss returns one value for, and the loss's parameters.
_SIGNATURES = {
    "targets": ("example", "scores, mode"),
    "pairs": ("pair", "chosen, rejected, mode"),
    "labels": ("example", "scores, desirable, kl, mode"),
    "episodes": ("token", "tokens, mode"),
}


@dataclass(frozen=True)
class TokenScores:
    """What a custom loss gets in online RL. Each tensor has one value for each sampled token."""

    policy: Tensor  # the token's log-probability, at the sampling temperature
    old: Tensor  # its log-probability before the batch's first update, without gradient
    advantage: Tensor  # of its episode
    length: Tensor  # of its completion

    @property
    def ratio(self) -> Tensor:
        return (self.policy - self.old).exp()


@dataclass(frozen=True)
class CustomLoss:
    """Calls the user's function on copies of its arguments, so that in-place changes cannot affect the run."""

    function: Callable[..., Any]
    reference_free: bool

    def __call__(self, *arguments: Any) -> Tensor:
        return self.values_and_metrics(*arguments)[0]

    def values_and_metrics(self, *arguments: Any) -> tuple[Any, Any]:
        with preserve_process_state():
            returned = self.function(*map(_copy, arguments))
        return returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})


def loss_metrics(loss: object, *arguments: Any) -> dict[str, float]:
    """The mean of each metric that a custom loss returns for a whole step. Non-finite means are omitted."""
    returned = loss.values_and_metrics(*arguments)[1] if isinstance(loss, CustomLoss) else {}
    means = {str(name): torch.as_tensor(values).detach().double().mean() for name, values in returned.items()}
    return {name: mean.item() for name, mean in means.items() if mean.isfinite()}


def _copy(argument: Any) -> Any:
    if isinstance(argument, Scores | TokenScores):
        return replace(argument, **{item.name: getattr(argument, item.name).clone() for item in fields(argument)})
    return argument.clone() if isinstance(argument, Tensor) else deepcopy(argument)


def import_loss(mode: Mode) -> CustomLoss:
    function = import_once(str(mode.loss), "mode.loss")
    reference_free = getattr(function, "reference_free", not mode.has_implicit_reward)
    loss = CustomLoss(function, bool(reference_free) or mode.trains_reward_model)
    unit, parameters = _SIGNATURES[mode.loss_input]

    def invalid(problem: str) -> UserError:
        return UserError(
            f"mode.loss={mode.loss} {problem}. It must take ({parameters}) and return a tensor with one value for "
            f"each {unit}, from that {unit} alone, or a tuple of that and a dict of metrics. "
            "docs/methods.md has an example."
        )

    everything = torch.arange(_TRIAL_SIZE)
    trials = [_trial_arguments(mode, loss, rows) for rows in (everything, *everything[:, None])]
    try:
        batched, *separate = (loss(*arguments) for arguments in trials)
    except Exception as error:
        raise invalid(f"fails with {type(error).__name__}: {first_line(error)}") from error
    if [getattr(values, "shape", None) for values in (batched, *separate)] != [(_TRIAL_SIZE,), *[(1,)] * _TRIAL_SIZE]:
        raise invalid(f"does not give {_TRIAL_SIZE} values for {_TRIAL_SIZE} {unit}s")
    if not batched.requires_grad or not batched.isfinite().all():
        raise invalid("gives values that have no gradient or are not finite")
    if not torch.allclose(batched, torch.cat(separate), atol=1e-6):
        raise invalid(f"mixes the {unit}s of a micro-batch, so its result would depend on how the work is split")
    try:
        loss_metrics(loss, *trials[0])
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise invalid("returns metrics that are not a dict of tensors or numbers") from None
    return loss


def _trial_arguments(mode: Mode, loss: CustomLoss, rows: Tensor) -> tuple[Any, ...]:
    policy = torch.tensor([[-3.0, -9.0, -5.0], [-8.0, -4.0, -6.5]], requires_grad=True)[:, rows]
    other, lengths = torch.tensor([[-5.0, -6.0, -7.0], [2.0, 4.0, 3.0]])[:, rows]
    first, second = (Scores(row, other * (not loss.reference_free), lengths) for row in policy)
    arguments = {
        "targets": (first,),
        "pairs": (first, second),
        "labels": (first, rows == 0, torch.tensor(0.5)),
        "episodes": (TokenScores(policy[0] / 10, other / 10, lengths - 2.5, lengths.long()),),
    }
    return *arguments[mode.loss_input], mode

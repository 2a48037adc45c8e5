"""The user's functions that are called after each step."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from data.errors import Halted, StopTraining, UserError, excerpt, first_line
from pipeline.runs.summary import Metrics
from trainers.distributed.ranks import Ranks
from trainers.distributed.sharding import full_tensor, reshard
from trainers.runtime.plugins import import_function
from trainers.runtime.process_state import preserve_process_state
from trainers.scoring.scorer import Scorer


class Callbacks:
    """Every rank calls them, since a sharded model needs all ranks for a forward pass."""

    def __init__(self, names: Sequence[str], ranks: Ranks) -> None:
        self.ranks = ranks
        self.functions = {name: import_function(name, "callbacks") for name in names}
        for name, function in self.functions.items():
            if not _takes_three_arguments(function) or inspect.iscoroutinefunction(function):
                raise UserError(f"The callback {name} must be a plain function of (step, metrics, model). Fix it.")

    def __call__(self, step: int, metrics: Metrics, scorer: Scorer) -> tuple[Metrics, str | None]:
        """The metrics that rank 0's callbacks add, and why to stop if one on any rank says so."""
        if not self.functions:
            return {}, None
        added, stop, failure = Metrics(), None, None
        for name, function in self.functions.items():
            try:
                with preserve_process_state(), torch.no_grad(), _lent(scorer) as model:
                    returned = function(step, metrics | added, model)
                added |= {key: value for key, value in _as_metrics(returned).items() if key not in {"step", *metrics}}
            except StopTraining as reason:
                stop = f"The callback {name} stopped training{f': {reason}' if str(reason) else '.'}"
            except (Exception, SystemExit) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = "" if place.filename == __file__ else f" ({place.filename}, line {place.lineno})"
                failure = f"The callback {name} failed with {type(error).__name__}{where}: {first_line(error)}. Fix it."
                break
        all_added, stops, failures = zip(*self.ranks.gather((added, stop, failure)), strict=True)
        if failure := next(filter(None, failures), None):
            raise Halted(failure)
        return all_added[0], next(filter(None, stops), None)


def _takes_three_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True


def _as_metrics(returned: Any) -> Metrics:
    try:
        if returned is None or isinstance(returned, Mapping):
            return {str(name): float(full_tensor(value)) for name, value in (returned or {}).items()}
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"it must return None or a dict of numbers, not {excerpt(returned)}")


@contextmanager
def _lent(scorer: Scorer) -> Iterator[nn.Module]:
    """The model as transformers runs it. Callbacks often end with `model.train()`, which must not leave dropout on."""
    modes = {module: module.training for module in scorer.modules()}
    if isinstance(scorer, FSDPModule):  # the blocks gather their own weights, but only the scorer gathers the rest
        scorer.unshard()
    trained = {weight: weight.requires_grad for weight in scorer.parameters()}
    try:
        with scorer.plain() as model, scorer.autocast():
            yield model
        if any(weight.requires_grad != was for weight, was in trained.items()):
            raise ValueError("it changed requires_grad, but checkpoints and the optimizer hold a fixed set of weights")
    finally:
        for weight, was in trained.items():
            weight.requires_grad = was
        reshard(scorer)
        for module, training in modes.items():
            module.training = training

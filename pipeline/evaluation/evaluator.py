"""The base class of evaluators. Training and `task=eval` both run a list of evaluators."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from data.errors import UserError
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.stored import round_folder
from pipeline.runs.summary import Metrics
from pipeline.setup.models import Models
from trainers.scoring.loaded import LoadedModel

T = TypeVar("T")


@dataclass
class Evaluator:
    """All ranks call every method. Each does nothing unless a subclass overrides it."""

    run: Run

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        """Take what is needed from the reference while it is in memory."""

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        """Return `metrics`, which come from the earlier evaluators, with this evaluator's metrics added."""
        return metrics

    def finish(self, models: Models, state: TrainState) -> None:
        """Called after training, once the optimizer's memory is free."""

    def is_reference(self, state: TrainState) -> bool:
        """Whether the policy still equals the reference, so that the reference's results serve for both."""
        return state.number == 0 and self.run.config.model.reference is None


def completions_file(state: TrainState) -> str:
    return f"{round_folder(state.number)}/replies.jsonl" if state.progress else "replies.jsonl"


def per_source(sources: Sequence[str], measure: Callable[[list[bool]], dict[str, T]]) -> dict[str, T]:
    """In a mix, each source's metrics under its name. `measure` gets a mask that selects the source's examples."""
    masks = {name: [source == name for source in sources] for name in dict.fromkeys(sources) if len(set(sources)) > 1}
    return {f"{name}/{key}": value for name, mask in masks.items() for key, value in measure(mask).items()}


def require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise UserError(
            "The evaluation gave numbers that are not finite, so the model is broken. "
            "If training broke it, lower train.lr; if not, check its weights."
        )

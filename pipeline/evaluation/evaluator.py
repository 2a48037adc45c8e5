"""What every evaluator offers. Training and `task=eval` both run a list of them."""

from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.setup.models import Models
from trainers.scoring.loaded import LoadedModel


class Evaluator:
    """All ranks call every method. Each does nothing unless a subclass overrides it."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        """Take what is needed from the reference while it is in memory."""

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        """`metrics`, which are those of the evaluators before this one, with its own added."""
        return metrics

    def finish(self, models: Models, state: TrainState) -> None:
        """Called after training, once the optimizer's memory is free."""

    def is_reference(self, state: TrainState) -> bool:
        """Whether the policy still equals the reference, so that the reference's results serve for both."""
        return state.number == 0 and self.run.config.model.reference is None


def completions_file(state: TrainState) -> str:
    return f"rounds/{state.number}/replies.jsonl" if state.progress else "replies.jsonl"

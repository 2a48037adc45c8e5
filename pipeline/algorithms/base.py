"""What an algorithm gives to `pipeline.fit`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from conf.schema import Config
from data.corpus.prepare import ExampleSpec
from data.errors import UserError
from pipeline.evaluation.evaluator import Evaluator
from pipeline.runs.run import Run
from pipeline.runs.state import RoundState, TrainState
from pipeline.runs.summary import Metrics, RoundSummary
from pipeline.setup.fork import Fork
from pipeline.setup.memory import DataProfile
from pipeline.setup.models import Models
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import require_batch
from trainers.memory.lengths import Lengths
from trainers.rewards.rewards import Rewards
from trainers.runtime.plugins import import_function
from trainers.scoring.loaded import LoadedModel
from trainers.training.checkpoints import Checkpoint
from trainers.training.loop import DataSource, Trainer


@dataclass
class Steps:
    """Optimizer steps that share an optimizer and a learning-rate schedule."""

    trainer: Trainer[Any, Any, Any]
    source: DataSource[Any]
    count: int
    config: Config
    lengths: Lengths  # of their examples, from which the micro-batch size is chosen
    is_on_policy: bool = False  # whether each step's data come from the weights that the step before it left
    source_metrics: Callable[[], Metrics] = dict  # of the data of the step just taken
    rewards: Rewards | None = None  # if they score each step's data


@dataclass
class Round:
    """What is recorded when a round has trained."""

    summary: RoundSummary
    progress: RoundState
    metrics: Metrics


@dataclass
class Phase:
    """Either all of a run's steps, or one round's. A checkpoint and an evaluation follow a round."""

    steps: Steps | None  # None for a round that has nothing to learn
    round: Round | None = None


class Algorithm(ABC):
    request: ExampleSpec  # what it takes from a row
    evaluators: list[Evaluator]  # set by `plan` at the latest
    last: int  # the `TrainState.number` at which training ends; set by `plan`
    keeps_reference = False  # whether the reference stays in memory while the policy trains

    def __init__(self, config: Config) -> None:
        """Refuse settings that the algorithm cannot train with. `task=plan` and staged runs rely on this check too."""
        self.config = config

    def check_size(self, examples: int) -> None:
        """Refuse too few training examples."""
        require_batch(self.config, examples)

    @abstractmethod
    def prepare(self, run: Run) -> RunData:
        """Tokenize the data, and check whatever else the run needs. It loads no weights."""

    @abstractmethod
    def plan(self, run: Run, data: RunData, fork: Fork) -> DataProfile:
        """Work out the steps, and return what they ask of the device."""

    def load_rewards(self) -> None:  # noqa: B027
        """Load any reward models."""

    def missing_for(self, checkpoint: Checkpoint) -> str | None:
        """What resuming from this checkpoint needs from the run folder and does not find, in words."""
        return None

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        """Take what is needed from the reference while it is in memory, before the policy loads."""
        for evaluator in self.evaluators:
            evaluator.use_reference(reference, fingerprint)

    def first_state(self, fork: Fork) -> TrainState:
        """The state of a run that has no checkpoint."""
        return TrainState(fork.step, fork.position)

    @abstractmethod
    def phases(self, models: Models, state: TrainState) -> Iterable[Phase]:
        """What is left to train after `state`. A generator may raise StopTraining to end the run early."""


def make_algorithm(config: Config) -> Algorithm:
    """The mode's algorithm, or the subclass of it that `mode.algorithm` names."""
    module, _, name = config.mode.traits.algorithm.partition(":")
    usual = getattr(import_module(module), name)
    chosen = import_function(config.mode.algorithm, "mode.algorithm") if config.mode.algorithm else usual
    if not (isinstance(chosen, type) and issubclass(chosen, usual)):
        raise UserError(
            f"mode.algorithm={config.mode.algorithm} is not a subclass of {module}.{name}, "
            f"the algorithm of mode={config.mode.name}. Derive it from that class, or set the mode that it is for."
        )
    return chosen(config)

"""Where training begins: at step 0, or as a fork of the finished run that `continue_from` names."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from conf.schema import Config
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.stored import FINAL, StoredRun
from pipeline.runs.summary import Continued, Summary
from pipeline.setup.schedule import steps_per_epoch
from trainers.models.files import ModelFiles
from trainers.scoring.loaded import LoadedModel
from trainers.training.checkpoints import Checkpoint, Checkpoints


@dataclass
class Fork:
    """What a run inherits from its parent, the run that it continues. The defaults describe a run without one."""

    step: int = 0
    rounds: int = 0
    position: dict[str, Any] = field(default_factory=dict)  # in the data, as a loader's state; empty at the beginning
    weights: Checkpoint | ModelFiles | None = None
    state: TrainState | None = None  # the parent's final state, if it kept one
    has_same_task: bool = False  # whether the data and the `mode.*` settings are the same
    optimizer_steps: int = 0  # the steps behind the inherited optimizer state; 0 for a new optimizer

    @classmethod
    def of(cls, run: Run) -> "Fork":
        """Call this once the data are prepared. It loads no weights."""
        parent, config = run.parent, run.config
        if parent is None:
            return cls()
        step, rounds = parent.summary.steps or 0, parent.summary.rounds[-1].round if parent.summary.rounds else 0
        final = Checkpoints(parent.folder / FINAL, run.ranks, 1).latest(rename_damaged=False)
        state = TrainState.parse(final.state) if final else None
        run.record_input("continue_from", final.digest if final else f"{step} steps", f"The end of {parent.folder}")
        same_data = _has_same_data(config, run.summary, parent)
        position = _position(config, parent, state) if same_data else {}
        same_task = same_data and config.mode == parent.config.mode
        fork = cls(step, rounds, position, final or _saved_model(parent), state, same_task)
        if not state:
            run.warn(f"{parent.folder} has no final state, so only its weights are loaded, with a new optimizer.")
        elif config.mode.has_rounds:
            pass  # each round has an optimizer of its own
        elif config.train.optimizer == parent.config.train.optimizer:
            before = parent.summary.continued
            fork.optimizer_steps = step - (before.step - before.optimizer_steps if before else 0)
        else:
            run.warn(f"{parent.folder} has another train.optimizer, so its optimizer state is not loaded.")
        run.summary.continued = Continued(str(parent.folder), step, bool(state), fork.optimizer_steps)
        beginning = "at the beginning of the data" if same_data else "on new data, or in a new order"
        where = "where it left the data" if position else beginning
        say(f"Continuing after step {step:,} of {parent.folder}, {where}.")
        return fork

    def restore(self, policy: LoadedModel, optimizer: Optimizer | None = None) -> None:
        """Load the parent's last weights into the policy, and its optimizer state if an optimizer is given."""
        if isinstance(self.weights, ModelFiles):
            policy.take_weights(self.weights)
        elif self.weights:
            self.weights.load(policy.scorer.model, optimizer, with_settings=False)


def _saved_model(parent: StoredRun) -> ModelFiles:
    model = parent.config.model
    folder = parent.folder / ("adapter" if model.lora.rank else "model")
    return ModelFiles(str(folder), "continue_from", None, model.trust_remote_code)


def _has_same_data(config: Config, summary: Summary, parent: StoredRun) -> bool:
    """Whether both runs train on the same examples in the same order."""

    def facts(config: Config, summary: Summary) -> tuple[object, ...]:
        sources = summary.data.train.sources if summary.data else {}
        used = [(summary.inputs.get(f"data.sources.{name}.train"), source.examples) for name, source in sources.items()]
        return used, config.seed, config.data.shuffle

    return facts(config, summary) == facts(parent.config, parent.summary)


def _position(config: Config, parent: StoredRun, state: TrainState | None) -> dict[str, Any]:
    """The loader state, in this run's batches, at the position where the parent ended. Empty if that is unknown."""
    was, summary = parent.config, parent.summary
    if state:
        position = state.progress.prompts if state.progress else state.loader.get("prompts", state.loader)
    elif not was.mode.has_rounds and summary.data and not summary.continued:
        batches = math.ceil((summary.steps or 0) / was.mode.updates)
        epoch, taken = divmod(batches, steps_per_epoch(was, summary.data.train.examples) // was.mode.updates)
        position = {"epoch": epoch, "batches_processed": taken, "excluded_indices": []}
    else:
        return {}
    examples = position["batches_processed"] * _batch_size(was)
    return position | {"batches_processed": math.ceil(examples / _batch_size(config))}


def _batch_size(config: Config) -> int:
    return config.mode.prompts if config.mode.has_rounds else config.train.batch_size

"""Where a training begins: at step 0, or at the end of the run that `continue_from` names."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from conf.schema import Config
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState, RoundState, parse_state
from pipeline.runs.stored import FINAL, StoredRun
from pipeline.runs.summary import Continued, Summary
from pipeline.setup.schedule import steps_per_epoch
from trainers.models.files import ModelFiles
from trainers.scoring.loaded import LoadedModel
from trainers.training.checkpoints import Checkpoint, Checkpoints


@dataclass
class Origin:
    step: int = 0
    place: dict[str, Any] = field(default_factory=dict)  # in the data, as a loader's state. Empty: its beginning.
    groups: dict[str, Any] | None = None  # GRPO's last samples, if they have updates left
    rounds: RoundState = field(default_factory=RoundState)
    optimizer_steps: int = 0  # those that the optimizer's state comes from; 0 if it starts anew
    weights: Checkpoint | ModelFiles | None = None

    @classmethod
    def of(cls, run: Run) -> "Origin":
        """Call this once the data are prepared. It loads no weights."""
        earlier, config = run.predecessor, run.config
        if earlier is None:
            return cls()
        step = earlier.summary.steps or 0
        final = Checkpoints(earlier.folder / FINAL, run.ranks, 1).latest(set_aside=False)
        state = parse_state(final.state) if final else None
        run.pin("continue_from", final.digest if final else f"{step} steps", f"The end of {earlier.folder}")
        same_data = _has_same_data(config, run.summary, earlier)
        origin = cls(step, _place(config, earlier, state) if same_data else {}, weights=final or _saved(earlier))
        if config.mode.has_rounds:
            last = earlier.summary.rounds[-1].round if earlier.summary.rounds else 0
            origin.rounds = RoundState(
                last, step, origin.place, state.progress.tag if state and state.progress else None
            )
        elif state and config.train.optimizer == earlier.config.train.optimizer:
            before = earlier.summary.continued
            origin.optimizer_steps = step - (before.step - before.optimizer_steps if before else 0)
        elif state:
            run.warn(f"{earlier.folder} has another train.optimizer, so the optimizer's state starts anew.")
        if state and same_data and config.mode == earlier.config.mode:
            origin.groups = state.loader.get("groups")
        if not state:
            run.warn(
                f"{earlier.folder} has no final state, so only its weights are taken, and the optimizer starts anew."
            )
        run.summary.continued = Continued(str(earlier.folder), step, bool(state), origin.optimizer_steps)
        beginning = "at the beginning of the data" if same_data else "on new data, or in a new order"
        where = "where it left the data" if origin.place else beginning
        say(f"Going on after step {step:,} of {earlier.folder}, {where}.")
        return origin

    def restore(self, policy: LoadedModel, optimizer: Optimizer | None = None) -> None:
        """Give the policy the earlier run's last weights, and the optimizer its state."""
        if isinstance(self.weights, ModelFiles):
            policy.take_weights(self.weights)
        elif self.weights:
            self.weights.load(policy.scorer.model, optimizer if self.optimizer_steps else None, with_settings=False)


def _saved(earlier: StoredRun) -> ModelFiles:
    model = earlier.config.model
    folder = earlier.folder / ("adapter" if model.lora.rank else "model")
    return ModelFiles(str(folder), "continue_from", None, model.trust_remote_code)


def _has_same_data(config: Config, summary: Summary, earlier: StoredRun) -> bool:
    """Whether both runs train on the same examples in the same order."""

    def facts(config: Config, summary: Summary) -> tuple[object, ...]:
        sources = summary.data.train.sources if summary.data else {}
        used = [(summary.inputs.get(f"data.sources.{name}.train"), source.examples) for name, source in sources.items()]
        return used, config.seed, config.data.shuffle

    return facts(config, summary) == facts(earlier.config, earlier.summary)


def _place(config: Config, earlier: StoredRun, state: CheckpointState | None) -> dict[str, Any]:
    """The state of a loader of this run's batches that stands where the earlier one ended, if that is known."""
    was, summary = earlier.config, earlier.summary
    if state:
        place = state.progress.prompts if state.progress else state.loader.get("prompts", state.loader)
    elif not was.mode.has_rounds and summary.data and not summary.continued:
        batches = math.ceil((summary.steps or 0) / was.mode.updates)
        epoch, taken = divmod(batches, steps_per_epoch(was, summary.data.train.examples) // was.mode.updates)
        place = {"epoch": epoch, "batches_processed": taken, "excluded_indices": []}
    else:
        return {}
    return place | {"batches_processed": math.ceil(place["batches_processed"] * _batch(was) / _batch(config))}


def _batch(config: Config) -> int:
    return config.mode.prompts if config.mode.has_rounds else config.train.batch_size

"""GRPO and its relatives: each batch samples a group of episodes for each prompt, scores them, and trains on them.

A new online algorithm subclasses `Grpo` and overrides some of `make_loss`, `submit`, `on_batch`, `make_trainer` and
`step_data`.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

from pydantic import TypeAdapter

from conf.schema import Config
from data.batching.batches import flatten
from data.batching.loader import GlobalLoader
from data.episodes import Episode, Prompt, images_of_episodes, in_groups, restore_images
from pipeline.algorithms.base import Phase, Steps
from pipeline.algorithms.online import Online
from pipeline.rollouts.files import SampleLog
from pipeline.rollouts.outcomes import EpisodeDisplay, agent_metrics
from pipeline.rollouts.rollouts import TRAINING
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.setup.fork import Fork
from pipeline.setup.memory import DataProfile
from pipeline.setup.models import Models
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import steps_per_epoch, warn_if_warmup_too_long
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import PolicyLoss
from trainers.training.loop import Trainer
from trainers.training.token_trainer import EpisodeBatch, TokenTrainer

_parse_batch = TypeAdapter(EpisodeBatch).validate_python


class Grpo(Online):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.loss = self.make_loss()
        self.keeps_reference = config.keeps_reference
        self.state: dict[str, Any] = {}  # JSON values that a subclass keeps between batches. Checkpoints store them.

    def make_loss(self) -> Any:
        """The loss for `make_trainer`. It is made before any weights load, so that a wrong one is refused early."""
        return PolicyLoss.of(self.config)

    def submit(self, rows: Sequence[dict[str, Any]], number: int, models: Models) -> Callable[[], list[list[Episode]]]:
        """Begin the batch of this number, and return a function that waits for its groups, one for each row."""
        return self.submit_prompts(list(map(Prompt.from_row, rows)), number, models)

    def submit_prompts(self, prompts: list[Prompt], number: int, models: Models) -> Callable[[], list[list[Episode]]]:
        given = (models.policy, prompts, size := self.config.mode.samples, (TRAINING, number))
        wait = self.rollouts.submit(*given) if self.config.sampling.ahead else partial(self.rollouts.sample, *given)
        return lambda: in_groups(wait(), size)

    def warn_if_wasted(self, episodes: Sequence[Episode]) -> None:
        """Say once why a batch teaches nothing. Equal rewards are normal now and then, and get no warning."""
        if all(episode.reward is None for episode in episodes):
            self.run.warn_once(
                f"No completion in a batch had a reward ({self.grader.why_unscored()}), so its step learned nothing. "
                "train/unscored shows how often. Check that the reward suits these rows."
            )
        else:
            self.warn_if_all_dropped(episodes)

    def warn_if_all_dropped(self, episodes: Sequence[Episode]) -> None:
        if self.config.mode.unfinished == "drop" and not any(episode.finished for episode in episodes):
            self.run.warn_once(
                "mode.unfinished=drop left out every completion in a batch, so its step learned nothing. "
                "train/completions/clipped_ratio shows how often. Raise sampling.max_new_tokens, or leave that out."
            )

    def on_batch(self, batch: EpisodeBatch, models: Models) -> None:
        """Called once for each scored batch, before its first step. It may set `batch.advantages`, or add metrics."""

    def make_trainer(self, models: Models) -> Trainer[Any, Any, Any]:
        return TokenTrainer(models.policy.executor, self.loss, models.reference, self.config)

    def step_data(self, batch: EpisodeBatch) -> Any:
        """What the trainer takes for one step on this batch."""
        return batch

    def plan(self, run: Run, data: RunData, fork: Fork) -> DataProfile:
        self.check_size(len(data.train))
        self.profile = DataProfile.of_prompts(self.config, data)
        self.last = self.max_steps = fork.step + self.profile.steps
        self.steps_per_epoch = steps_per_epoch(self.config, len(data.train))
        warn_if_warmup_too_long(self.config, self.profile.steps)
        return self.profile

    def first_state(self, fork: Fork) -> TrainState:
        """A fork keeps the earlier run's position in the prompts, and its last batch if that has updates left."""
        earlier = fork.state.loader if fork.state and fork.has_same_task else {}
        kept = {name: earlier.get(name) for name in ("batch", "images", "algorithm")}
        return TrainState(fork.step, kept | {"prompts": fork.position, "steps": fork.step, "samples_bytes": 0})

    def phases(self, models: Models, state: TrainState) -> list[Phase]:
        source, profile = BatchSource(self, models), self.profile
        trainer = self.make_trainer(models)
        steps = Steps(trainer, source, profile.steps, self.config, profile.lengths, True, source.metrics)
        return [Phase(replace(steps, rewards=self.grader.rewards))]


@dataclass
class _PendingBatch:
    wait: Callable[[], list[list[Episode]]]
    loader_state: dict[str, Any]  # after its prompts
    epochs: float


class BatchSource:
    """Gives each step its batch: a new one, or the last one again until it has had `mode.updates` steps."""

    def __init__(self, algorithm: Grpo, models: Models) -> None:
        self.algorithm, self.models, self.config = algorithm, models, algorithm.config
        self.seed, self.epochs, self.log = self.config.seed, 0.0, SampleLog(algorithm.run)
        train, table = self.config.train, algorithm.data.train.table
        self._prompts = GlobalLoader(
            table, train.batch_size, self.seed, shuffle=self.config.data.shuffle, drop_last=train.drop_last
        )
        self._prompts_state = self._prompts.state_dict()  # after the present batch; the loader may be one ahead
        self._steps, self._show = 0, EpisodeDisplay(algorithm.run)
        self._batch: EpisodeBatch | None = None
        self._ahead: _PendingBatch | None = None

    def __next__(self) -> Any:
        if not self._has_updates_left:
            self._batch = self._new_batch()
        assert self._batch
        self._steps += 1
        return self.algorithm.step_data(self._batch)

    def metrics(self) -> Metrics:
        return self._batch.metrics if self._batch else {}

    def state_dict(self) -> dict[str, Any]:
        batch = replace(self._batch) if self._batch and self._has_updates_left else None  # saving makes it JSON
        state = {"prompts": self._prompts_state, "steps": self._steps, "samples_bytes": self.log.size}
        state |= {"images": images} if batch and (images := images_of_episodes(batch.episodes)) else {}
        return state | {"batch": batch, "algorithm": deepcopy(self.algorithm.state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._prompts_state, self._steps = state_dict["prompts"] or self._prompts_state, state_dict["steps"]
        self._prompts.load_state_dict(self._prompts_state)
        self.epochs = self._prompts.epochs
        self._batch = _parse_batch(batch) if (batch := state_dict.get("batch")) else None
        restore_images(self._batch.episodes if self._batch else [], state_dict.get("images"))
        self.algorithm.state |= state_dict.get("algorithm") or {}
        self.log.truncate(state_dict["samples_bytes"])

    @property
    def _has_updates_left(self) -> bool:
        return self._batch is not None and self._steps % self.config.mode.updates > 0

    def _new_batch(self) -> EpisodeBatch:
        algorithm, mode = self.algorithm, self.config.mode
        number = self._steps // mode.updates
        pending = self._ahead or self._submit(number)
        episodes = flatten(groups := pending.wait())
        if self.config.sampling.ahead:
            self._ahead = self._submit(number + 1) if self._steps + mode.updates < algorithm.last else None
        logged = algorithm.grader.score(episodes, self._steps)
        algorithm.warn_if_wasted(episodes)
        self.log.append(self._steps + 1, episodes)
        self._show(f"step {self._steps + 1}", episodes)
        self._prompts_state, self.epochs = pending.loader_state, pending.epochs
        batch = EpisodeBatch(groups, logged | batch_metrics(episodes) | agent_metrics(episodes), step=self._steps)
        algorithm.on_batch(batch, self.models)
        return batch

    def _submit(self, number: int) -> _PendingBatch:
        wait = self.algorithm.submit(next(self._prompts)["examples"], number, self.models)
        return _PendingBatch(wait, self._prompts.state_dict(), self._prompts.epochs)


def batch_metrics(episodes: Sequence[Episode]) -> Metrics:
    """The rewards and lengths of a batch, under TRL's names. A figure that has no samples is left out."""
    metrics: Metrics = {"completions/clipped_ratio": fmean(episode.is_clipped for episode in episodes)}
    metrics["unscored"] = fmean(episode.reward is None for episode in episodes)
    rewards = {("reward", "reward_std"): [episode.reward for episode in episodes if episode.reward is not None]}
    for name, value in (term for episode in episodes for term in episode.terms.items()):
        rewards.setdefault((f"rewards/{name}/mean", f"rewards/{name}/std"), []).append(value)
    for (mean, deviation), values in rewards.items():
        metrics |= ({mean: fmean(values)} if values else {}) | ({deviation: stdev(values)} if len(values) > 1 else {})
    for name, part in (("length", episodes), ("terminated_length", [e for e in episodes if e.finished])):
        if lengths := [len(episode.completion_ids) for episode in part]:
            figures = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
            metrics |= {f"completions/{kind}_{name}": value for kind, value in figures.items()}
    return metrics

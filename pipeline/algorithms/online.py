"""The data of `mode=grpo`: for each batch, draw prompts, sample a group of replies to each, and score them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from pydantic import TypeAdapter

from data.batching.loader import GlobalLoader
from data.corpus.corpus import Corpus
from pipeline.rollouts.episodes import TRAINING, Prompt, Rollout, start_rollouts
from pipeline.rollouts.files import SampleLog
from pipeline.rollouts.rewards import score_rollouts, why_unscored
from pipeline.runs.run import Run
from trainers.losses.objectives import Metrics
from trainers.rewards.rewards import Rewards
from trainers.scoring.loaded import LoadedModel
from trainers.training.group_loop import Groups

_parse = TypeAdapter(Groups).validate_python


@dataclass
class _Draw:
    """A batch that is being sampled."""

    prompts: list[Prompt]
    wait: Callable[[], list[Rollout]]
    loader_state: dict[str, Any]  # after its prompts
    epochs: float


class GroupSource:
    """Gives each step its batch: a new one, or the last one again until it has had `mode.updates` steps."""

    def __init__(self, run: Run, policy: LoadedModel, rewards: Rewards, train: Corpus, steps: int) -> None:
        config = run.config
        self.run, self.policy, self.rewards, self.steps, self.seed = run, policy, rewards, steps, config.seed
        self.epochs, self.log = 0.0, SampleLog(run)
        self._prompts = GlobalLoader(
            train.table,
            config.train.batch_size,
            config.seed,
            shuffle=config.data.shuffle,
            drop_last=config.train.drop_last,
        )
        self._prompts_state = self._prompts.state_dict()  # after the present batch; the loader may be one ahead
        self._given = 0  # steps
        self._groups: Groups | None = None
        self._ahead: _Draw | None = None

    def __next__(self) -> Groups:
        if not self._is_within_batch:
            self._groups = self._new_batch()
        assert self._groups
        self._given += 1
        return self._groups

    def state_dict(self) -> dict[str, Any]:
        held = dict(vars(self._groups)) if self._is_within_batch else None
        return {"prompts": self._prompts_state, "steps": self._given, "groups": held, "samples_bytes": self.log.size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._prompts_state, self._given = state_dict["prompts"], state_dict["steps"]
        self._prompts.load_state_dict(self._prompts_state)
        self._groups = _parse(state_dict["groups"]) if state_dict["groups"] else None
        self.epochs = self._prompts.epochs
        self.log.go_back(state_dict["samples_bytes"])

    def begin_at(self, step: int, place: dict[str, Any], groups: dict[str, Any] | None) -> None:
        """Begin a run after `step` steps of an earlier one, at its place in the prompts and with its last samples."""
        prompts = place or self._prompts_state
        self.load_state_dict({"prompts": prompts, "steps": step, "groups": groups, "samples_bytes": 0})

    @property
    def _is_within_batch(self) -> bool:
        return self._groups is not None and self._given % self.run.config.mode.updates > 0

    def _new_batch(self) -> Groups:
        run, updates = self.run, self.run.config.mode.updates
        number = self._given // updates
        draw = self._ahead or self._start(number)
        rollouts = draw.wait()
        if run.config.sampling.ahead:
            self._ahead = self._start(number + 1) if self._given + updates < self.steps else None
        logged = score_rollouts(run, self.rewards, draw.prompts, rollouts, step=self._given)
        _warn_if_wasted(run, rollouts)
        self.log.append(self._given + 1, rollouts)
        self._prompts_state, self.epochs = draw.loader_state, draw.epochs
        return Groups(
            [prompt.ids for prompt in draw.prompts],
            [rollout.reply_ids for rollout in rollouts],
            [rollout.finished for rollout in rollouts],
            [rollout.reward for rollout in rollouts],
            [rollout.log_probs for rollout in rollouts],
            logged | batch_metrics(rollouts),
        )

    def _start(self, number: int) -> _Draw:
        prompts = [Prompt.from_row(row) for row in next(self._prompts)["examples"]]
        wait = start_rollouts(self.run, self.policy, prompts, self.run.config.mode.samples, (TRAINING, number))
        return _Draw(prompts, wait, self._prompts.state_dict(), self._prompts.epochs)


def _warn_if_wasted(run: Run, rollouts: Sequence[Rollout]) -> None:
    """Say once why a batch teaches nothing, unless it is for equal rewards, which are usual now and then."""
    if all(rollout.reward is None for rollout in rollouts):
        cause = f"No reply in a batch had a reward ({why_unscored(run)})"
        remedy = "train/unscored shows how often. Check that the reward suits these rows."
    elif run.config.mode.unfinished == "drop" and not any(rollout.finished for rollout in rollouts):
        cause = "mode.unfinished=drop left out every reply in a batch"
        remedy = "train/completions/clipped_ratio shows how often. Raise sampling.max_new_tokens, or leave that out."
    else:
        return
    if (message := f"{cause}, so its step learned nothing. {remedy}") not in (run.summary.warnings or []):
        run.warn(message)


def batch_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    """The rewards and lengths of a batch, under TRL's names. A figure that has no samples is left out."""
    metrics: Metrics = {"completions/clipped_ratio": fmean(not rollout.finished for rollout in rollouts)}
    metrics["unscored"] = fmean(rollout.reward is None for rollout in rollouts)
    rewards = {("reward", "reward_std"): [rollout.reward for rollout in rollouts if rollout.reward is not None]}
    for name, value in (term for rollout in rollouts for term in rollout.terms.items()):
        rewards.setdefault((f"rewards/{name}/mean", f"rewards/{name}/std"), []).append(value)
    for (mean, deviation), values in rewards.items():
        metrics |= ({mean: fmean(values)} if values else {}) | ({deviation: stdev(values)} if len(values) > 1 else {})
    for name, part in (("length", rollouts), ("terminated_length", [r for r in rollouts if r.finished])):
        if lengths := [len(rollout.reply_ids) for rollout in part]:
            figures = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
            metrics |= {f"completions/{kind}_{name}": value for kind, value in figures.items()}
    return metrics

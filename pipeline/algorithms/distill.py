"""Distillation: at each token of a completion, the student's distribution is moved towards a teacher's.

The completions are the student's own samples (Agarwal et al., 2023), the rows' completions, or a mix.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from data.episodes import Episode
from pipeline.algorithms.grpo import Grpo
from pipeline.evaluation.divergence import evaluators_with_teacher
from pipeline.evaluation.evaluator import Evaluator
from pipeline.rollouts.teaching import Groups, Row, Teaching
from pipeline.setup.models import Models
from trainers.losses.distillation import DistillationLoss
from trainers.training.loop import Trainer
from trainers.training.token_trainer import EpisodeBatch, TokenTrainer


class Distill(Grpo):
    def make_loss(self) -> Any:
        return DistillationLoss.of(self.config)

    def make_evaluators(self) -> list[Evaluator]:
        self.teaching = Teaching(self.run, self.data)
        return evaluators_with_teacher(self.run, self.data, self.rollouts, self.grader, self.teaching)

    def submit(self, rows: Sequence[Row], number: int, models: Models) -> Callable[[], Groups]:
        sample = partial(self.submit_prompts, number=number, models=models)
        return self.teaching.groups(rows, number * self.config.train.batch_size, sample)

    def warn_if_wasted(self, episodes: Sequence[Episode]) -> None:
        if self.config.mode.samples == 1 and any(episode.reward is not None for episode in episodes):
            self.run.warn_once("The episodes' rewards are not learned from. For that, set mode.samples=8.")
        self.warn_if_all_dropped(episodes)

    def on_batch(self, batch: EpisodeBatch, models: Models) -> None:
        if not self.config.learns_from_reward:
            batch.advantages = [0.0] * len(batch.episodes)
            del batch.metrics["unscored"]

    def make_trainer(self, models: Models) -> Trainer[Any, Any, Any]:
        return TokenTrainer(
            models.policy.executor, self.loss, models.reference, self.config, self.teaching.teacher(models)
        )

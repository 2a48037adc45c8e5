"""Evaluation against a teacher: the divergence from it, on completions of held-out rows made as in training."""

from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor

from data.batching.batches import flatten
from data.episodes import Episode, Prompt, group_example, in_groups
from data.tokens.tokenizer import decode_with_marks
from pipeline.evaluation.evaluator import Evaluator, completions_file, per_source, require_finite
from pipeline.evaluation.metrics import length_metrics, per_token
from pipeline.evaluation.sampled import SampleEvaluator, choose_rows, prompt_limit
from pipeline.process.console import progress
from pipeline.reporting.transcripts import completion_to_show
from pipeline.rollouts.grader import Grader
from pipeline.rollouts.outcomes import agent_metrics
from pipeline.rollouts.rollouts import HELD_OUT, Rollouts
from pipeline.rollouts.teaching import Groups, Row, Teaching
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.setup.models import Models
from pipeline.setup.run_data import RunData
from trainers.kernels.divergence import REVERSE_KL
from trainers.losses.distillation import mix_of
from trainers.scoring.tokens import token_shard


def evaluators_with_teacher(
    run: Run, data: RunData, rollouts: Rollouts, grader: Grader, teaching: Teaching
) -> list[Evaluator]:
    """With a reward, the samples that it scores are also the ones that the teacher reads."""
    rows = choose_rows(data.held_out, prompt_limit(run))
    has_reward = rows and grader.rewards.terms and (run.config.learns_from_reward or run.config.task == "eval")
    sampled = SampleEvaluator(run, list(map(teaching.prompt_of, rows)), rollouts, grader) if has_reward else None
    return [*filter(None, [sampled]), TeacherEvaluator(run, rows, rollouts, teaching, sampled)]


class TeacherEvaluator(Evaluator):
    def __init__(
        self, run: Run, rows: list[Row], rollouts: Rollouts, teaching: Teaching, sampled: SampleEvaluator | None
    ) -> None:
        super().__init__(run)
        self.rows, self.rollouts, self.teaching, self.sampled = rows, rollouts, teaching, sampled

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        if not self.rows:
            return metrics
        episodes = [e for e in (self.sampled.latest if self.sampled else self._episodes(models, state)) if e.turns]
        mixes = {"loss": mix_of(self.run.config.mode), "teacher_kl": REVERSE_KL}
        sums = {mix: self._divergences(models, episodes, mix) for mix in sorted(set(mixes.values()))}

        def measure(mask: list[bool]) -> Metrics:
            part = list(compress(episodes, mask))
            found = {name: per_token(name, part, list(compress(sums[mix], mask))) for name, mix in mixes.items()}
            return found["loss"] | found["teacher_kl"] | length_metrics(part) | agent_metrics(part)

        sources = [episode.row.source for episode in episodes]
        return metrics | measure([True] * len(episodes)) | per_source(sources, measure) if episodes else metrics

    def finish(self, models: Models, state: TrainState) -> None:
        self.teaching.release()

    def _episodes(self, models: Models, state: TrainState) -> list[Episode]:
        run, count = self.run, self.run.config.sampling.eval_samples
        sampled: list[Episode] = []

        def sample(prompts: list[Prompt]) -> Callable[[], Groups]:
            release = run.agent.release if run.agent else None
            sampled.extend(self.rollouts.sample(models.policy, prompts, count, (HELD_OUT, state.number), release))
            return lambda: in_groups(sampled, count)

        episodes = flatten(self.teaching.groups(self.rows, 0, sample)())
        run.write_lines(completions_file(state), [{"prompt": e.prompt, "policy": e.text} for e in sampled])
        side = "policy" if run.config.task == "eval" else "before" if state.step == run.summary.first_step else "after"
        shown, tokenizer = sampled[::count][: run.config.train.show_replies], self.teaching.tokenizer
        earlier = run.summary.replies or [
            {"prompt": decode_with_marks(tokenizer, episode.prompt_ids)} for episode in shown
        ]
        run.summary.replies = [entry | {side: completion_to_show(e)} for entry, e in zip(earlier, shown, strict=False)]
        run.tracker.table(state.step, "replies", run.summary.replies)
        return episodes

    def _divergences(self, models: Models, episodes: list[Episode], mix: float) -> list[float]:
        """Each episode's sum over its tokens. They go a batch at a time, as the teacher's states stay in memory."""
        config, executor, teacher = self.run.config, models.policy.executor, self.teaching.teacher(models)
        sums: list[float] = []

        def score(part: list[Episode]) -> Tensor:
            examples = [group_example([episode]) for episode in part]
            shard = token_shard(executor, examples, config.sampling.temperature, training=False)
            return executor.forward(teacher.attach(shard, executor, examples, mix))[2].cpu()

        with progress("Teacher", len(episodes)) as bar:
            for part in in_groups(episodes, config.train.batch_size * config.mode.samples):
                values = executor.within_memory(lambda: score(part))  # noqa: B023
                sums += [
                    own.sum(dtype=torch.float64).item() for own in values.split([len(e.completion_ids) for e in part])
                ]
                bar(len(part))
        require_finite(sums)
        return sums

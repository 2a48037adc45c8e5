"""Evaluation by sampling: the policy's completions of held-out prompts, compared with the reference's."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor

from conf.schema import Mode
from data.corpus.corpus import Corpus
from data.episodes import Episode, Prompt
from data.errors import UserError
from data.tokens.tokenizer import decode_with_marks
from pipeline.config.rules import sampled_prompts
from pipeline.evaluation.evaluator import Evaluator, completions_file, per_source, require_finite
from pipeline.evaluation.examples import LossEvaluator
from pipeline.evaluation.greedy import ReferenceComparison
from pipeline.evaluation.metrics import comparison_metrics, sample_metrics, unrewarded_metrics
from pipeline.process.console import progress, say
from pipeline.reporting.transcripts import completion_to_show
from pipeline.rollouts.files import read_samples, unless_outdated, write_samples
from pipeline.rollouts.grader import Grader
from pipeline.rollouts.outcomes import agent_metrics
from pipeline.rollouts.rollouts import HELD_OUT, Rollouts
from pipeline.runs import migrate
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.stored import SAMPLES
from pipeline.setup.data import held_out_view
from pipeline.setup.models import Models
from pipeline.setup.run_data import RunData
from trainers.losses.objectives import Metrics, make_objective
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")

_REFERENCE_FILE = "reference_replies.jsonl"


def evaluators_with_reward(run: Run, data: RunData, rollouts: Rollouts, grader: Grader) -> list[Evaluator]:
    """Samples are always compared. A loss is measured too, if the held-out rows have completions that suit it."""
    config, mode = run.config, run.config.mode
    prompts = choose_prompts(data.held_out, limit := prompt_limit(run))
    sampled = (
        SampleEvaluator(run, prompts, rollouts, grader if grader.rewards.terms else None)
        if prompts
        else ReferenceComparison(run, [])
    )
    if mode.loss_input == "episodes" or run.agent:
        return [sampled]
    if mode.has_rounds and mode.loss_input == "targets":  # rounds that run SFT on their samples are measured on pairs
        mode = replace(mode, name=Mode.name, loss=None)
    objective = make_objective(mode)
    corpus = held_out_view(config, data, objective.view)
    if corpus and config.task == "train" and len(prompts) < len(data.held_out):  # every round scores them again
        corpus = corpus.sample(limit)
    return [LossEvaluator(run, objective, corpus), sampled]


def prompt_limit(run: Run) -> int | None:
    return sampled_prompts(run.config, takes_all=run.config.task == "eval" or migrate.samples_all_prompts(run.summary))


def choose_prompts(corpus: Corpus, limit: int | None) -> list[Prompt]:
    return list(map(Prompt.from_row, choose_rows(corpus, limit)))


def choose_rows(corpus: Corpus, limit: int | None) -> list[dict[str, Any]]:
    sampled = corpus.sample(limit)
    if len(sampled) < len(corpus):
        say(
            f"Evaluation samples {len(sampled):,} of the {len(corpus):,} held-out prompts. "
            f"For all, set sampling.eval_prompts={len(corpus)}."
        )
    return list(sampled.table)


class SampleEvaluator(Evaluator):
    """Reward, KL and win rate. Without a grader, it gives the KL and the lengths."""

    def __init__(self, run: Run, prompts: list[Prompt], rollouts: Rollouts, grader: Grader | None) -> None:
        super().__init__(run)
        self.prompts, self.rollouts, self.grader = prompts, rollouts, grader
        # An algorithm may rewrite the prompts that the policy sees.
        self.rewrite_prompts: Callable[[list[Prompt], TrainState], list[Prompt]] = lambda prompts, state: prompts
        self.baseline: list[Episode] = []  # the reference's episodes, sampled once per run
        self.latest: list[Episode] = []  # the policy's, of the last evaluation
        self._logged: Metrics = {}  # what the reward functions logged as they scored the baseline

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        run, count, tokenizer = self.run, self.run.config.sampling.eval_samples, reference.vocabulary.tokenizer
        stored = unless_outdated(run, read_samples(run, _REFERENCE_FILE, self.prompts, count, tokenizer))
        self.baseline = stored or self._sample(reference, self.prompts, 0, 0)
        earlier = [episode.reward for episode in self.baseline]
        self._logged = self._score(self.baseline, _REFERENCE_FILE, 0)  # repeated on resume: the reward may be fixed
        if not self.grader:
            return
        now = [episode.reward for episode in self.baseline]
        if set(earlier) != {None} and any(map(_differ, earlier, now)):
            log.warning("The reward now scores the same completions differently. Finished rounds keep their metrics.")
        if set(now) == {None} and run.config.task == "eval":
            raise UserError(
                f"None of the reference's completions has a reward ({self.grader.why_unscored()}). "
                "Use a reward that applies to the held-out rows."
            )
        if set(now) == {None}:
            run.warn("The reward applies to none of the reference's held-out completions, so there is no win rate.")

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        episodes, log_ratios, logged = self.baseline, [0.0] * len(self.baseline), self._logged
        if not self.is_reference(state):
            episodes = self._sample(
                models.policy, self.rewrite_prompts(self.prompts, state), state.number + 1, state.step
            )
            logged = self._score(episodes, completions_file(state), state.step)
            log_ratios = self._log_ratios(models, episodes)
        self.latest = episodes
        metrics = metrics | self._compare(episodes, log_ratios, state, models)  # this KL replaces KTO's estimate
        return metrics | {name: value for name, value in logged.items() if name not in metrics}

    def _compare(self, episodes: list[Episode], log_ratios: list[float], state: TrainState, models: Models) -> Metrics:
        """Write the policy's completions beside the reference's, and return their metrics."""
        run, grader, tokenizer = self.run, self.grader, models.policy.vocabulary.tokenizer
        judges = grader.rewards.judges if grader and run.config.task == "eval" else {}
        verdicts = {name: grader.compare(judge, episodes, self.baseline) for name, judge in judges.items() if grader}
        field = "reward" if grader else "finished"
        rows = [
            {"prompt": a.prompt if a.trace else b.prompt, "reference": b.text, "policy": a.text}
            | {f"reference_{field}": getattr(b, field), f"policy_{field}": getattr(a, field), "log_ratio": log_ratio}
            | ({"verdicts": {name: results[at] for name, results in verdicts.items()}} if verdicts else {})
            | ({"extra": a.extra} if a.extra else {})
            | ({"messages": a.trace.messages} if a.trace else {})
            for at, (a, b, log_ratio) in enumerate(zip(episodes, self.baseline, log_ratios, strict=True))
        ]
        run.write_lines(completions_file(state), rows)
        if run.agent and run.config.task == "eval":
            write_samples(run, SAMPLES, episodes)
        pairs = zip(episodes, self.baseline, strict=True)
        texts = [
            {"prompt": decode_with_marks(tokenizer, b.prompt_ids)}
            | {"reference": completion_to_show(b), "policy": completion_to_show(a)}
            for a, b in pairs
        ]
        run.summary.replies = texts[:: run.config.sampling.eval_samples][: run.config.train.show_replies]
        run.tracker.table(state.step, "replies", texts[:100])

        def measure(mask: list[bool]) -> Metrics:
            part, baseline = list(compress(episodes, mask)), list(compress(self.baseline, mask))
            metrics = (sample_metrics if grader else unrewarded_metrics)(part, baseline, [*compress(log_ratios, mask)])
            metrics |= agent_metrics(part)
            for name, results in verdicts.items():
                metrics |= prefixed(name, comparison_metrics(part, list(compress(results, mask))))
            return metrics

        return measure([True] * len(episodes)) | per_source([episode.row.source for episode in episodes], measure)

    def _sample(self, model: LoadedModel, prompts: list[Prompt], number: int, step: int) -> list[Episode]:
        config, grader, agent = self.run.config, self.grader, self.run.agent
        release = agent.release if agent else None
        grade = partial(grader.grade, step=step, counted=config.task == "eval") if grader else release
        return self.rollouts.sample(model, prompts, config.sampling.eval_samples, (HELD_OUT, number), grade)

    def _score(self, episodes: list[Episode], file: str, step: int) -> Metrics:
        write_samples(self.run, file, episodes)  # so that they are kept if the reward fails
        if not self.grader:
            return {}
        counted = self.run.config.task == "eval"  # resumed training repeats only some evaluations
        logged = self.grader.score(episodes, step, rows=self.prompts, counted=counted)
        write_samples(self.run, file, episodes)
        return logged

    def _log_ratios(self, models: Models, episodes: list[Episode]) -> list[float]:
        """The policy's log-probabilities of its completions, minus the reference's on the unchanged prompts."""
        plain = [a if a.trace else a.for_prompt(b.row) for a, b in zip(episodes, self.baseline, strict=True)]
        ratios = (_log_probs(models.policy, episodes) - models.reference.use(lambda m: _log_probs(m, plain))).tolist()
        require_finite(ratios)
        return ratios


def _differ(old: float | None, new: float | None) -> bool:
    return old != new if old is None or new is None else abs(old - new) > 1e-3


def _log_probs(model: LoadedModel, episodes: list[Episode]) -> Tensor:
    with progress("Scoring", len(episodes)) as bar:
        return model.executor.score([episode.to_example() for episode in episodes], bar)

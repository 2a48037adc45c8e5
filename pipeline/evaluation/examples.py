"""Evaluation by scoring held-out examples: their metrics, the worst cases, and the accuracy by length."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from data.batching.collators import Step
from data.corpus.corpus import Corpus
from data.examples import Example
from data.tokens.tokenizer import Tokenizer, decode_with_marks
from pipeline.evaluation.evaluator import Evaluator, per_source, require_finite
from pipeline.process.console import progress
from pipeline.reporting.intervals import ACCURACY
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.stored import HELD_OUT
from pipeline.runs.summary import AccuracyCount, LengthGroup, Likelier, Summary
from pipeline.setup.models import Models, reference_counts
from trainers.losses.objectives import Metrics, Objective, accuracy, chosen_and_rejected
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores, cache_folder, score_reference
from trainers.training.sequence_trainer import StepScores

_WORST_CASES = 10
_SIGN_TEST_SIZE = 64
_JACKKNIFE_GROUPS = 32


class LossEvaluator(Evaluator):
    """The loss and its metrics over all held-out examples and, in a mix, over each source's.

    It also writes the most wrong cases to the run folder, and the accuracy by length to the summary.
    """

    def __init__(self, run: Run, objective: Objective, corpus: Corpus | None) -> None:
        super().__init__(run)
        examples = corpus.examples() if corpus else []
        self.objective, self.sources = objective, corpus.column("source") if corpus else []
        # Neighbors in a file often share their prompt, but KTO's KL estimate needs mismatched completions.
        shuffled = random.Random(0).sample(examples, len(examples))
        # All examples form one step, so that the metrics do not depend on the batch size.
        self.step = Step(examples, objective.collate(shuffled, run.config.data.max_length).mismatched)
        self.reference = ReferenceScores()

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        self.score_reference(reference, fingerprint, lambda: self.step.scored, len(self.step.scored))

    def score_reference(
        self, reference: LoadedModel, fingerprint: str, examples: Callable[[], Iterable[Example]], count: int
    ) -> None:
        """Fill `self.reference`, through the cache, for `count` examples that include the held-out ones."""
        if self.objective.uses_reference and count:
            folder = cache_folder(self.run.config.cache_folder, fingerprint)
            with progress("Reference", count) as bar:
                self.reference = score_reference(reference.executor, examples, folder, bar)
        self.run.summary.reference = self.run.summary.reference or reference_counts(self.reference)

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        run = self.run
        if self.step.examples:
            metrics = metrics | self._measure(models.policy, is_reference=self.is_reference(state))
        if run.config.task == "train" and not state.progress and state.step == run.summary.first_step:
            run.summary.by_length_before = run.summary.by_length or {}
        return metrics

    def _measure(self, policy: LoadedModel, *, is_reference: bool) -> Metrics:
        run, objective, sources, tokenizer = self.run, self.objective, self.sources, policy.vocabulary.tokenizer
        with progress("Evaluation", len(self.step.scored)) as bar:
            is_known = is_reference and objective.uses_reference  # then the policy needs no pass
            scores = self.reference(self.step.scored) if is_known else policy.executor.score(self.step.scored, bar)
        outcome = StepScores.of(self.step, scores, objective, self.reference)
        metrics = outcome.metrics(objective)
        require_finite(metrics.values())
        run.summary.loss_stderr = loss_stderr(outcome, objective)
        metrics |= per_source(sources, lambda mask: outcome.select(mask).metrics(objective))
        if objective.margins:
            margins = objective.margins(outcome.scores, outcome.examples, outcome.totals)
            run.write_lines(HELD_OUT, worst_cases(self.step.examples, margins, tokenizer))
            by_source = per_source(sources, lambda mask: accuracy_count(list(compress(self.step.examples, mask))))
            run.summary.accuracy_counts = accuracy_count(self.step.examples) | by_source
            counts = outcome.totals.counts
            preferred = counts.pairs or sum(bool(example.label) for example in outcome.examples)
            run.summary.chosen_tokens = counts.preferred_tokens / preferred if preferred else None
            if objective.view == "pairs":
                run.summary.by_length = by_length(outcome, margins)
        elif run.config.task == "train":
            run.summary.likelier = count_likelier(outcome.scores.policy, run.summary)
        return metrics


def loss_stderr(outcome: StepScores, objective: Objective) -> float | None:
    """By the jackknife over groups of prompts, which suits a loss of any normalization."""
    numbers: dict[tuple[int, ...], int] = {}
    groups = [numbers.setdefault(tuple(e.prompt), len(numbers)) % _JACKKNIFE_GROUPS for e in outcome.examples]
    if len(numbers) == 1:  # such as documents, which have no prompt
        groups = [at % _JACKKNIFE_GROUPS for at in range(len(groups))]
    if (count := len(set(groups))) < 2:
        return None
    rests = (outcome.select([own != group for own in groups]) for group in range(count))
    losses = torch.tensor([objective.loss(rest.scores, rest.examples, rest.totals).item() for rest in rests])
    return math.sqrt(count - 1) * losses.double().std(correction=0).item()


def accuracy_count(examples: list[Example]) -> dict[str, AccuracyCount]:
    """The number of cases behind the accuracy, and their effective sample size.

    At worst, a prompt's cases are all right or all wrong. The accuracy is then a mean over prompts, weighted by their
    numbers of cases, and its effective sample size is (sum of weights)^2 / (sum of squared weights).
    """
    sizes = Counter(tuple(example.prompt) for example in examples for _ in range(len(example.pairs) or 1)).values()
    unit = "pairs" if examples[0].pairs else "labelled completions"
    return {ACCURACY: AccuracyCount(sum(sizes), unit, len(sizes), sum(sizes) ** 2 / sum(size**2 for size in sizes))}


def count_likelier(scores: Tensor, summary: Summary) -> Likelier | None:
    """Compare evenly spaced examples with their first scores, which the first evaluation records."""
    now = [round(score, 3) for score in scores[:: math.ceil(len(scores) / _SIGN_TEST_SIZE)].tolist()]
    if not summary.likelier:
        return None if summary.eval_before else Likelier(0, len(now), now)
    before = summary.likelier.before
    return Likelier(sum(new > old for new, old in zip(now, before, strict=True)), len(now), before)


def worst_cases(examples: list[Example], margins: Tensor, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The cases with the lowest margins below 0, as the model saw them, control tokens included."""
    cases: list[tuple[Example, dict[str, int]]] = []
    for example in examples:
        pairs = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in example.pairs]
        cases += [(example, sides) for sides in pairs or [{"desirable" if example.label else "undesirable": 0}]]
    return [
        {"margin": margins[at].item(), "prompt": decode_with_marks(tokenizer, cases[at][0].prompt)}
        | {
            name: decode_with_marks(tokenizer, cases[at][0].responses[place].ids)
            for name, place in cases[at][1].items()
        }
        for at in torch.argsort(margins, stable=True)[:_WORST_CASES].tolist()
        if margins[at] < 0
    ]


def by_length(outcome: StepScores, margins: Tensor) -> dict[str, LengthGroup]:
    """The accuracy on pairs whose chosen completion is the longer one, and on pairs where it is the shorter one."""
    chosen, rejected = chosen_and_rejected(outcome.scores, outcome.examples)
    groups = {"longer": margins[chosen.tokens > rejected.tokens], "shorter": margins[chosen.tokens < rejected.tokens]}
    return {name: LengthGroup(len(part), accuracy(part)) for name, part in groups.items() if len(part)}

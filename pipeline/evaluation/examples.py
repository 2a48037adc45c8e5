"""Scoring the held-out examples: their metrics, what the policy gets most wrong, and how length bears on it."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from data.batching.collators import Step
from data.corpus.corpus import Corpus
from data.examples import Example
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import progress
from pipeline.reporting.intervals import accuracy_counts
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.stored import HELD_OUT
from pipeline.runs.summary import LengthGroup, Likelier, Summary
from trainers.losses.objectives import Metrics, Objective, accuracy, pair_sides
from trainers.training.loop import StepScores, Trainer, require_finite

_MOST_WRONG = 10
_COMPARED = 64


@dataclass
class HeldOutExamples:
    """Held-out examples as one step, each with the name of its source."""

    step: Step = field(default_factory=lambda: Step([]))
    sources: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, corpus: Corpus, objective: Objective, max_length: int) -> "HeldOutExamples":
        """All examples in order, as one step, so that the figures do not depend on the batch size."""
        examples = corpus.examples()
        # Neighbours in a file often share their prompt, and would be no mismatch for KTO's KL estimate.
        shuffled = random.Random(0).sample(examples, len(examples))
        return cls(Step(examples, objective.collate(shuffled, max_length).mismatched), corpus.column("source"))

    def measure(self, run: Run, trainer: Trainer, tokenizer: Tokenizer, *, is_reference: bool = False) -> Metrics:
        """The metrics over all examples and, in a mix, over each source's.

        It also writes the most wrong cases to the run's folder, and the accuracy by length to its summary.
        """
        if not self.step.examples:
            return {}
        objective, sources = trainer.objective, self.sources
        with progress("Evaluation", len(self.step.scored)) as bar:
            outcome = trainer.evaluate(self.step, bar, is_reference=is_reference)
        metrics = outcome.metrics(objective)
        require_finite(metrics.values())
        if len(set(sources)) > 1:
            for name in dict.fromkeys(sources):
                metrics |= prefixed(name, outcome.select([source == name for source in sources]).metrics(objective))
        if objective.margins:
            margins = objective.margins(outcome.scores, outcome.examples, outcome.totals)
            run.write_lines(HELD_OUT, most_wrong(self.step.examples, margins, tokenizer))
            run.summary.accuracy_counts = accuracy_counts(self.step.examples, sources)
            counts = outcome.totals.counts
            preferred = counts.pairs or sum(bool(example.label) for example in outcome.examples)
            run.summary.chosen_tokens = counts.preferred_tokens / preferred if preferred else None
            if objective.view == "pairs":
                run.summary.by_length = by_length(outcome, margins)
        elif run.config.task == "train":
            run.summary.likelier = count_likelier(outcome.scores.policy, run.summary)
        return metrics


def count_likelier(scores: Tensor, summary: Summary) -> Likelier | None:
    """Compare evenly spaced examples with their first scores, which the first evaluation records."""
    now = [round(score, 3) for score in scores[:: math.ceil(len(scores) / _COMPARED)].tolist()]
    if not summary.likelier:
        return None if summary.eval_before else Likelier(0, len(now), now)
    before = summary.likelier.before
    return Likelier(sum(new > old for new, old in zip(now, before, strict=True)), len(now), before)


def most_wrong(examples: list[Example], margins: Tensor, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The cases with the lowest margins below 0, as the model saw them, control tokens included."""
    cases: list[tuple[Example, dict[str, int]]] = []
    for example in examples:
        if example.pairs:
            cases += [(example, {"chosen": chosen, "rejected": rejected}) for chosen, rejected in example.pairs]
        else:
            cases.append((example, {"desirable" if example.label else "undesirable": 0}))
    return [
        {"margin": margins[at].item(), "prompt": tokenizer.decode(cases[at][0].prompt)}
        | {name: tokenizer.decode(cases[at][0].responses[place].ids) for name, place in cases[at][1].items()}
        for at in torch.argsort(margins, stable=True)[:_MOST_WRONG].tolist()
        if margins[at] < 0
    ]


def by_length(outcome: StepScores, margins: Tensor) -> dict[str, LengthGroup]:
    """The accuracy on pairs whose chosen reply is the longer, and on those where it is the shorter."""
    chosen, rejected = pair_sides(outcome.scores, outcome.examples)
    groups = {"longer": margins[chosen.tokens > rejected.tokens], "shorter": margins[chosen.tokens < rejected.tokens]}
    return {name: LengthGroup(len(part), accuracy(part)) for name, part in groups.items() if len(part)}

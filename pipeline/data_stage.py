"""The data stage: sources -> examples -> tokens -> loader. It loads no weights."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from conf.schema import Config
from data.collators import Step
from data.corpus import Corpus, load_corpora
from data.errors import UserError
from data.examples import Example
from data.loader import HFDataLoader
from data.prepare import Request
from pipeline.console import say
from pipeline.model_stage import Vocabulary, load_vocabulary
from trainers.objectives import Objective
from trainers.ranks import Ranks

log = logging.getLogger("preftune")


@dataclass
class Prepared:
    vocabulary: Vocabulary
    train: Corpus
    held_out: Corpus

    def summary(self) -> dict[str, Any]:
        return {"train": self.train.summary(), "eval": self.held_out.summary()}


def prepare_data(config: Config, request: Request) -> Prepared:
    """Every rank calls this. On each file system one prepares, and the others find its cache."""
    vocabulary = load_vocabulary(config)
    cache_dir = Path(config.cache_dir).expanduser()
    train, held_out = load_corpora(config.data, vocabulary.tokenizer, request, config.seed, cache_dir)
    say(f"Data: {len(train):,} training and {len(held_out):,} held-out examples from {', '.join(train.accounts)}.")
    if cut := sum(train.column("truncated")):
        log.warning(f"{cut:,} training examples are cut to data.max_length={config.data.max_length}.")
    return Prepared(vocabulary, train, held_out)


@dataclass
class Plan:
    """The steps that a table of examples gives."""

    table: Any
    objective: Objective
    config: Config
    seed: int

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.max_steps or train.epochs * (len(self.table) // train.batch_size)

    def loader(self) -> HFDataLoader:
        """A world of one: every rank draws the same global batch."""

        def collate(rows: list[dict[str, Any]]) -> Step:
            return self.objective.collate([Example.from_row(row) for row in rows], self.config.data.max_length)

        size, shuffle = self.config.train.batch_size, self.config.data.shuffle
        return HFDataLoader(self.table, size, self.seed, 0, 1, "", True, collate, shuffle=shuffle)

    def batches(self, done: int = 0) -> Iterator[list[Example]]:
        """What the steps after `done` will score."""
        loader = self.loader()
        for step in islice(iter(lambda: next(loader), None), done, self.steps):
            yield step.examples + step.mismatched


def plan_training(config: Config, train: Corpus, objective: Objective, ranks: Ranks) -> Plan:
    if len(set(ranks.gather(train.fingerprint()))) > 1:
        raise UserError("The ranks prepared different examples. Give every machine the same data and tokenizer.")
    if len(train) < config.train.batch_size:
        raise UserError(
            f"The data give {len(train)} training examples, fewer than one batch of "
            f"train.batch_size={config.train.batch_size}. Lower that, or data.eval_fraction, or add rows."
        )
    plan = Plan(train.table, objective, config, config.seed)
    if config.train.warmup_steps >= plan.steps:
        log.warning(f"The run has {plan.steps} steps, so its warm-up never reaches train.lr.")
    if objective.view == "labels" and len(set(train.column("label"))) < 2:
        log.warning("Every training example has the same label. KTO learns best from both kinds.")
    return plan


def held_out_step(held_out: Corpus, objective: Objective, max_length: int) -> Step:
    """All held-out examples in order, as one step, so that the figures do not depend on the batch size."""
    examples = held_out.examples()
    # Neighbours in a file often share their prompt, and would be no mismatch for KTO's KL estimate.
    shuffled = random.Random(0).sample(examples, len(examples))
    return Step(examples, objective.collate(shuffled, max_length).mismatched)

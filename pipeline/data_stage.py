"""The data stage: sources -> examples -> tokens -> loader. It loads no weights."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from pipeline.model_stage import load_vocabulary
from pipeline.recipe import Vocabulary
from pipeline.run import Run
from trainers.objectives import Objective

log = logging.getLogger("preftune")


@dataclass
class Prepared:
    vocabulary: Vocabulary
    train: Corpus
    held_out: Corpus


def prepare_data(run: Run, request: Request) -> Prepared:
    """Every rank calls this. On each file system one prepares, and the others find its cache."""
    config = run.config
    vocabulary = load_vocabulary(config)
    own_template = vocabulary.tokenizer.chat_template
    cache_dir = Path(config.cache_dir).expanduser()
    train, held_out = load_corpora(config.data, vocabulary.tokenizer, request, config.seed, cache_dir)
    if len(set(run.ranks.gather((train.fingerprint(), held_out.fingerprint())))) > 1:
        raise UserError("The ranks prepared different examples. Give every machine the same data and tokenizer.")
    for side, corpus, words in (("train", train, "training"), ("eval", held_out, "held-out")):
        for name, account in corpus.accounts.items():
            source = f"data.sources.{name}"
            run.pin(
                f"{source}.{side}", account.digest, f"The {words} data of {source} ({config.data.sources[name].path})"
            )
    run.leave_if_finished()
    template = vocabulary.tokenizer.chat_template
    run.record(added_template=template if config.data.template or template != own_template else None)
    run.record(data={"train": train.summary(), "eval": held_out.summary()})
    say(f"Data: {len(train):,} training and {len(held_out):,} held-out examples from {', '.join(train.accounts)}.")
    if cut := sum(train.column("truncated")):
        log.warning(f"{cut:,} training examples are cut to data.max_length={config.data.max_length}.")
    return Prepared(vocabulary, train, held_out)


def other_view(config: Config, data: Prepared, view: str) -> Corpus | None:
    """The held-out rows as pairs, labels or targets, from the sources whose layouts hold those."""
    accounts = data.held_out.accounts
    sources = {name: config.data.sources[name] for name in accounts if view in accounts[name].offers}
    if not sources:
        return None
    # Only the prompts are trained on, so the state of the replies must not stop the run.
    settings = replace(config.data, sources=sources, max_dropped=1.0)
    cache_dir = Path(config.cache_dir).expanduser()
    return load_corpora(settings, data.vocabulary.tokenizer, Request(view), config.seed, cache_dir)[1]


def prompt_request(config: Config) -> Request:
    sampling = config.sampling
    first_tokens = (sampling.min_first_tokens, sampling.max_first_tokens)
    return Request("prompts", reserve=sampling.max_new_tokens, first_tokens=first_tokens)


@dataclass
class Plan:
    """The steps that a table of examples gives."""

    table: Any
    objective: Objective
    config: Config
    seed: int

    def __post_init__(self) -> None:
        if self.config.train.warmup_steps >= self.steps:
            log.warning(f"Over {self.steps} steps, the warm-up never reaches train.lr. Lower train.warmup_steps.")
        labels = self.table.select_columns("label").with_format("arrow")[:]["label"]
        if self.objective.view == "labels" and len(labels.unique()) < 2:
            log.warning("Every training example has the same label. KTO learns best from both kinds.")

    @property
    def left_over(self) -> int:
        """The examples of an epoch's last, partial batch, which it leaves out."""
        return len(self.table) % self.config.train.batch_size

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

    def examples(self) -> Iterator[Example]:
        """All that the steps will score."""
        loader = self.loader()
        for _ in range(self.steps):
            yield from next(loader).scored

    @property
    def example_count(self) -> int:
        return self.steps * len(self.loader().get_mock_batch().scored)


def plan_training(config: Config, train: Corpus, objective: Objective) -> Plan:
    if len(train) < config.train.batch_size:
        raise UserError(
            f"The data give {len(train)} training examples, fewer than one batch of "
            f"train.batch_size={config.train.batch_size}. Lower that, or data.eval_fraction, or add rows."
        )
    return Plan(train.table, objective, config, config.seed)


def held_out_step(held_out: Corpus, objective: Objective, max_length: int) -> Step:
    """All held-out examples in order, as one step, so that the figures do not depend on the batch size."""
    examples = held_out.examples()
    # Neighbours in a file often share their prompt, and would be no mismatch for KTO's KL estimate.
    shuffled = random.Random(0).sample(examples, len(examples))
    return Step(examples, objective.collate(shuffled, max_length).mismatched)

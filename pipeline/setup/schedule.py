"""The steps that a table of examples gives."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from conf.schema import Config
from data.batching.collators import Step
from data.batching.loader import GlobalLoader, read_column
from data.errors import UserError
from data.examples import Example
from trainers.losses.objectives import Objective
from trainers.memory.lengths import Lengths

log = logging.getLogger("preftune")


def warn_if_warmup_too_long(config: Config, steps: int) -> None:
    if config.train.warmup_steps >= steps and not config.continue_from:
        log.warning(f"Over {steps} steps, the warm-up never reaches train.lr. Lower train.warmup_steps.")


def require_batch(config: Config, count: int) -> None:
    if count < config.train.batch_size and config.train.drop_last:
        raise UserError(
            f"The data give {count} training examples, fewer than one batch of "
            f"train.batch_size={config.train.batch_size}. Lower that, or leave train.drop_last out."
        )


def round_examples(config: Config, prompts: int) -> int:
    """The most examples that a round of iterative training builds from this many prompts."""
    mode = config.mode
    return min(mode.prompts, prompts) * (mode.samples if mode.processor in ("labels", "csft") else 1)


def steps_per_epoch(config: Config, examples: int) -> int:
    """The optimizer steps of one pass over this many examples, which under GRPO are prompts."""
    train = config.train
    batches = examples // train.batch_size if train.drop_last else math.ceil(examples / train.batch_size)
    return batches * config.mode.updates


def total_steps(config: Config, examples: int) -> int:
    """The most steps that a run on this many examples or prompts takes."""
    train, rounds = config.train, 1
    if config.mode.has_rounds:
        rounds, examples = config.mode.rounds, round_examples(config, examples)
    return rounds * train.steps(max(1, steps_per_epoch(config, examples)))


@dataclass
class Schedule:
    """The steps that a table of examples gives."""

    table: Dataset
    objective: Objective
    config: Config
    seed: int
    drop_last: bool = False  # whether an epoch leaves out the examples that form only a partial batch
    position: dict[str, Any] = field(default_factory=dict)  # the loader's first state; empty at the data's start

    def __post_init__(self) -> None:
        warn_if_warmup_too_long(self.config, self.steps)

    @property
    def left_over(self) -> int:
        """How many examples an epoch leaves out, as they form only a partial batch."""
        return len(self.table) % self.config.train.batch_size if self.drop_last else 0

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps(math.ceil((len(self.table) - self.left_over) / train.batch_size))

    def loader(self) -> GlobalLoader:
        """A loader of steps for a world of one rank, so that every rank gets the same global batch."""

        def collate(rows: list[dict[str, Any]]) -> Step:
            return self.objective.collate([Example.from_row(row) for row in rows], self.config.data.max_length)

        size, shuffle = self.config.train.batch_size, self.config.data.shuffle
        loader = GlobalLoader(self.table, size, self.seed, collate, shuffle=shuffle, drop_last=self.drop_last)
        if self.position:
            loader.load_state_dict(self.position)
        return loader

    def examples(self) -> Iterator[Example]:
        """Yield every example that the steps will score, in order."""
        loader = self.loader()
        for _ in range(self.steps):
            yield from next(loader).scored

    def lengths(self) -> Lengths:
        """The lengths of the examples that the first epoch trains on, or of all if the steps begin mid-epoch."""
        count = min(len(self.table) - self.left_over, self.steps * self.config.train.batch_size)
        return lengths_of(self.table, self.loader().order[: None if self.position else count])

    @property
    def example_count(self) -> int:
        """How many examples `examples` yields."""
        loader, size = self.loader(), self.config.train.batch_size
        first = loader.get_mock_batch()
        partial = (loader.batches_processed + self.steps) // len(loader) * (-(len(self.table) - self.left_over) % size)
        return (self.steps * size - partial) * len(first.scored) // len(first.examples)


def lengths_of(table: Dataset, positions: np.ndarray | slice = slice(None)) -> Lengths:
    """The lengths of the examples at these positions. It reads only the offsets of the stored lists."""
    stored = table.data.table  # each example once, in the order of its index
    rows = np.searchsorted(stored["index"].to_numpy(), read_column(table, "index").to_numpy()[positions])
    prompts, counts = (pc.list_value_length(stored[name]).to_numpy() for name in ("prompt_ids", "response_ids"))
    sizes = pc.list_value_length(pc.list_flatten(stored["response_ids"])).to_numpy()
    owners, (totals, longest) = np.repeat(np.arange(len(counts)), counts), np.zeros((2, len(counts)), np.int64)
    np.add.at(totals, owners, sizes.astype(np.int64))
    np.maximum.at(longest, owners, sizes.astype(np.int64))
    return Lengths(*(column[rows].astype(np.int64) for column in (prompts, totals, longest, counts)))

"""All of a run's sources as one training set and one evaluation set."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from conf.schema import FALLBACK_TEMPLATE, Data
from data.batching.loader import read_column
from data.corpus.mixing import fair_shares, mix
from data.corpus.prepare import ExampleSpec
from data.corpus.rendering import Rendering
from data.corpus.splits import SIDES, Entry, SplitLoader, memory_mapped
from data.corpus.stats import SplitStats
from data.corpus.trials import TrialAdvisor
from data.examples import Example
from data.image_store import images_of
from data.tokens.drafts import NeedsProcessorTemplate, NeedsTemplate
from data.tokens.extensions import Extension
from data.tokens.images import image_format
from data.tokens.installing import extend_template, install_template
from data.tokens.tokenizer import Tokenizer

log = logging.getLogger("preftune")


@dataclass
class Corpus:
    table: Dataset  # has the columns of examples.SCHEMA, plus `index` and `source`
    source_stats: dict[str, SplitStats]

    def __len__(self) -> int:
        return len(self.table)

    def examples(self, limit: int | None = None) -> list[Example]:
        rows = self.table.with_format("arrow")[:limit].to_pylist() if len(self) else []
        return [Example.from_row(row) for row in rows]

    def column(self, name: str) -> list[Any]:
        return read_column(self.table, name).to_pylist() if len(self) else []

    def other_columns(self) -> Iterator[str]:
        """Yield, for each prompt, the names of the extra columns that a reward receives."""
        for context in read_column(self.table, "context") if len(self) else ():
            yield from json.loads(context.as_py())["columns"]

    def sample(self, size: int | None) -> "Corpus":
        """A fixed sample of at most `size` examples in their original order, shared fairly among the sources."""
        if size is None or size >= len(self):
            return self
        sources = np.array(self.column("source"))
        by_source = [np.flatnonzero(sources == name) for name in self.source_stats]
        shares = fair_shares([len(of_source) for of_source in by_source], size)
        random = np.random.RandomState(0)  # this generator is stable across NumPy versions
        chosen = np.concatenate(
            [random.permutation(of_source)[:share] for of_source, share in zip(by_source, shares, strict=True)]
        )
        return replace(self, table=self.table.select(np.sort(chosen), keep_in_memory=True, new_fingerprint="sampled"))

    @property
    def images(self) -> int:
        """How many images its sources' examples have, before any mixing."""
        return sum(stats.images for stats in self.source_stats.values())

    def fingerprint(self) -> str:
        """A hash of the examples and their order."""
        digests = [stats.digest for stats in self.source_stats.values()]
        return xxhash.xxh3_128_hexdigest(repr((digests, self.column("index"))).encode())

    def summary(self) -> dict[str, Any]:
        """The statistics for summary.json, in total and for each source."""
        used, distinct = Counter(self.column("source")), len(set(self.column("index")))
        source_stats = self.source_stats.values()
        return {
            "rows": sum(stats.rows for stats in source_stats),
            "examples": len(self),
            "truncated": sum(self.column("truncated")),
            "cut_replies": sum(stats.cut_replies for stats in source_stats),  # counted before mixing
            "dropped": dict(sum((stats.dropped for stats in source_stats), Counter())),
            "repeated": len(self) - distinct,
            "unused": sum(stats.examples for stats in source_stats) - distinct,
            "lost_tokens": sum(a.lost_tokens for a in source_stats) / max(1, sum(a.tokens for a in source_stats)),
            "images": self.images or None,
            "image_tokens": sum(stats.image_tokens for stats in source_stats) or None,
            "sources": {
                name: {"rows": stats.rows, "examples": used[name]}
                | {"dropped": dict(stats.dropped), "notes": dict(stats.notes)}
                | {key: getattr(stats, key) for key in ("layouts", "forms", "unread_columns", "files", "revision")}
                for name, stats in self.source_stats.items()
            },
        }


def load_corpora(
    config: Data,
    tokenizer: Tokenizer,
    spec: ExampleSpec,
    seed: int,
    cache_dir: Path,
    stops: Sequence[int] = (),
    today: date | None = None,
    *,
    training: bool = True,
    trial: TrialAdvisor | None = None,
    reward_reads: Callable[[str], bool] = lambda column: False,
    pinned: Mapping[tuple[str, str], str] | None = None,
) -> tuple[Corpus, Corpus]:
    """Load the training and evaluation examples. The tokenizer gains any chat template or extension that they need.

    See `Rendering` for `stops` and `today`. Without `training`, the first corpus is empty. `reward_reads` tells whether
    a reward may read a column, in which case the column is not reported as unread. `pinned` holds a stored run's
    digests, by source and by "train" or "eval". If the rows now give other examples or an error, the examples with that
    digest are taken from the cache, provided they are still there.
    """
    config = spec.style.applied_to(config) if spec.style else config
    rendering = Rendering(tokenizer, config, tuple(stops), today)
    if config.template:
        install_template(tokenizer, config.template)
    loader = SplitLoader(rendering, spec, seed, cache_dir, training, trial, reward_reads, pinned or {})

    def prepared() -> dict[str, dict[str, Entry]]:
        fresh = replace(loader)  # a copy, because a loader caches the tokenizer's fingerprint
        try:
            with images_of(cache_dir):
                return {name: fresh.splits(name, source) for name, source in config.sources.items()}
        except NeedsProcessorTemplate:
            images = image_format(tokenizer)
            assert images
            tokenizer.chat_template = images.processor.chat_template
        except NeedsTemplate:
            log.warning("The tokenizer has no chat template, so it gets ChatML. Set data.template to choose another.")
            install_template(tokenizer, FALLBACK_TEMPLATE)
        return prepared()

    splits = prepared()
    train, held_out = (
        {name: of_source[side] for name, of_source in splits.items() if side in of_source} for side in SIDES
    )
    for _, stats in (*train.values(), *held_out.values()):
        if stats.extension:
            extend_template(tokenizer, Extension.loads(stats.extension))
    weights = [source.weight for source in config.sources.values() if source.weight]
    probabilities = [weight / sum(weights) for weight in weights] if len(weights) > 1 else None
    return (
        _combine(train, config.max_examples, probabilities, seed, config.stopping),
        _combine(held_out, config.max_eval_examples, None, seed, config.stopping),
    )


def _combine(
    prepared: dict[str, Entry], limit: int | None, probabilities: list[float] | None, seed: int, stopping: str
) -> Corpus:
    """Join or mix the prepared sources into one corpus of at most `limit` examples."""
    source_stats = {name: stats for name, (_, stats) in prepared.items()}
    parts = {name: memory_mapped(path) for name, (path, stats) in prepared.items() if stats.examples}
    if not parts:
        return Corpus(_dataset(pa.table({"index": []})), source_stats)
    sizes = [len(part) for part in parts.values()]
    joined = pa.concat_tables(parts.values())
    joined = joined.append_column("index", pa.array(np.arange(len(joined))))
    table = _dataset(joined.append_column("source", pa.array(np.repeat(list(parts), sizes))))
    # Row numbers are mixed, not rows, so that the tokens stay in their memory-mapped files.
    shares = sizes if probabilities else fair_shares(sizes, limit)
    starts = np.cumsum([0, *sizes[:-1]])
    numbers = []
    for name, start, size, share in zip(parts, starts, sizes, shares, strict=True):
        sample_seed = source_stats[name].seed
        of_source = np.arange(size) if sample_seed is None else np.random.RandomState(sample_seed).permutation(size)
        numbers.append(start + (of_source if probabilities else np.sort(of_source[:share])))
    if probabilities:
        mixed = mix([_dataset(pa.table({"index": of_source})) for of_source in numbers], probabilities, seed, stopping)
        order = mixed.with_format("numpy")[:limit]["index"]
    else:
        order = np.concatenate(numbers)
    if not np.array_equal(order, np.arange(len(table))):
        table = table.select(order, keep_in_memory=True, new_fingerprint="mixed")
    return Corpus(table, source_stats)


def _dataset(table: pa.Table) -> Dataset:
    """Wrap a table without copying it. Without a fingerprint, `datasets` would pickle and hash the whole table."""
    return Dataset(table, fingerprint="combined")

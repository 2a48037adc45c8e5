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
from data.corpus.account import Account
from data.corpus.mixing import fair_shares, mix
from data.corpus.prepare import Request
from data.corpus.rendering import Rendering
from data.corpus.splits import SIDES, Entry, SplitMaker, mapped
from data.corpus.trials import Trial
from data.examples import Example
from data.tokens.chat import extend_template, install_template
from data.tokens.drafts import NeedsTemplate
from data.tokens.extensions import Extension
from data.tokens.tokenizer import Tokenizer

log = logging.getLogger("preftune")


@dataclass
class Corpus:
    table: Dataset  # in the columns of examples.SCHEMA, with `index` and `source`
    accounts: dict[str, Account]

    def __len__(self) -> int:
        return len(self.table)

    def examples(self, limit: int | None = None) -> list[Example]:
        rows = self.table.with_format("arrow")[:limit].to_pylist() if len(self) else []
        return [Example.from_row(row) for row in rows]

    def column(self, name: str) -> list[Any]:
        return read_column(self.table, name).to_pylist() if len(self) else []

    def other_columns(self) -> Iterator[str]:
        """The names of the columns that each prompt brings along for a reward."""
        for context in read_column(self.table, "context") if len(self) else ():
            yield from json.loads(context.as_py())["columns"]

    def sample(self, size: int | None) -> "Corpus":
        """At most `size` of the examples, in their order and always the same: a fair share from all of each source."""
        if size is None or size >= len(self):
            return self
        sources = np.array(self.column("source"))
        places = [np.flatnonzero(sources == name) for name in self.accounts]
        shares = fair_shares([len(own) for own in places], size)
        random = np.random.RandomState(0)  # its stream is frozen across NumPy's versions
        chosen = np.concatenate([random.permutation(own)[:share] for own, share in zip(places, shares, strict=True)])
        return replace(self, table=self.table.select(np.sort(chosen), keep_in_memory=True, new_fingerprint="sampled"))

    def fingerprint(self) -> str:
        """A hash of the examples and their order."""
        digests = [account.digest for account in self.accounts.values()]
        return xxhash.xxh3_128_hexdigest(repr((digests, self.column("index"))).encode())

    def summary(self) -> dict[str, Any]:
        """What became of the rows, in all and for each source, as summary.json holds it."""
        used, distinct = Counter(self.column("source")), len(set(self.column("index")))
        accounts = self.accounts.values()
        return {
            "rows": sum(account.rows for account in accounts),
            "examples": len(self),
            "truncated": sum(self.column("truncated")),
            "cut_replies": sum(account.cut_replies for account in accounts),  # of the examples, before any mixing
            "dropped": dict(sum((account.dropped for account in accounts), Counter())),
            "repeated": len(self) - distinct,
            "unused": sum(account.examples for account in accounts) - distinct,
            "lost_tokens": sum(a.lost_tokens for a in accounts) / max(1, sum(a.tokens for a in accounts)),
            "sources": {
                name: {"rows": account.rows, "examples": used[name]}
                | {"dropped": dict(account.dropped), "notes": dict(account.notes)}
                | {key: getattr(account, key) for key in ("layouts", "forms", "unread_columns", "files", "revision")}
                for name, account in self.accounts.items()
            },
        }


def load_corpora(
    config: Data,
    tokenizer: Tokenizer,
    request: Request,
    seed: int,
    cache_dir: Path,
    stops: Sequence[int] = (),
    today: date | None = None,
    *,
    training: bool = True,
    trial: Trial | None = None,
    reward_reads: Callable[[str], bool] = lambda column: False,
    pinned: Mapping[tuple[str, str], str] | None = None,
) -> tuple[Corpus, Corpus]:
    """The training and the evaluation examples. The tokenizer gains the chat template or the extension that they need.

    `stops` and `today` are those of `Rendering`. Without `training`, the first corpus is left empty.
    `reward_reads` tells whether a reward may read a column, which then gets no warning for being unread.
    `pinned` has a stored run's digests, by source and "train" or "eval". Where the rows now give other examples, or
    are refused, those of the digest are taken from the cache if it still has them.
    """
    config = request.style.applied_to(config) if request.style else config
    rendering = Rendering(tokenizer, config, tuple(stops), today)
    if config.template:
        install_template(tokenizer, config.template)
    maker = SplitMaker(rendering, request, seed, cache_dir, training, trial, reward_reads, pinned or {})

    def prepared() -> dict[str, dict[str, Entry]]:
        fresh = replace(maker)  # it remembers the tokenizer's fingerprint
        return {name: fresh.splits(name, source) for name, source in config.sources.items()}

    try:
        splits = prepared()
    except NeedsTemplate:
        log.warning("The tokenizer has no chat template, so it gets ChatML. Set data.template to choose another.")
        install_template(tokenizer, FALLBACK_TEMPLATE)
        splits = prepared()
    train, held_out = ({name: own[side] for name, own in splits.items() if side in own} for side in SIDES)
    for _, account in (*train.values(), *held_out.values()):
        if account.extension:
            extend_template(tokenizer, Extension.loads(account.extension))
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
    accounts = {name: account for name, (_, account) in prepared.items()}
    parts = {name: mapped(path) for name, (path, account) in prepared.items() if account.examples}
    if not parts:
        return Corpus(_dataset(pa.table({"index": []})), accounts)
    sizes = [len(part) for part in parts.values()]
    joined = pa.concat_tables(parts.values())
    joined = joined.append_column("index", pa.array(np.arange(len(joined))))
    table = _dataset(joined.append_column("source", pa.array(np.repeat(list(parts), sizes))))
    # Row numbers are mixed, not rows, so that the tokens stay in their memory-mapped files.
    shares = sizes if probabilities else fair_shares(sizes, limit)
    starts = np.cumsum([0, *sizes[:-1]])
    numbers = []
    for name, start, size, share in zip(parts, starts, sizes, shares, strict=True):
        sample_seed = accounts[name].seed
        own = np.arange(size) if sample_seed is None else np.random.RandomState(sample_seed).permutation(size)
        numbers.append(start + (own if probabilities else np.sort(own[:share])))
    if probabilities:
        mixed = mix([_dataset(pa.table({"index": own})) for own in numbers], probabilities, seed, stopping)
        order = mixed.with_format("numpy")[:limit]["index"]
    else:
        order = np.concatenate(numbers)
    if not np.array_equal(order, np.arange(len(table))):
        table = table.select(order, keep_in_memory=True, new_fingerprint="mixed")
    return Corpus(table, accounts)


def _dataset(table: pa.Table) -> Dataset:
    """The table as a Dataset, without a copy. With no fingerprint, `datasets` would pickle and hash it to make one."""
    return Dataset(table, fingerprint="combined")

"""All of a run's sources as one training set and one evaluation set."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from conf.schema import FALLBACK_TEMPLATE, Data, Source
from data.batching.loader import read_column
from data.corpus.mixing import fair_shares, mix
from data.corpus.prepare import Account, Request, check_losses, prepare
from data.corpus.rendering import Rendering
from data.corpus.trials import Trial
from data.errors import UserError, excerpt
from data.examples import Example
from data.layouts.detection import known_columns
from data.reading.sources import Split, open_source
from data.tokens.chat import install_template
from data.tokens.encoder import NeedsTemplate
from data.tokens.tokenizer import Tokenizer, tokenizer_fingerprint

log = logging.getLogger("preftune")
CachedSplits = dict[str, tuple[Path, Account]]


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
            "sources": {
                name: {
                    "rows": account.rows,
                    "examples": used[name],
                    "dropped": dict(account.dropped),
                    "notes": dict(account.notes),
                    "layouts": account.layouts,
                    "forms": account.forms,
                    "unread_columns": account.unread_columns,
                    "files": account.files,
                }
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
) -> tuple[Corpus, Corpus]:
    """The training and the evaluation examples. The tokenizer gains a chat template if they need one.

    `stops` and `today` are those of `Rendering`. Without `training`, the first corpus is left empty.
    `reward_reads` tells whether a reward may read a column, which then gets no warning for being unread.
    """
    config = request.style.applied_to(config) if request.style else config
    rendering = Rendering(tokenizer, config, tuple(stops), today)
    if config.template:
        install_template(tokenizer, config.template)
    try:
        train, held_out = _prepare_sources(rendering, request, cache_dir, training, trial, reward_reads)
    except NeedsTemplate:
        log.warning("The tokenizer has no chat template, so it gets ChatML. Set data.template to choose another.")
        install_template(tokenizer, FALLBACK_TEMPLATE)
        train, held_out = _prepare_sources(rendering, request, cache_dir, training, trial, reward_reads)
    weights = [source.weight for source in config.sources.values() if source.weight]
    probabilities = [weight / sum(weights) for weight in weights] if len(weights) > 1 else None
    return (
        _combine(train, config.max_examples, probabilities, seed, config.stopping),
        _combine(held_out, config.max_eval_examples, None, seed, config.stopping),
    )


def _prepare_sources(
    rendering: Rendering,
    request: Request,
    cache_dir: Path,
    training: bool,
    trial: Trial | None,
    reward_reads: Callable[[str], bool],
) -> tuple[CachedSplits, CachedSplits]:
    """Prepare each source's training and held-out examples, and warn of what was left out."""
    train: CachedSplits = {}
    held_out: CachedSplits = {}
    config, key = rendering.settings, tokenizer_fingerprint(rendering.tokenizer)

    def prepared_split(split: Split, source: Source, wanted: Request) -> tuple[Path, Account]:
        watcher = trial if wanted.limit is None else None
        encoder = rendering.encoder(source.keep, request.reserve)
        table, account = prepare(watcher.watching(split) if watcher else split, source, wanted, encoder, key, cache_dir)
        if watcher:  # rows that come from the cache are not read
            watcher.note(account.rows)
        return table, account

    for name, source in config.sources.items():
        rows, eval_rows = open_source(source, known_columns(source.columns))
        if request.all_rows:
            eval_rows = eval_rows or rows
        limit = config.max_eval_examples
        fraction = config.eval_fraction if eval_rows is None and limit != 0 else 0.0
        wanted = replace(request, limit=config.max_examples, fraction=fraction)
        if training:
            train[name] = prepared_split(rows, source, wanted)
        if fraction and limit is None and config.max_examples:
            # Held-out prompts stay in proportion, so that a limit spares the pass over the whole source.
            limit = math.ceil(config.max_examples * fraction / (1 - fraction))
        if limit != 0 and (eval_rows or fraction):
            wanted = replace(wanted, limit=limit, held_out=eval_rows is None)
            held_out[name] = prepared_split(eval_rows or rows, source, wanted)
        trained, evaluated = ([side[name][1]] if name in side else [] for side in (train, held_out))
        if eval_rows:
            check_losses(trained, rows, config)
            check_losses(evaluated, eval_rows, config)
        elif training:
            check_losses(trained + evaluated, rows, config)
        else:  # the held-out share is only a part of its split, as the rows up to a limit are
            check_losses([replace(account, stopped_early=True) for account in evaluated], rows, config)
        if training and not (account := trained[0]).examples:
            raise UserError(
                f"{rows.origin} gives no training examples from {account.rows} rows. "
                + (f"Left out: {account.losses()}. " if account.dropped else "")
                + ("Add rows, or lower data.eval_fraction." if fraction else "Add rows.")
            )
        if unread := sorted({column for part in trained + evaluated for column in _unread(part, reward_reads)}):
            log.warning(f"{name}: columns that are not read: {excerpt(unread, 300)}.")
    for side, prepared in (("training", train), ("evaluation", held_out)):
        for name, (_, account) in prepared.items():
            if account.dropped:
                lost = f"{account.dropped.total():,} of {account.rows:,} {side} rows"
                log.warning(f"{name}: left out {lost}: {account.losses()}.")
            for note, count in account.notes.items():
                log.warning(f"{name}, {side}: {count:,} {note}.")
    return train, held_out


def _unread(account: Account, reward_reads: Callable[[str], bool]) -> Iterator[str]:
    """The columns that nothing reads. A reward is not given a key of the prompt, such as `messages[].name`."""
    read = {column for columns in account.layouts.values() for column in columns}
    for column in account.unread_columns:
        if re.split(r"[.\[]", column)[0] in read or not reward_reads(column):
            yield column


def _combine(
    prepared: CachedSplits, limit: int | None, probabilities: list[float] | None, seed: int, stopping: str
) -> Corpus:
    """Join or mix the prepared sources into one corpus of at most `limit` examples."""
    accounts = {name: account for name, (_, account) in prepared.items()}
    parts = {name: _mapped(path) for name, (path, account) in prepared.items() if account.examples}
    if not parts:
        return Corpus(_dataset(pa.table({"index": []})), accounts)
    sizes = [len(part) for part in parts.values()]
    joined = pa.concat_tables(parts.values())
    joined = joined.append_column("index", pa.array(np.arange(len(joined))))
    table = _dataset(joined.append_column("source", pa.array(np.repeat(list(parts), sizes))))
    # Row numbers are mixed, not rows, so that the tokens stay in their memory-mapped files.
    shares = sizes if probabilities else fair_shares(sizes, limit)
    starts = np.cumsum([0, *sizes[:-1]])
    numbers = [start + np.arange(share) for start, share in zip(starts, shares, strict=True)]
    if probabilities:
        mixed = mix([_dataset(pa.table({"index": own})) for own in numbers], probabilities, seed, stopping)
        order = mixed.with_format("numpy")[:limit]["index"]
    else:
        order = np.concatenate(numbers)
    if not np.array_equal(order, np.arange(len(table))):
        table = table.select(order, keep_in_memory=True, new_fingerprint="mixed")
    return Corpus(table, accounts)


def _mapped(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def _dataset(table: pa.Table) -> Dataset:
    """The table as a Dataset, without a copy. With no fingerprint, `datasets` would pickle and hash it to make one."""
    return Dataset(table, fingerprint="combined")

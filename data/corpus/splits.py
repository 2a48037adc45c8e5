"""A source's training and held-out examples: prepared and checked, or else as a stored run had them."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from conf.schema import Source
from data.corpus.account import Account, check_losses
from data.corpus.held_out import useful_count
from data.corpus.prepare import Request, entry_with_digest, prepare
from data.corpus.rendering import Rendering
from data.corpus.trials import Trial
from data.errors import UserError, excerpt
from data.layouts.detection import known_columns
from data.reading.sources import Split, open_source
from data.tokens.drafts import TEMPLATE, NeedsTemplate
from data.tokens.tokenizer import tokenizer_fingerprint

log = logging.getLogger("preftune")

TRAIN, EVAL = "train", "eval"
SIDES = {TRAIN: "training", EVAL: "evaluation"}
Entry = tuple[Path, Account]


def mapped(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


@dataclass
class SplitMaker:
    """Its fields are the arguments of `load_corpora`."""

    rendering: Rendering
    request: Request
    seed: int
    cache_dir: Path
    training: bool
    trial: Trial | None
    reward_reads: Callable[[str], bool]
    pinned: Mapping[tuple[str, str], str]

    def splits(self, name: str, source: Source) -> dict[str, Entry]:
        """The source's entries in the cache, by side."""
        sides = [side for side in SIDES if (name, side) in self.pinned and (self.training or side == EVAL)]
        try:
            entries = self._prepared(name, source)
        except NeedsTemplate:
            raise
        except UserError:
            entries = replaced = self._as_pinned(name, sides)
            if not sides or len(entries) < len(sides):
                raise
        else:
            changed = [s for s in sides if s not in entries or entries[s][1].digest != self.pinned[name, s]]
            replaced = self._as_pinned(name, changed)
            for side in replaced.keys() & entries.keys():
                replaced[side][1].extension = entries[side][1].extension
        for side in replaced:
            log.warning(
                f"{name}: the {SIDES[side]} rows are now read differently than when this run began, "
                "so it continues on its earlier examples, from the token cache."
            )
        entries |= replaced
        for side, (_, account) in entries.items():
            self._report(name, SIDES[side], account)
        return entries

    def _as_pinned(self, name: str, sides: list[str]) -> dict[str, Entry]:
        found = {side: entry for side in sides if (entry := entry_with_digest(self.pinned[name, side], self.cache_dir))}
        tokenizer = self.rendering.tokenizer
        for path, account in () if tokenizer.chat_template else found.values():
            first = mapped(path)["prompt_ids"][:1].to_pylist()  # the first release's accounts count no forms
            if TEMPLATE in account.forms or any(max(ids) >= len(tokenizer) for ids in first):
                raise NeedsTemplate("The stored examples are messages, but the tokenizer has no chat template.")
        return found

    def _prepared(self, name: str, source: Source) -> dict[str, Entry]:
        config, entries = self.rendering.settings, {}
        rows, eval_rows = open_source(source, known_columns(source.columns))
        if self.request.all_rows:
            eval_rows = eval_rows or rows
        limit = config.max_eval_examples
        fraction = config.eval_fraction if eval_rows is None and limit != 0 else 0.0
        samples = config.take == "sample" and config.shuffle and not source.streaming

        def prepared(split: Split, most: int | None, seed: int, held_out: bool) -> Entry:
            request = replace(self.request, limit=most, fraction=fraction, held_out=held_out)
            return self._entry(split, source, replace(request, seed=seed) if samples and most else request)

        if self.training:
            entries[TRAIN] = prepared(rows, config.max_examples, self.seed, held_out=False)
        if fraction and limit is None and config.max_examples:
            # Held-out prompts stay in proportion, so that a limit also spares tokenizing all of those.
            limit = math.ceil(config.max_examples * fraction / (1 - fraction))
            limit = max(limit, useful_count(config.max_examples)) if config.take == "sample" else limit
        if limit != 0 and (eval_rows or fraction):  # runs of any seed are evaluated on the same sample
            entries[EVAL] = prepared(eval_rows or rows, limit, 0, held_out=eval_rows is None)
        trained, evaluated = ([entries[side][1]] if side in entries else [] for side in SIDES)
        if eval_rows:
            check_losses(trained, rows, config)
            check_losses(evaluated, eval_rows, config)
        elif self.training:
            check_losses(trained + evaluated, rows, config)
        else:  # the held-out share is only a part of its split, as the rows up to a limit are
            check_losses([replace(account, stopped_early=True) for account in evaluated], rows, config)
        if self.training and not (account := trained[0]).examples:
            raise UserError(
                f"{rows.origin} gives no training examples from {account.rows} rows. "
                + (f"Left out: {account.losses()}. " if account.dropped else "")
                + ("Raise data.max_length. " if account.lost_tokens else "")
                + ("Add rows, or lower data.eval_fraction." if fraction else "Add rows.")
            )
        if unread := sorted({column for part in trained + evaluated for column in self._unread(part)}):
            log.warning(f"{name}: columns that are not read: {excerpt(unread, 300)}.")
        return entries

    def _entry(self, split: Split, source: Source, request: Request) -> Entry:
        watcher = self.trial if request.limit is None else None
        encoder = self.rendering.encoder(source.keep, request.reserve)
        split = watcher.watching(split) if watcher else split
        table, account = prepare(split, source, request, encoder, self._tokenizer_key, self.cache_dir)
        if watcher:  # rows that come from the cache are not read
            watcher.note(account.rows)
        return table, account

    @cached_property
    def _tokenizer_key(self) -> str:
        return tokenizer_fingerprint(self.rendering.tokenizer)

    def _unread(self, account: Account) -> Iterator[str]:
        """The columns that nothing reads. A reward is not given a key of the prompt, such as `messages[].name`."""
        read = {column for columns in account.layouts.values() for column in columns}
        for column in account.unread_columns:
            if re.split(r"[.\[]", column)[0] in read or not self.reward_reads(column):
                yield column

    def _report(self, name: str, side: str, account: Account) -> None:
        if account.dropped:
            log.warning(
                f"{name}: left out {account.dropped.total():,} of {account.rows:,} {side} rows: {account.losses()}."
            )
        for note, count in account.notes.items():
            log.warning(f"{name}, {side}: {count:,} {note}.")
        if account.lost_tokens:
            log.warning(
                f"{name}: {account.lost_tokens / account.tokens:.1%} of the {side} tokens ({account.lost_tokens:,}) "
                f"do not fit data.max_length={self.rendering.settings.max_length} and are left out."
            )

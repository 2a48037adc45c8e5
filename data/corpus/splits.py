"""Loads a source's training and held-out examples: freshly prepared and checked, or as a stored run had them."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from conf.schema import Source
from data.corpus.held_out import held_out_count
from data.corpus.prepare import ExampleSpec, prepare
from data.corpus.rendering import Rendering
from data.corpus.stats import SplitStats, check_dropped
from data.corpus.token_cache import entry_with_digest
from data.corpus.trials import TrialAdvisor
from data.errors import UserError, excerpt
from data.layouts.detection import known_columns
from data.reading.sources import DatasetSplit, open_source
from data.tokens.drafts import TEMPLATE, NeedsTemplate
from data.tokens.tokenizer import tokenizer_fingerprint

log = logging.getLogger("preftune")

TRAIN, EVAL = "train", "eval"
SIDES = {TRAIN: "training", EVAL: "evaluation"}
Entry = tuple[Path, SplitStats]


def memory_mapped(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


@dataclass
class SplitLoader:
    """See `load_corpora` for the fields."""

    rendering: Rendering
    spec: ExampleSpec
    seed: int
    cache_dir: Path
    training: bool
    trial: TrialAdvisor | None
    reward_reads: Callable[[str], bool]
    pinned: Mapping[tuple[str, str], str]

    def splits(self, name: str, source: Source) -> dict[str, Entry]:
        """The source's cache entries, under "train" and "eval"."""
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
        for side, (_, stats) in entries.items():
            self._report(name, SIDES[side], stats)
        return entries

    def _as_pinned(self, name: str, sides: list[str]) -> dict[str, Entry]:
        found = {side: entry for side in sides if (entry := entry_with_digest(self.pinned[name, side], self.cache_dir))}
        tokenizer = self.rendering.tokenizer
        for path, stats in () if tokenizer.chat_template else found.values():
            first = memory_mapped(path)["prompt_ids"][:1].to_pylist()  # the first release stored no `forms`
            if TEMPLATE in stats.forms or any(max(ids) >= len(tokenizer) for ids in first):
                raise NeedsTemplate("The stored examples are messages, but the tokenizer has no chat template.")
        return found

    def _prepared(self, name: str, source: Source) -> dict[str, Entry]:
        config, entries = self.rendering.settings, {}
        rows, eval_rows = open_source(source, known_columns(source.columns))
        if self.spec.all_rows:
            eval_rows = eval_rows or rows
        limit = config.max_eval_examples
        fraction = config.eval_fraction if eval_rows is None and limit != 0 else 0.0
        samples = config.take == "sample" and config.shuffle and not source.streaming

        def prepared(split: DatasetSplit, most: int | None, seed: int, held_out: bool) -> Entry:
            spec = replace(self.spec, limit=most, fraction=fraction, held_out=held_out)
            return self._entry(split, source, replace(spec, seed=seed) if samples and most else spec)

        if self.training:
            entries[TRAIN] = prepared(rows, config.max_examples, self.seed, held_out=False)
        if fraction and limit is None and config.max_examples:
            # Limit the held-out prompts in proportion, so that a limited run does not tokenize them all.
            limit = math.ceil(config.max_examples * fraction / (1 - fraction))
            limit = max(limit, held_out_count(config.max_examples)) if config.take == "sample" else limit
        if limit != 0 and (eval_rows or fraction):  # a fixed seed, so that all runs evaluate on the same sample
            entries[EVAL] = prepared(eval_rows or rows, limit, 0, held_out=eval_rows is None)
        trained, evaluated = ([entries[side][1]] if side in entries else [] for side in SIDES)
        if eval_rows:
            check_dropped(trained, rows, config)
            check_dropped(evaluated, eval_rows, config)
        elif self.training:
            check_dropped(trained + evaluated, rows, config)
        else:  # the held-out part is only a sample of its split, so it is judged like one
            check_dropped([replace(stats, stopped_early=True) for stats in evaluated], rows, config)
        if self.training and not (stats := trained[0]).examples:
            raise UserError(
                f"{rows.origin} gives no training examples from {stats.rows} rows. "
                + (f"Left out: {stats.describe_dropped()}. " if stats.dropped else "")
                + ("Raise data.max_length. " if stats.lost_tokens else "")
                + ("Add rows, or lower data.eval_fraction." if fraction else "Add rows.")
            )
        if unread := sorted({column for part in trained + evaluated for column in self._unread(part)}):
            log.warning(f"{name}: columns that are not read: {excerpt(unread, 300)}.")
        return entries

    def _entry(self, split: DatasetSplit, source: Source, spec: ExampleSpec) -> Entry:
        advisor = self.trial if spec.limit is None else None
        encoder = self.rendering.encoder(source.keep, spec.reserve)
        split = advisor.watching(split) if advisor else split
        table, stats = prepare(split, source, spec, encoder, self._tokenizer_key, self.cache_dir)
        if advisor:  # rows that come from the cache were not counted while reading
            advisor.note(stats.rows)
        return table, stats

    @cached_property
    def _tokenizer_key(self) -> str:
        return tokenizer_fingerprint(self.rendering.tokenizer)

    def _unread(self, stats: SplitStats) -> Iterator[str]:
        """The columns that nothing reads. A reward cannot read a key inside the prompt, such as `messages[].name`."""
        read = {column for columns in stats.layouts.values() for column in columns}
        for column in stats.unread_columns:
            if re.split(r"[.\[]", column)[0] in read or not self.reward_reads(column):
                yield column

    def _report(self, name: str, side: str, stats: SplitStats) -> None:
        if stats.dropped:
            log.warning(
                f"{name}: left out {stats.dropped.total():,} of {stats.rows:,} {side} rows: {stats.describe_dropped()}."
            )
        for note, count in stats.notes.items():
            log.warning(f"{name}, {side}: {count:,} {note}.")
        if stats.lost_tokens:
            log.warning(
                f"{name}: {stats.lost_tokens / stats.tokens:.1%} of the {side} tokens ({stats.lost_tokens:,}) "
                f"do not fit data.max_length={self.rendering.settings.max_length} and are left out."
            )

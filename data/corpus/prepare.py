"""Tokenizes one split of one source into a cached Arrow file, and counts what happens to every row."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from conf.schema import Data, Source
from data.corpus.images import are_current, check_model, record_images
from data.corpus.mixing import in_random_order
from data.corpus.stats import SplitStats
from data.corpus.token_cache import FOLDER, code_fingerprint, store_stats, stored_stats
from data.errors import BadValue, Drop, Filtered, UserError, excerpt
from data.examples import SCHEMA, Example
from data.images import digests_in
from data.layouts.detection import RowReader
from data.layouts.turns import as_messages
from data.locks import exclusive
from data.reading.files import TABLES, file_format
from data.reading.images import ImageSources
from data.reading.rows import Row
from data.reading.sources import DatasetSplit
from data.records import Record, group_by_prompt, pairs_by_score
from data.storage import atomic_write, digest_of, make_folder
from data.tokens.conversation import PromptStyle
from data.tokens.drafts import TRANSCRIPT, Draft
from data.tokens.encoder import Encoder
from data.tokens.views import EMPTY, VIEWS, apply_view, supported_views

log = logging.getLogger("preftune")

_CHUNK = 1000
_CHUNK_CHARACTERS = 8_000_000  # limits a chunk of documents, which are tokenized in full
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_LIST_AS_TEXT = (
    "replies spell a list and are trained as that text; if they are ranked replies, set data.columns.responses=NAME"
)
_Item = tuple[Row, int, Record]  # the record's first row, its number of rows, and the record


@dataclass(frozen=True)
class ExampleSpec:
    """Which examples to make from a split."""

    view: str  # a key of VIEWS
    limit: int | None = None  # stop at this many examples
    seed: int | None = None  # the seed of the sample under a limit; None takes the first rows
    fraction: float = 0.0  # the fraction of prompts that is held out
    held_out: bool = False  # take the held-out prompts instead of the others
    reserve: int = 0  # tokens left free for a sampled completion
    first_tokens: tuple[int, int] | None = None  # the least and the most tokens of a document's prompt
    style: PromptStyle | None = None  # overrides `data.chat` and `data.template_options`
    all_rows: bool = False  # evaluate on all rows of a source that has no evaluation split
    tools: list[dict[str, Any]] | None = None  # an agent's, in place of the rows' own. Its prompts are never truncated.
    keeps_rows: bool = False  # store each row's prompt and other columns, as the view of prompts always does
    hidden: str | None = None  # a column that is kept with the row, and never read as part of it


def prepare(
    split: DatasetSplit, source: Source, spec: ExampleSpec, encoder: Encoder, tokenizer_key: str, cache_dir: Path
) -> tuple[Path, SplitStats]:
    """The Arrow file of a split's examples. It comes from the cache unless an input or a setting has changed."""
    reading = [split.origin, split.fingerprint, source.layout, source.encoding, source.sheets, source.columns]
    encoding = [tokenizer_key, *encoder.key, encoder.config.max_pairs, encoder.config.votes, source.chat, spec]
    key = [code_fingerprint(), reading, encoder.config.ties, encoder.config.fetch_images, encoding]
    folder = make_folder(cache_dir / FOLDER, "cache_dir")
    table = folder / f"{digest_of(key)}.arrow"

    def current() -> SplitStats | None:
        return stats if (stats := stored_stats(table)) and are_current(table, stats, encoder) else None

    if (stats := current()) is None:
        with exclusive(table.with_suffix(".lock"), f"preparing {split.origin}"):
            stats = current() or _write(_Preparation(split, source, spec, encoder), table)
    stats.files, stats.revision = list(map(str, split.files)), split.revision
    return table, stats


@contextmanager
def _infrequent_gc() -> Iterator[None]:
    """Raise the garbage collector's threshold, because a chunk's many small objects would trigger full collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_infrequent_gc()
def _write(preparation: "_Preparation", table: Path) -> SplitStats:
    if table.with_suffix(".json").exists() and not stored_stats(table):
        log.warning(f"The cached tokens of {preparation.split.origin} are damaged, and are prepared again: {table}")
    stats, digest = preparation.stats, xxhash.xxh3_128()
    with atomic_write(table) as scratch, pa.OSFile(str(scratch), "wb") as file:
        with pa.ipc.new_stream(file, SCHEMA) as writer:
            for rows in preparation.chunks():
                batch = pa.RecordBatch.from_pylist(rows, SCHEMA)
                writer.write_batch(batch)
                digest.update(batch.serialize())
        file.flush()
        preparation.split.check_unchanged()
    record_images(table, stats, preparation.reader.images, preparation.encoder)
    stats.digest = digest.hexdigest()
    stats.notes = +stats.notes  # drops the notes whose count is 0
    store_stats(table, stats)
    return stats


def row_reader(source: Source, config: Data, view: str, hidden: str | None = None) -> RowReader:
    images = ImageSources(config.fetch_images)
    return RowReader(source.layout, source.columns, config.votes, view, config.ties, hidden, images)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Suppress the readers' warnings during a look ahead. They are logged again when the rows are prepared."""

    def reject(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(reject)
    try:
        yield
    finally:
        log.removeFilter(reject)


def prompt_hash(record: Record) -> int:
    """A hash of a record's prompt. It is the same in every run and mode, so SFT and DPO hold out the same prompts."""
    prompt = record.prompt
    if not isinstance(prompt, str):
        contents = [message["content"] for message in prompt if message["role"] != "system"]
        prompt = "\n".join(contents[:1] if record.whole else contents)
    return xxhash.xxh3_64_intdigest(prompt.encode(errors="replace"))


def _looks_like_list(row: Row, record: Record) -> bool:
    """Whether a table row's only completion looks like a list of strings. Other formats tell lists from strings."""
    if len(record.completions) != 1 or not (completion := record.completions[0]):
        return False
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return bool(_LIST_OF_TEXTS.fullmatch(text)) and file_format(Path(row.origin)) in TABLES


def _new_tokens(draft: Draft, example: Example) -> int:
    """The example's tokens, without a prompt that an earlier draft of the same conversation has counted."""
    return example.packed_tokens - draft.follows * len(example.prompt)


class _Preparation:
    """Turns rows into records, drafts and then examples, a chunk at a time."""

    def __init__(self, split: DatasetSplit, source: Source, spec: ExampleSpec, encoder: Encoder) -> None:
        self.split, self.source, self.spec, self.encoder = split, source, spec, encoder
        self.reader = row_reader(source, encoder.config, spec.view, spec.hidden)
        self.stats = SplitStats(seed=spec.seed)
        self.offers: set[str] | None = None

    def chunks(self) -> Iterator[list[dict[str, Any]]]:
        stats, limit, records = self.stats, self.spec.limit, self._records()
        while limit is None or stats.examples < limit:
            # A record usually gives one or two examples, so this reads little more than the limit needs.
            wanted = _CHUNK if limit is None else (limit - stats.examples + 1) // 2
            if not (chunk := self._next_chunk(islice(records, min(wanted, _CHUNK)))):
                break
            if rows := self._encode(chunk):
                stats.examples += len(rows)
                yield rows
        stats.stopped_early = limit is not None and stats.examples >= limit
        if not self.spec.held_out:
            stats.notes += self.reader.notes
        stats.extension = self.encoder.drafter.chats.needed.dumps()
        stats.layouts = self.reader.found
        stats.unread_columns = sorted(self.reader.unread.difference(*self.reader.found.values()))
        stats.offers = [view for view in VIEWS if view in (self.offers or ())]

    def _next_chunk(self, records: Iterator[_Item]) -> list[_Item]:
        chunk, characters = [], 0
        for row, count, record in records:
            chunk.append((row, count, record))
            if record.whole and isinstance(record.prompt, str) and self.encoder.config.overlong == "auto":
                characters += len(record.prompt)
            if characters > _CHUNK_CHARACTERS:
                break
        return chunk

    def _rows(self) -> Iterator[Row]:
        """The rows in the order in which a limit takes them. Grouped rows are all read, in file order."""
        spec, rows = self.spec, self.reader.scan(self.split.rows())
        first = list(islice(rows, 1))
        if spec.seed is None or spec.limit is None or self.reader.grouped:
            return chain(first, rows)
        passes = chain([chain(first, rows)], iter(lambda: self.reader.scan(self.split.rows()), None))
        share = spec.fraction if spec.held_out else 1 - spec.fraction
        return in_random_order(lambda: next(passes), spec.seed, spec.limit, share, self.reader.rewriter.with_marks)

    def _records(self) -> Iterator[_Item]:
        """The usable rows as records. From the first grouped file on, they wait until every group is complete."""
        stats, waiting = self.stats, dict[object, tuple[Row, list[Record]]]()
        for row in self._rows():
            try:
                record = self.reader.read(row)
            except Drop as reason:
                if not self.spec.held_out:  # an unreadable row is counted once, in the training part
                    stats.rows += 1
                    stats.drop(reason, row.where)
                continue
            self.offers = supported_views(record) if self.offers is None else self.offers & supported_views(record)
            is_held_out = prompt_hash(record) < self.spec.fraction * 2**64
            if is_held_out != self.spec.held_out:
                continue
            stats.rows += 1
            if self.spec.view != "prompts" and _looks_like_list(row, record):
                stats.notes[_LIST_AS_TEXT] += 1
            row = self.reader.rewriter.with_marks(row) if digests_in(record.prompt) else row
            if self.reader.grouped:
                layout = self.reader.layout_of(row)
                key = (layout, repr(record.prompt)) if layout.grouped else len(waiting)
                waiting.setdefault(key, (row, []))[1].append(record)
            else:
                yield row, 1, record
        groups = list(waiting.values())
        if self.spec.seed is not None and self.spec.limit is not None:
            groups = list(in_random_order(groups.copy, self.spec.seed, self.spec.limit))
        for row, records in groups:
            (record,) = group_by_prompt(records) if len(records) > 1 else records
            record.pairs = record.pairs or pairs_by_score(record.scores or []) or []
            yield row, len(records), record

    def _encode(self, chunk: list[_Item]) -> list[dict[str, Any]]:
        stats, clipper = self.stats, self.encoder.drafter.clipper
        drafted: list[tuple[Row, int, list[Draft], int]] = []
        for row, count, record in chunk:
            try:
                before = clipper.removed
                drafted.append((row, count, self._draft(row, record), clipper.removed - before))
            except Drop as reason:  # a model may well sample nothing, so that is no fault of task=generate's file
                is_sample = str(reason) == EMPTY and isinstance(row.values.get("finished"), bool)
                stats.drop(Filtered("empty sample") if is_sample else reason, row.where, count)
        examples = iter(self.encoder.encode([draft for _, _, drafts, _ in drafted for draft in drafts]))
        rows = []
        for row, count, drafts, clipped in drafted:
            encoded = [(draft, next(examples)) for draft in drafts]
            try:
                finished = [(draft, *made) for draft, example in encoded for made in self._finish(row, draft, example)]
            except Drop as reason:
                finished = []
                stats.drop(reason, row.where, count)
            total, kept = sum(starmap(_new_tokens, encoded)), 0
            for draft, example, context in finished:
                rows.append(row_of := example.to_row(context))
                if "context" in row_of:
                    stats.count_images(example)
                stats.forms[draft.form] = stats.forms.get(draft.form, 0) + 1
                stats.cut_replies += example.response_truncated
                kept += _new_tokens(draft, example)
            if not all(self.encoder.fits(example) for _, example in encoded):
                # Clipped characters were never tokenized, so they count at the row's rate of tokens per character.
                rate = sum(example.packed_tokens for _, example in encoded) / max(1, sum(d.characters for d in drafts))
                total += round(clipped * rate)
                stats.lost_tokens += max(0, total - kept)
            stats.tokens += total
        return rows

    def _draft(self, row: Row, record: Record) -> list[Draft]:
        notes, style = self.stats.notes, self.spec.style
        if self.reader.has_images and any(map(digests_in, (record.prompt, *record.completions))):
            check_model(row, self.encoder)
        if style and style.form == TRANSCRIPT:
            record = as_messages(record)
        if self.spec.tools is not None:
            record = replace(record, tools=self.spec.tools or record.tools, adaptable=True, whole=False)
        try:
            viewed = apply_view(self.spec.view, record, notes, self.encoder.config.max_pairs)
        except BadValue as error:
            columns = excerpt(list(row.values), 200)
            offered = supported_views(record)
            mode = "kto" if "labels" in offered else "sft" if "targets" in offered else "grpo, with a reward"
            remedy = (
                self.reader.advice(row)
                or f"Choose another mode, such as mode={mode}, or map its columns; see docs/data.md."
            )
            raise UserError(f"{row.where}: the row, with the columns {columns}, {error}. {remedy}") from None
        encoder = self.encoder
        if self.spec.tools is not None:  # rewards get a plain prompt as it is
            (part,) = viewed
            return [
                replace(one, given=part) for one in encoder.draft(replace(as_messages(part), adaptable=False), notes)
            ]
        draft = encoder.drafter.draft_as_chat if self.source.chat and not record.is_excerpt else encoder.draft
        return [one for part in viewed for one in draft(replace(part, is_excerpt=False), notes)]

    def _finish(self, row: Row, draft: Draft, example: Example) -> list[tuple[Example, dict[str, Any]]]:
        """Fit an example to the length limit. Returns each resulting example with the context to store for it."""
        record = draft.given or draft.record
        if self.spec.view != "prompts":
            stored = self._stored(row, replace(record, completions=[])) if self.spec.keeps_rows else {}
            return [(fitted, stored) for fitted in self.encoder.fit_all(draft, example, self.stats.notes)]
        if self.spec.tools is not None and not self.encoder.fits(example):
            raise Filtered("longer than data.max_length")
        prompt = record.prompt
        if record.whole and isinstance(prompt, str) and self.spec.first_tokens:
            least, most = self.spec.first_tokens
            bos = len(self.encoder.bos)
            length = least + prompt_hash(record) % (most - least + 1)
            example.prompt = example.prompt[: bos + length]
            prompt = self.encoder.tokenizer.decode(example.prompt[bos:])
        return [(self.encoder.fit(draft, example), self._stored(row, replace(record, prompt=prompt)))]

    def _stored(self, row: Row, record: Record) -> dict[str, Any]:
        return {"record": record.to_stored(), "columns": self.reader.other_columns(row)}

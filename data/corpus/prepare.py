"""One split of one source as a cached Arrow file of examples, with an account of every row."""

import gc
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from conf.schema import Data, Source
from data.errors import BadValue, Drop, Filtered, UserError, excerpt, first_line
from data.examples import SCHEMA, Example
from data.layouts.detection import COLUMN_HELP, RowReader
from data.layouts.turns import as_messages
from data.locks import exclusive
from data.reading.files import TABLES, file_format
from data.reading.folders import list_files
from data.reading.rows import Row
from data.reading.sources import Split
from data.records import Content, Record, group_by_prompt, pairs_by_score
from data.storage import atomic_write, file_digest, make_folder, write_text
from data.tokens.conversation import PromptStyle
from data.tokens.drafts import TRANSCRIPT
from data.tokens.encoder import Draft, Encoder
from data.tokens.views import VIEWS, apply_view, offered

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
_CHUNK = 1000
_SAMPLE = 1000  # so many rows must be read before a part of a source speaks for the whole
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_LIST_AS_TEXT = (
    "replies spell a list and are trained as that text; if they are ranked replies, set data.columns.responses=NAME"
)
# A prompt's other fields are stored only where they are set, so that adding one changes no run's digest.
_ALWAYS_STORED = ("prompt", "replies", "pairs", "scores", "label", "tools", "adaptable", "whole")
_NAME_THE_PROMPT = "If a column holds the prompt, name it: data.columns.prompt=NAME."
_REMEDIES = {
    "control token in the text": "If they are meant, set data.control_tokens=keep.",
    "the prompt fills data.max_length": "Raise data.max_length.",
    "identical replies once cut": "Raise data.max_length.",
    "rejected by the chat template": "Try data.template=chatml.",
    "identical replies in tokens": "The template may leave out what tells them apart, such as their thoughts.",
    "no trained token is left once cut": "Raise data.max_length.",
    "no shared prompt": _NAME_THE_PROMPT,
    "no prompt column": _NAME_THE_PROMPT,
}


@dataclass(frozen=True)
class Request:
    """Which examples to make of a split."""

    view: str  # a key of VIEWS
    limit: int | None = None  # stop reading at this many examples
    fraction: float = 0.0  # the share of prompts that is held out
    held_out: bool = False  # take that share, not the rest
    reserve: int = 0  # tokens left free for a sampled reply
    first_tokens: tuple[int, int] | None = None  # how many tokens of a document form its prompt
    style: PromptStyle | None = None  # how prompts are put, in place of `data.chat` and `data.template_options`
    all_rows: bool = False  # a source without an evaluation split is evaluated whole


@dataclass
class Account:
    """What became of a split's rows."""

    rows: int = 0
    examples: int = 0
    cut_replies: int = 0  # examples in which a reply lost its end
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    by_design: int = 0  # those of the dropped rows that are no fault of the data
    filtered: list[str] = field(default_factory=list)  # their reasons
    first_dropped: dict[str, str] = field(default_factory=dict)  # a place for each reason
    notes: Counter[str] = field(default_factory=Counter)  # changes short of losing a row
    layouts: dict[str, list[str]] = field(default_factory=dict)  # with the columns read
    unread_columns: list[str] = field(default_factory=list)
    forms: dict[str, int] = field(default_factory=dict)  # examples, by the form of their prompt
    offers: list[str] = field(default_factory=list)  # of pairs, labels and targets, what every record read can serve
    files: list[str] = field(default_factory=list)  # the data files that hold the rows
    stopped_early: bool = False  # by a limit on the examples
    digest: str = ""  # of the examples

    def drop(self, reason: Drop, where: str, rows: int = 1) -> None:
        self.dropped[str(reason)] += rows
        if isinstance(reason, Filtered):
            self.by_design += rows
            self.filtered = sorted({*self.filtered, str(reason)})
        detail = f": {excerpt(first_line(reason.__cause__), 160)}" if reason.__cause__ else ""
        self.first_dropped.setdefault(str(reason), where + detail)

    def losses(self) -> str:
        """The dropped rows in words: each reason with its count and its first place."""
        return "; ".join(
            f"{count:,} {reason} (first at {self.first_dropped[reason]})"
            for reason, count in self.dropped.most_common()
        )


def prepare(
    split: Split, source: Source, request: Request, encoder: Encoder, tokenizer_key: str, cache_dir: Path
) -> tuple[Path, Account]:
    """The Arrow file of a split's examples, from the cache if nothing that shapes them has changed."""
    reading = [split.origin, split.fingerprint, source.layout, source.encoding, source.sheets, source.columns]
    reading.append(encoder.config.ties)
    shaping = [tokenizer_key, *encoder.key, encoder.config.max_pairs, encoder.config.votes, source.chat, request]
    key = [_code_fingerprint(), reading, shaping]
    folder = make_folder(cache_dir / f"tokens-v{FORMAT_VERSION}", "cache_dir")
    table = folder / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.arrow"
    if (account := _cached(table)) is None:
        with exclusive(table.with_suffix(".lock"), f"preparing {split.origin}"):
            account = _cached(table) or _write(_Preparation(split, source, request, encoder), table)
    if account.stopped_early and len(split.folders) > 1 and not request.held_out:
        log.warning(
            f"{split.origin}: the limit on examples takes the first rows, so it may not reach the later of these "
            f"folders: {list_files(split.folders)}. To draw from several, make each a source with its own subset."
        )
    account.files = list(map(str, split.files))
    return table, account


@cache
def _code_fingerprint() -> str:
    """A hash of the whole data layer's source, so that a changed rule is not answered from the cache."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def _cached(table: Path) -> Account | None:
    """The account stored beside a table, or None if either is missing or damaged."""
    try:
        stored = json.loads(table.with_suffix(".json").read_text())
        if stored.pop("checksum") != _checksum(table, stored):
            return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return Account(**stored | {"dropped": Counter(stored["dropped"]), "notes": Counter(stored["notes"])})


def _checksum(table: Path, account: dict[str, Any]) -> str:
    """A hash of every byte of an entry's table, and of its account."""
    return xxhash.xxh3_128_hexdigest((file_digest(table) + json.dumps(account)).encode())


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A block in which garbage is collected seldom. A chunk's many small objects would set off full collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_rarely()
def _write(preparation: "_Preparation", table: Path) -> Account:
    if table.with_suffix(".json").exists():
        log.warning(f"The cached tokens of {preparation.split.origin} are damaged, and are prepared again: {table}")
    account, digest = preparation.account, xxhash.xxh3_128()
    with atomic_write(table) as scratch, pa.OSFile(str(scratch), "wb") as file:
        with pa.ipc.new_stream(file, SCHEMA) as writer:
            for rows in preparation.chunks():
                batch = pa.RecordBatch.from_pylist(rows, SCHEMA)
                writer.write_batch(batch)
                digest.update(batch.serialize())
        file.flush()
        preparation.split.check_unchanged()
    account.digest = digest.hexdigest()
    account.notes = +account.notes  # without those that count 0
    write_text(table.with_suffix(".json"), json.dumps(vars(account) | {"checksum": _checksum(table, vars(account))}))
    return account


def check_losses(parts: list[Account], split: Split, config: Data) -> None:
    """Stop if too much of a split is unusable. Its training and held-out parts are judged together."""
    whole = Account()
    for part in parts:
        whole.rows += part.rows
        whole.by_design += part.by_design
        whole.dropped += Counter({why: rows for why, rows in part.dropped.items() if why not in part.filtered})
        whole.first_dropped = part.first_dropped | whole.first_dropped
    if whole.rows < _SAMPLE and any(part.stopped_early for part in parts):
        return
    lost, judged = whole.dropped.total(), whole.rows - whole.by_design
    # One row is over 5% of a tiny file, and yet says nothing of the others.
    is_tolerated = lost == 1 < judged and config.max_dropped == Data.max_dropped
    if lost > config.max_dropped * judged and not is_tolerated:
        allowing = f" To go on with the rest, set data.max_dropped={(100 * lost // judged + 1) / 100:g}."
        remedy = _REMEDIES.get(whole.dropped.most_common(1)[0][0], "Check the rows and their columns.")
        unread = sorted({column for part in parts for column in part.unread_columns})
        raise UserError(
            f"{split.origin}: {lost:,} of {whole.rows:,} rows are unusable: {whole.losses()}.\n"
            + (f"Columns that are not read: {excerpt(unread, 200)}.\n" if unread else "")
            + remedy
            + (allowing if lost < judged else "")
        )


def row_reader(source: Source, config: Data, view: str) -> RowReader:
    return RowReader(source.layout, source.columns, config.votes, view, config.ties)


@contextmanager
def quietly() -> Iterator[None]:
    """A block without the readers' warnings, which they give again when the rows are prepared."""

    def later(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(later)
    try:
        yield
    finally:
        log.removeFilter(later)


def prompt_hash(record: Record) -> int:
    """A hash of a record's prompt.

    It is the same in every run and mode, so that what SFT held out stays held out in DPO.
    """
    prompt = record.prompt
    if not isinstance(prompt, str):
        said = [message["content"] for message in prompt if message["role"] != "system"]
        prompt = "\n".join(said[:1] if record.whole else said)
    return xxhash.xxh3_64_intdigest(prompt.encode(errors="replace"))


def _spells_a_list(row: Row, reply: Content) -> bool:
    """Whether a table's reply looks like a list of texts.

    Only a table leaves it open whether a list or its spelling is meant.
    """
    if not reply:
        return False
    text = reply if isinstance(reply, str) else reply[0]["content"]
    return bool(_LIST_OF_TEXTS.fullmatch(text)) and file_format(Path(row.origin)) in TABLES


class _Preparation:
    """Turns rows into records, drafts and then examples, a chunk at a time."""

    def __init__(self, split: Split, source: Source, request: Request, encoder: Encoder) -> None:
        self.split, self.source, self.request, self.encoder = split, source, request, encoder
        self.reader = row_reader(source, encoder.config, request.view)
        self.account = Account()
        self.offers: set[str] | None = None

    def chunks(self) -> Iterator[list[dict[str, Any]]]:
        account, limit, records = self.account, self.request.limit, self._records()
        while limit is None or account.examples < limit:
            # A record gives one example or more, so this reads little further than the limit needs.
            wanted = _CHUNK if limit is None else (limit - account.examples + 1) // 2
            if not (chunk := list(islice(records, min(wanted, _CHUNK)))):
                break
            if rows := self._encode(chunk):
                account.examples += len(rows)
                yield rows
        account.stopped_early = limit is not None and account.examples >= limit
        if not self.request.held_out:
            account.notes += self.reader.notes
        account.layouts = self.reader.found
        account.unread_columns = sorted(self.reader.unread.difference(*self.reader.found.values()))
        account.offers = [view for view in VIEWS if view in (self.offers or ())]

    def _records(self) -> Iterator[tuple[Row, int, Record]]:
        """Yield each record, after its first row and the count of its rows."""
        account, grouped = self.account, []
        for row in self.reader.survey(self.split.rows()):
            try:
                record = self.reader.read(row)
            except Drop as reason:
                if not self.request.held_out:  # a row without a prompt is counted once, with training
                    account.rows += 1
                    account.drop(reason, row.where)
                continue
            self.offers = offered(record) if self.offers is None else self.offers & offered(record)
            is_held_out = prompt_hash(record) < self.request.fraction * 2**64
            if is_held_out != self.request.held_out:
                continue
            account.rows += 1
            if len(record.replies) == 1 and self.request.view != "prompts" and _spells_a_list(row, record.replies[0]):
                account.notes[_LIST_AS_TEXT] += 1
            if self.reader.grouped:
                grouped.append((row._replace(values={}), record))
            else:
                yield row, 1, record
        first_rows = {repr(record.prompt): row for row, record in reversed(grouped)}
        counts = Counter(repr(record.prompt) for _, record in grouped)
        for record in group_by_prompt(record for _, record in grouped):
            record.pairs = record.pairs or pairs_by_score(record.scores or [])
            yield first_rows[repr(record.prompt)], counts[repr(record.prompt)], record

    def _encode(self, chunk: list[tuple[Row, int, Record]]) -> list[dict[str, Any]]:
        drafted: list[tuple[Row, int, list[Draft]]] = []
        for row, count, record in chunk:
            try:
                drafted.append((row, count, self._draft(row, record)))
            except Drop as reason:
                self.account.drop(reason, row.where, count)
        examples = iter(self.encoder.encode([draft for _, _, drafts in drafted for draft in drafts]))
        rows = []
        for row, count, drafts in drafted:
            encoded = [(draft, next(examples)) for draft in drafts]
            try:
                finished = [self._finish(row, draft, example) for draft, example in encoded]
            except Drop as reason:
                self.account.drop(reason, row.where, count)
                continue
            rows += [example.to_row() | others for example, others in finished]
            for draft in drafts:
                self.account.forms[draft.form] = self.account.forms.get(draft.form, 0) + 1
            self.account.cut_replies += sum(example.lost_an_end for example, _ in finished)
        return rows

    def _draft(self, row: Row, record: Record) -> list[Draft]:
        notes, style = self.account.notes, self.request.style
        if style and style.form == TRANSCRIPT:
            record = as_messages(record)
        try:
            viewed = apply_view(self.request.view, record, notes, self.encoder.config.max_pairs)
        except BadValue as error:
            columns = excerpt(list(row.values), 200)
            remedy = self.reader.advice(row) or f"Choose another mode. Or: {COLUMN_HELP}"
            raise UserError(f"{row.where}: the row, with the columns {columns}, {error}. {remedy}") from None
        drafter = self.encoder.drafter
        draft = drafter.draft_as_chat if self.source.chat else drafter.draft
        return [one for part in viewed for one in draft(part, notes)]

    def _finish(self, row: Row, draft: Draft, example: Example) -> tuple[Example, dict[str, str]]:
        """The example within the length, and its other columns."""
        if self.request.view != "prompts":
            return self.encoder.fit(draft, example, self.account.notes), {}
        record = draft.given or draft.record
        prompt = record.prompt
        if record.whole and isinstance(prompt, str) and self.request.first_tokens:
            least, most = self.request.first_tokens
            bos = len(self.encoder.bos)
            length = least + prompt_hash(record) % (most - least + 1)
            example.prompt = example.prompt[: bos + length]
            prompt = self.encoder.tokenizer.decode(example.prompt[bos:])
        fields = {name: value for name, value in asdict(record).items() if value or name in _ALWAYS_STORED}
        context = {
            "record": fields | {"prompt": prompt},
            "columns": self.reader.other_columns(row),
        }
        return self.encoder.fit(draft, example), {"context": json.dumps(context, default=str)}

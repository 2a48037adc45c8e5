"""Detects a file's layout, and turns its rows into records."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path

from conf.schema import TASK_LAYOUT, Columns, Votes
from data.errors import BadValue, Drop, Filtered, UserError, excerpt, located
from data.layouts import unread
from data.layouts.advice import guess_map, has_several_answers
from data.layouts.columns import (
    ABSENT,
    ALIASES,
    EXTRA_COLUMN_NAMES,
    LOOSE_LABELS,
    ColumnMap,
    column_override,
    column_paths,
)
from data.layouts.image_rewriter import ImageRewriter
from data.layouts.images import ImageColumns, RowImages
from data.layouts.layouts import BLANK_SCORE, LAYOUTS, Layout, lists_completions, prompt_only, score_key
from data.layouts.prompts import PROMPT_COLUMNS, Cells, prompt_columns
from data.layouts.schema import FileSchema, best_layout, infer_schema
from data.layouts.tasks import with_placeholder
from data.layouts.turns import is_transcript
from data.layouts.values import as_options, as_scores, is_blank, is_rank, score_direction, without_padding
from data.layouts.vote_columns import VoteColumns
from data.layouts.votes import VoteReader, is_tie, score_columns
from data.reading.files import WORKBOOK, file_format
from data.reading.images import ImageSources
from data.reading.rows import Row, UnreadableCell, column_name
from data.records import Record, pairs_by_score

MAX_TURNS = 1000
FIRST_ROWS = 50  # the number of rows that decide a file's layout
OPTIONS = "chat_template_kwargs"
_NESTED = {list, dict}
_NO_MESSAGES = (OPTIONS, "system", "tools", "scores")
COLUMN_HELP = (
    "Use prompt/chosen/rejected, prompt/completion, prompt/completion/label, prompt/response_a/response_b/winner or "
    "messages, or map your own names, as in data.columns.chosen=NAME (docs/data.md lists every layout)."
)


def known_columns(columns: Columns) -> set[str]:
    """The column names by which a table's header line is recognised."""
    names = {name for layout in LAYOUTS.values() for name in layout.columns}
    names.update(*ALIASES.values(), LOOSE_LABELS, EXTRA_COLUMN_NAMES)
    mapped = [actual for actual in asdict(columns).values() if actual and actual != ABSENT]
    return names | {column_name(name) for actual in mapped for name in (actual, actual.partition(".")[0])}


@dataclass
class _ColumnPlan:
    """How to read those rows of a file that have one set of columns."""

    names: dict[str, str]  # the actual name of each standard column
    missing: list[str]  # the required columns that are missing
    prompted: bool  # whether there is a prompt column
    read: list[str] = field(default_factory=list)  # the standard names of the columns that are read
    unread: list[str] = field(default_factory=list)  # the actual names of the other columns
    votes: list[str] = field(default_factory=list)  # unread columns whose votes may exclude the row from SFT
    scores: list[tuple[str, str]] = field(default_factory=list)  # unread columns that score the two sides of a pair
    prompt_parts: dict[str, str] = field(default_factory=dict)  # unread columns that may belong to the prompt


@dataclass
class _File:
    schema: FileSchema
    vote_columns: VoteColumns
    votes: VoteReader
    is_workbook: bool
    plans: dict[tuple[str, ...], _ColumnPlan] = field(default_factory=dict)


class RowReader:
    """Turns a source's rows into records. `view` names what the mode takes from each record.

    The column `hidden` is in no record, whatever its name, and only among the `other_columns`. Without `images`, a row
    that has any is refused.
    """

    def __init__(
        self,
        layout: str | None = None,
        columns: Columns | None = None,
        votes: Votes | None = None,
        view: str = "pairs",
        ties: str = "drop",
        hidden: str | None = None,
        images: ImageSources | None = None,
    ) -> None:
        self._holds_tasks, layout = layout == TASK_LAYOUT, None if layout == TASK_LAYOUT else layout
        if layout is not None and layout not in LAYOUTS:
            raise UserError(f"There is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
        self._fixed, self._votes, self._view = layout, votes or Votes(), view
        self._drops_ties = ties == "drop" and view in ("pairs", "labels")
        self._given = columns or Columns()
        self._columns = ColumnMap(self._given, needs_label=view == "labels", hidden=hidden)
        self.images, self._image_columns = images, ImageColumns(self._given.images)
        self.rewriter = ImageRewriter(self._image_columns, images)
        self._files: dict[str, _File] = {}
        self.found: dict[str, list[str]] = {}  # each layout seen, with the columns that it read
        self.unread: set[str] = set()
        self.notes: Counter[str] = Counter()
        self.has_images = False  # whether any row so far has had one
        self.grouped = False  # whether any file so far has a layout that groups rows by prompt

    def scan(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows that are not blank, looking ahead in each file to find its layout."""
        filled = (row for row in rows if not all(map(is_blank, row.values.values())))
        if self._holds_tasks:
            filled = (
                with_placeholder(row, self._columns.names(tuple(self._columns.flattened(row.values)))) for row in filled
            )
        for _, of_file in groupby(filled, attrgetter("origin")):
            first: list[Row] = []
            deferred = None
            try:
                first.extend(islice(of_file, FIRST_ROWS))
            except UserError as error:
                deferred = error  # raised only after the rows before it have been yielded
            if first:
                self._detect(first)
            yield from first
            if deferred:
                raise deferred
            yield from of_file  # noqa: B031

    def read(self, row: Row) -> Record:
        """The row as a record. Raises Drop for an unusable row, and UserError with the location for a malformed row."""
        file = self._files.get(row.origin) or self._detect([row])
        with located(row.where):
            images = self._without_images(row, reads=True)
            record = self._record(file, images.values)
        if images:
            self.has_images = True
            record, read = images.placed(record), self.found.setdefault(file.schema.layout, [])
            read += [column for column in images.columns if column not in read]
        images.check_blank(record)
        if not isinstance(record.prompt, str):
            turns = len(record.prompt) + max(map(len, record.completions), default=0)
            if turns > MAX_TURNS:
                raise UserError(f"{row.where}: the conversation has {turns:,} turns. Keep at most {MAX_TURNS:,}.")
        return record

    def layout_of(self, row: Row) -> Layout:
        """The layout of a row that has been read."""
        return LAYOUTS[self._files[row.origin].schema.layout]

    def other_columns(self, row: Row) -> Cells:
        """The row's columns other than its prompt, with their original names and values. Inline images are marks."""
        values = self._without_images(row).values
        names = self._columns.names(tuple(values))
        read = prompt_columns({standard: values[actual] for standard, actual in names.items()})[0]
        prompt = names.get(read[0] if read else "text")
        row = self.rewriter.with_marks(row) if self.has_images else row
        others = {name: row.with_nulls.get(name, value) for name, value in row.values.items() if name != prompt}
        return others | {name: None for name, value in others.items() if isinstance(value, UnreadableCell)}

    def _without_images(self, row: Row, *, reads: bool = False) -> RowImages:
        values = self._columns.flattened(row.values)
        if not self.images:
            return RowImages(values)
        return self._image_columns.taken_from(values, partial(self.images.digest, origin=row.origin) if reads else None)

    def advice(self, row: Row) -> str | None:
        """Suggest a column map under which the row would support the view, or else SFT, if one can be guessed."""
        if overrides := self._working_map(row, self._view):
            return f"If this is what they hold, map them: {overrides}"
        may_suit_sft = self._view in ("pairs", "labels") and not has_several_answers(row.values)
        if may_suit_sft and (overrides := self._working_map(row, "targets")):
            return f"If they hold only a completion to imitate, change the mode and map them: mode=sft {overrides}"
        return None

    def _working_map(self, row: Row, view: str) -> str | None:
        """The end of a sentence that gives the overrides of a guessed column map, if the row can be read with it."""
        guess = guess_map(row.values, self._columns.names(tuple(row.values)), view)
        if not (guess := {key: column for key, column in guess.items() if not getattr(self._given, key)}):
            return None
        try:
            with suppress(Filtered):
                record = RowReader(None, replace(self._given, **guess), self._votes, view, images=self.images).read(row)
                is_judged = record.pairs or record.scores is not None or record.label is not None
                if view in ("pairs", "labels") and not is_judged:
                    return None
                if view != self._view and not record.completions:
                    return None
        except (Drop, UserError):
            return None
        overrides = " ".join(column_override(*named) for named in guess.items())
        return f"{overrides}. {score_direction(guess['scores'])}" if "scores" in guess else f"{overrides}."

    def _record(self, file: _File, values: Cells) -> Record:
        plan = file.plans.get(tuple(values)) or self._plan(file, values)
        cells = file.schema.blanks | {standard: values[actual] for standard, actual in plan.names.items()}
        layout, to_sample = LAYOUTS[file.schema.layout], self._view == "prompts"
        if plan.missing and not (plan.prompted and to_sample):
            raise Drop(f"no {' or '.join(plan.missing)} column")
        others = {column: values[column] for column in plan.unread}
        if others and not self._given.images:
            unread.check_no_media(others)
        try:
            record = prompt_only(without_padding(cells)) if plan.missing else self._by_layout(file, plan, cells, others)
        except BadValue:
            if not (to_sample and plan.prompted):
                raise
            # The malformed columns are only inputs for a reward. An error in the prompt itself is raised again.
            if isinstance(cells.get("prompt"), list):
                cells = {name: cell for name, cell in cells.items() if name not in PROMPT_COLUMNS[1:]}
            record = prompt_only(without_padding(cells))
        if plan.prompt_parts:
            unread.check_prompt_is_complete(record.prompt, plan.prompt_parts, plan.names, values)
        if record.scores and not to_sample and any(map(math.isnan, record.scores)):
            if not (kept := [at for at, score in enumerate(record.scores) if not math.isnan(score)]):
                raise Filtered(BLANK_SCORE)
            self.notes["replies left out of a list for a blank score"] += len(record.scores) - len(kept)
            record.completions = [record.completions[at] for at in kept]
            record.scores = [record.scores[at] for at in kept]
            record.pairs = pairs_by_score(record.scores)
        if OPTIONS in cells:
            record.options = as_options(cells[OPTIONS])
        if (layout.templated or (file.is_workbook and plan.prompted)) and isinstance(record.prompt, str):
            record.adaptable = not record.whole
        return record

    def _by_layout(self, file: _File, plan: _ColumnPlan, cells: Cells, others: Cells) -> Record:
        """The record of a row that has all the columns of its file's layout."""
        layout, cells = file.schema.layout, cells.copy()
        chosen = cells.get("chosen")
        if file.schema.prompted and not plan.prompted and isinstance(chosen, str) and not is_transcript(chosen):
            raise Drop("no prompt column")  # the completions would be split at a shared first word
        if layout == "pair" and not plan.prompted and "prompt" not in self._columns.absent:
            unread.check_no_prompt(chosen, others)
        if file.is_workbook:
            _check_readable(cells[name] for name in plan.read)
        if listed := _list_column(layout, cells):
            needs_scores = "scores" not in cells and "scores" not in self._columns.absent
            if needs_scores and file.schema.scored and self._view != "prompts" and not score_key(cells[listed]):
                raise Filtered(BLANK_SCORE)  # without scores, the list would be read as best first
            unread.check_completions(plan.names[listed], cells[listed], others, needs_scores)
            if "scores" in cells and is_rank(plan.names["scores"]):
                cells["scores"] = [-rank for rank in as_scores(cells["scores"])]
        self._read_vote(file, plan, cells, others)
        if not _NESTED.isdisjoint(map(type, cells.values())):
            for name in plan.read:
                if name not in _NO_MESSAGES and layout != "se":
                    keys = (plan.names[name] + key for key in unread.unread_inside(name, cells[name]))
                    self.unread.update(key for key in keys if key.replace("[]", "") not in plan.names.values())
            cells = without_padding(cells)
        return LAYOUTS[layout].read(cells)

    def _read_vote(self, file: _File, plan: _ColumnPlan, cells: Cells, others: Cells) -> None:
        """Replace the label or vote in `cells` by its meaning. A prompt for sampling is kept whatever its vote."""
        if plan.scores and is_tie(others, plan.scores):
            raise Filtered("tie")
        try:
            if "label" in plan.read or "label" in file.schema.blanks:
                cells["label"] = file.votes.label(cells["label"], plan.names.get("label", "label"))
            elif file.schema.layout == "comparison":
                cells["winner"] = file.votes.winner(cells)
            elif plan.votes:
                votes = file.vote_columns.votes({column: others[column] for column in plan.votes})
                cells |= {"label": False} if file.votes.is_against(votes) else {}
        except Filtered:
            if self._view != "prompts":
                raise
            cells |= {"label": True, "winner": 0}

    def _detect(self, rows: list[Row]) -> _File:
        """Choose the layout that most of a file's first rows have, and remember it."""
        flattened = [self._without_images(row).values for row in rows]
        found: dict[str, list[tuple[dict[str, str], Cells]]] = {}
        for row, values in zip(rows, flattened, strict=True):
            with located(row.where):
                names = self._columns.names(tuple(values))
                cells = {standard: values[actual] for standard, actual in names.items()}
                name = self._fixed or best_layout(cells, self._columns, self._view)
                if name and not LAYOUTS[name].missing_columns(cells):
                    found.setdefault(name, []).append((names, cells))
        with located(rows[0].where):
            self._columns.check_mapped([self._columns.flattened(row.values) for row in rows])
            if not found:
                wanted = f"the layout {self._fixed}" if self._fixed else "a known layout"
                columns = excerpt(column_paths(flattened[0]), 200)
                raise BadValue(f"the columns {columns} do not fit {wanted}. {self.advice(rows[0]) or COLUMN_HELP}")
            name = max(filter(found.get, LAYOUTS), key=lambda name: (len(found[name]), LAYOUTS[name].paired))
            names, first_rows = found[name][0][0], [cells for _, cells in found[name]]
            votes = VoteReader(self._votes, self.notes)
            if name == "comparison":
                votes.learn_sides(names, first_rows, mapped="preference" in self._columns.mapped)
                if self._view != "prompts":
                    votes.check_sign(names, first_rows)
        is_workbook = file_format(Path(rows[0].origin)) == WORKBOOK
        vote_columns = VoteColumns(flattened if self._view == "targets" else [])
        file = _File(infer_schema(name, first_rows, self._columns, self._view), vote_columns, votes, is_workbook)
        self.grouped |= LAYOUTS[name].grouped
        self._files[rows[0].origin] = file
        return file

    def _plan(self, file: _File, values: Cells) -> _ColumnPlan:
        """Decide how to read rows with these columns, and record which columns are read and which are not."""
        names, name = self._columns.names(tuple(values)), file.schema.layout
        layout, settled = LAYOUTS[name], {*self._columns.absent, *self._columns.mapped}
        prompted = not names.keys().isdisjoint(PROMPT_COLUMNS)
        plan = _ColumnPlan(names, layout.missing_columns(names), prompted, unread=list(values))
        if file.schema.before_input and names.keys() & PROMPT_COLUMNS == {"input"}:
            plan.missing, plan.prompted = [*plan.missing, file.schema.before_input], False
        if not plan.missing:
            cells = {standard: values[actual] for standard, actual in names.items()}
            if file.is_workbook:
                _check_readable(cells[name] for name in layout.needs)
            read = layout.columns_read(cells) | {OPTIONS}
            plan.read = [standard for standard in names if standard in read]
            used = [names[standard] for standard in plan.read]
            plan.unread = [column for column in values if column not in used]
            if self._view == "targets" and "label" in layout.columns and "label" not in {*names, *settled}:
                plan.votes = [column for column in plan.unread if file.vote_columns.may_hold(column, values[column])]
            if self._drops_ties and layout.paired:
                plan.scores = score_columns(plan.unread, names)
            if self._view == "prompts":  # a context column may be meant for the reward
                settled.add("prompt")
            if "system" in layout.columns:
                plan.prompt_parts = unread.prompt_parts(plan.unread, settled)
            used += [*filter(file.vote_columns.is_read, plan.votes), *chain.from_iterable(plan.scores)]
            self.found[name] = list(dict.fromkeys(self.found.get(name, []) + used))
            self.unread.update(
                column for column in plan.unread if not any(f"{own}.".startswith(f"{column}.") for own in used)
            )
        file.plans[tuple(values)] = plan
        return plan


def _list_column(layout: str, cells: Cells) -> str | None:
    """The standard column that holds the row's list of completions, if there is one."""
    if layout == "completion":
        return "completion" if lists_completions(cells["completion"]) else None
    return {"ranked": "responses", "nectar": "answers"}.get(layout)


def _check_readable(cells: Iterable[object]) -> None:
    for cell in cells:
        if isinstance(cell, UnreadableCell):
            raise BadValue(cell.message)

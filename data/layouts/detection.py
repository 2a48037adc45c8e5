"""Which layout a file has, and its rows as records."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path

from conf.schema import Columns, Votes
from data.errors import BadValue, Drop, Filtered, UserError, excerpt, located
from data.layouts import unread
from data.layouts.advice import guess_map
from data.layouts.columns import ABSENT, ALIASES, KNOWN_BESIDE, LOOSE_LABELS, ColumnMap, column_paths, setting
from data.layouts.layouts import BLANK_SCORE, LAYOUTS, lists_replies, prompt_only, score_key
from data.layouts.prompts import PROMPT_COLUMNS, Cells, prompt_columns
from data.layouts.survey import Survey, best_layout, survey_of
from data.layouts.turns import is_transcript
from data.layouts.values import as_options, as_scores, direction, is_blank, is_rank, without_padding
from data.layouts.vote_columns import VoteColumns
from data.layouts.votes import VoteReader, is_tie, score_columns
from data.reading.files import WORKBOOK, file_format
from data.reading.rows import Row, Unreadable, column_name
from data.records import Record, pairs_by_score

MAX_TURNS = 1000
FIRST_ROWS = 50  # so many rows decide a file's layout
OPTIONS = "chat_template_kwargs"
_NESTED = {list, dict}
_NO_MESSAGES = (OPTIONS, "system", "tools", "scores")
COLUMN_HELP = (
    "Use prompt/chosen/rejected, prompt/completion, prompt/completion/label, prompt/response_a/response_b/winner or "
    "messages, or map your own names, as in data.columns.chosen=NAME (docs/data.md lists every layout)."
)


def known_columns(columns: Columns) -> set[str]:
    """Every name that marks a line of a table as its header."""
    names = {name for layout in LAYOUTS.values() for name in layout.columns}
    names.update(*ALIASES.values(), LOOSE_LABELS, KNOWN_BESIDE)
    mapped = [theirs for theirs in asdict(columns).values() if theirs and theirs != ABSENT]
    return names | {column_name(name) for theirs in mapped for name in (theirs, theirs.partition(".")[0])}


@dataclass
class _Form:
    """How the rows of one file that have the same columns are read."""

    names: dict[str, str]  # the row's own name for each standard one
    lacking: list[str]  # of the columns that the file's layout needs
    prompted: bool  # whether a prompt column is among them
    read: list[str] = field(default_factory=list)  # standard names
    unread: list[str] = field(default_factory=list)  # the row's own
    votes: list[str] = field(default_factory=list)  # the row's own that may rule its reply out of SFT
    scores: list[tuple[str, str]] = field(default_factory=list)  # the row's own that score a pair's two sides
    prompt_parts: dict[str, str] = field(default_factory=dict)  # the unread ones that may belong to the prompt


@dataclass
class _File:
    survey: Survey
    vote_columns: VoteColumns
    votes: VoteReader
    is_workbook: bool
    forms: dict[tuple[str, ...], _Form] = field(default_factory=dict)


class RowReader:
    """Turns a source's rows into records. `view` is what the mode takes from them."""

    def __init__(
        self,
        layout: str | None = None,
        columns: Columns | None = None,
        votes: Votes | None = None,
        view: str = "pairs",
        ties: str = "drop",
    ) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise UserError(f"There is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
        self._fixed, self._votes, self._view = layout, votes or Votes(), view
        self._drops_ties = ties == "drop" and view in ("pairs", "labels")
        self._given = columns or Columns()
        self._columns = ColumnMap(self._given, needs_label=view == "labels")
        self._files: dict[str, _File] = {}
        self.found: dict[str, list[str]] = {}  # each layout seen, with the columns that it read
        self.unread: set[str] = set()
        self.notes: Counter[str] = Counter()
        self.grouped = False  # whether a file so far has a layout in which rows that share a prompt form one example

    def survey(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows that are not blank, looking ahead in each file to find its layout."""
        filled = (row for row in rows if not all(map(is_blank, row.values.values())))
        for _, of_file in groupby(filled, attrgetter("origin")):
            first: list[Row] = []
            fault = None
            try:
                first.extend(islice(of_file, FIRST_ROWS))
            except UserError as error:
                fault = error  # it counts only once reading gets there
            if first:
                self._detect(first)
            yield from first
            if fault:
                raise fault
            yield from of_file  # noqa: B031

    def read(self, row: Row) -> Record:
        """The row as a record. Raises Drop for an unusable row, and UserError, with the place, for a malformed one."""
        file = self._files.get(row.origin) or self._detect([row])
        with located(row.where):
            record = self._record(file, self._columns.opened(row.values))
        if not isinstance(record.prompt, str):
            turns = len(record.prompt) + max(map(len, record.replies), default=0)
            if turns > MAX_TURNS:
                raise UserError(f"{row.where}: the conversation has {turns:,} turns. Keep at most {MAX_TURNS:,}.")
        return record

    def other_columns(self, row: Row) -> Cells:
        """The row without its prompt, as the file has it."""
        values = self._columns.opened(row.values)
        names = self._columns.names(tuple(values))
        read = prompt_columns({ours: values[theirs] for ours, theirs in names.items()})[0]
        prompt = names.get(read[0] if read else "text")
        others = {name: row.with_nulls.get(name, value) for name, value in row.values.items() if name != prompt}
        return others | {name: None for name, value in others.items() if isinstance(value, Unreadable)}

    def advice(self, row: Row) -> str | None:
        """The column map with which a row that cannot serve the view would, if one can be guessed."""
        guess = guess_map(row.values, self._columns.names(tuple(row.values)), self._view)
        if not (guess := {ours: theirs for ours, theirs in guess.items() if not getattr(self._given, ours)}):
            return None
        try:
            with suppress(Filtered):
                record = RowReader(None, replace(self._given, **guess), self._votes, self._view).read(row)
                is_judged = record.pairs or record.scores is not None or record.label is not None
                if self._view in ("pairs", "labels") and not is_judged:
                    return None
        except (Drop, UserError):
            return None
        advice = f"If this is what they hold, map them: {' '.join(setting(*named) for named in guess.items())}."
        return f"{advice} {direction(guess['scores'])}" if "scores" in guess else advice

    def _record(self, file: _File, values: Cells) -> Record:
        form = file.forms.get(tuple(values)) or self._form(file, values)
        cells = file.survey.blanks | {ours: values[theirs] for ours, theirs in form.names.items()}
        layout, to_sample = LAYOUTS[file.survey.layout], self._view == "prompts"
        if form.lacking and not (form.prompted and to_sample):
            raise Drop(f"no {' or '.join(form.lacking)} column")
        others = {column: values[column] for column in form.unread}
        if others and "images" not in self._columns.absent:
            unread.check_no_media(others, form.names.get("images"))
        try:
            record = prompt_only(without_padding(cells)) if form.lacking else self._whole(file, form, cells, others)
        except BadValue:
            if not (to_sample and form.prompted):
                raise
            # What looked like replies or votes are columns for a reward. A fault in the prompt is raised again.
            if isinstance(cells.get("prompt"), list):
                cells = {name: cell for name, cell in cells.items() if name not in PROMPT_COLUMNS[1:]}
            record = prompt_only(without_padding(cells))
        if form.prompt_parts:
            unread.check_prompt_is_whole(record.prompt, form.prompt_parts, form.names, values)
        if record.scores and not to_sample and any(map(math.isnan, record.scores)):
            if not (kept := [at for at, score in enumerate(record.scores) if not math.isnan(score)]):
                raise Filtered(BLANK_SCORE)
            self.notes["replies left out of a list for a blank score"] += len(record.scores) - len(kept)
            record.replies, record.scores = [record.replies[at] for at in kept], [record.scores[at] for at in kept]
            record.pairs = pairs_by_score(record.scores)
        if OPTIONS in cells:
            record.options = as_options(cells[OPTIONS])
        if (layout.templated or (file.is_workbook and form.prompted)) and isinstance(record.prompt, str):
            record.adaptable = not record.whole
        return record

    def _whole(self, file: _File, form: _Form, cells: Cells, others: Cells) -> Record:
        """The record of a row that has all the columns of its file's layout."""
        layout, cells = file.survey.layout, cells.copy()
        chosen = cells.get("chosen")
        if file.survey.prompted and not form.prompted and isinstance(chosen, str) and not is_transcript(chosen):
            raise Drop("no prompt column")  # the replies would be split at a shared first word
        if layout == "pair" and not form.prompted and "prompt" not in self._columns.absent:
            unread.check_no_prompt(chosen, others)
        if file.is_workbook:
            _check_readable(cells[name] for name in form.read)
        if listed := _list_column(layout, cells):
            needs_scores = "scores" not in cells and "scores" not in self._columns.absent
            if needs_scores and file.survey.scored and self._view != "prompts" and not score_key(cells[listed]):
                raise Filtered(BLANK_SCORE)  # the list would be taken as best first
            unread.check_replies(form.names[listed], cells[listed], others, needs_scores)
            if "scores" in cells and is_rank(form.names["scores"]):
                cells["scores"] = [-rank for rank in as_scores(cells["scores"])]
        self._read_vote(file, form, cells, others)
        if not _NESTED.isdisjoint(map(type, cells.values())):
            for name in form.read:
                if name not in _NO_MESSAGES and layout != "se":
                    keys = (form.names[name] + key for key in unread.unread_inside(name, cells[name]))
                    self.unread.update(key for key in keys if key.replace("[]", "") not in form.names.values())
            cells = without_padding(cells)
        return LAYOUTS[layout].read(cells)

    def _read_vote(self, file: _File, form: _Form, cells: Cells, others: Cells) -> None:
        """Put the meaning of the row's label or vote in its place. A prompt to sample from needs neither."""
        if form.scores and is_tie(others, form.scores):
            raise Filtered("tie")
        try:
            if "label" in form.read or "label" in file.survey.blanks:
                cells["label"] = file.votes.label(cells["label"], form.names.get("label", "label"))
            elif file.survey.layout == "comparison":
                cells["winner"] = file.votes.winner(cells)
            elif form.votes:
                votes = file.vote_columns.votes({column: others[column] for column in form.votes})
                cells |= {"label": False} if file.votes.is_against(votes) else {}
        except Filtered:
            if self._view != "prompts":
                raise
            cells |= {"label": True, "winner": 0}

    def _detect(self, rows: list[Row]) -> _File:
        """Choose the layout that most of a file's first rows have, and remember it."""
        opened = [self._columns.opened(row.values) for row in rows]
        found: dict[str, list[tuple[dict[str, str], Cells]]] = {}
        for row, values in zip(rows, opened, strict=True):
            with located(row.where):
                names = self._columns.names(tuple(values))
                cells = {ours: values[theirs] for ours, theirs in names.items()}
                name = self._fixed or best_layout(cells, self._columns, self._view)
                if name and not LAYOUTS[name].lacking(cells):
                    found.setdefault(name, []).append((names, cells))
        with located(rows[0].where):
            self._columns.check_mapped(opened)
            if not found:
                wanted = f"the layout {self._fixed}" if self._fixed else "a known layout"
                columns = excerpt(column_paths(opened[0]), 200)
                raise BadValue(f"the columns {columns} do not fit {wanted}. {self.advice(rows[0]) or COLUMN_HELP}")
            name = max(filter(found.get, LAYOUTS), key=lambda name: (len(found[name]), LAYOUTS[name].paired))
            names, first_rows = found[name][0][0], [cells for _, cells in found[name]]
            votes = VoteReader(self._votes, self.notes)
            if name == "comparison":
                votes.learn_sides(names, first_rows, mapped="preference" in self._columns.mapped)
                if self._view != "prompts":
                    votes.check_sign(names, first_rows)
        is_workbook = file_format(Path(rows[0].origin)) == WORKBOOK
        vote_columns = VoteColumns(opened if self._view == "targets" else [])
        file = _File(survey_of(name, first_rows, self._columns, self._view), vote_columns, votes, is_workbook)
        self.grouped |= LAYOUTS[name].grouped
        self._files[rows[0].origin] = file
        return file

    def _form(self, file: _File, values: Cells) -> _Form:
        """Work out how a row with these columns is read, and note the columns that are and are not."""
        names, name = self._columns.names(tuple(values)), file.survey.layout
        layout, settled = LAYOUTS[name], {*self._columns.absent, *self._columns.mapped}
        form = _Form(names, layout.lacking(names), not names.keys().isdisjoint(PROMPT_COLUMNS), unread=list(values))
        if file.survey.before_input and names.keys() & PROMPT_COLUMNS == {"input"}:
            form.lacking, form.prompted = [*form.lacking, file.survey.before_input], False
        if not form.lacking:
            cells = {ours: values[theirs] for ours, theirs in names.items()}
            if file.is_workbook:
                _check_readable(cells[name] for name in layout.needs)
            read = layout.columns_read(cells) | {OPTIONS}
            form.read = [ours for ours in names if ours in read]
            used = [names[ours] for ours in form.read]
            form.unread = [column for column in values if column not in used]
            if self._view == "targets" and "label" in layout.columns and "label" not in {*names, *settled}:
                form.votes = [column for column in form.unread if file.vote_columns.may_hold(column, values[column])]
            if self._drops_ties and layout.paired:
                form.scores = score_columns(form.unread, names)
            if self._view == "prompts":  # material beside a prompt to sample from may be for the reward
                settled.add("prompt")
            if "system" in layout.columns:
                form.prompt_parts = unread.prompt_parts(form.unread, settled)
            used += [*filter(file.vote_columns.is_read, form.votes), *chain.from_iterable(form.scores)]
            self.found[name] = list(dict.fromkeys(self.found.get(name, []) + used))
            self.unread.update(
                column for column in form.unread if not any(f"{own}.".startswith(f"{column}.") for own in used)
            )
        file.forms[tuple(values)] = form
        return form


def _list_column(layout: str, cells: Cells) -> str | None:
    """The standard column in which the row lists its replies, if it does."""
    if layout == "completion":
        return "completion" if lists_replies(cells["completion"]) else None
    return {"ranked": "responses", "nectar": "answers"}.get(layout)


def _check_readable(cells: Iterable[object]) -> None:
    for cell in cells:
        if isinstance(cell, Unreadable):
            raise BadValue(cell.fault)

"""Which layout a file has, and which of its columns are the standard ones."""

from dataclasses import asdict

from conf.schema import Columns
from data.errors import BadValue, UserError, excerpt
from data.files import Row, column_name
from data.layouts import LAYOUTS, PROMPT_COLUMNS, Cells
from data.records import Record

MAX_TURNS = 1000
# Other names of the standard columns, tried in this order when the standard one is absent.
_ALIASES = {
    "input": ("query",),
    "completion": ("output", "response", "answer"),
    "label": ("tag", "kto_tag"),
    "messages": ("conversations", "conversation"),
    "responses": ("completions", "replies"),
    "scores": ("rewards",),
}
COLUMN_HELP = (
    "Use prompt/chosen/rejected, prompt/completion, prompt/completion/label or messages, "
    "or map your own names, as in data.columns.chosen=NAME (docs/data.md lists every layout)."
)


def known_columns(columns: Columns) -> set[str]:
    """Every name that marks a line of a table as its header."""
    names = {name for layout in LAYOUTS.values() for name in (*layout.needs, *layout.optional)}
    names.update(alias for aliases in _ALIASES.values() for alias in aliases)
    return names | {column_name(theirs) for theirs in asdict(columns).values() if theirs}


class RowReader:
    """Turns a source's rows into records, detecting the layout from each file's first row."""

    def __init__(self, layout: str | None = None, columns: Columns | None = None) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise UserError(f"There is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
        self._fixed = layout
        self._mapped = {ours: theirs for ours, theirs in asdict(columns or Columns()).items() if theirs}
        self._names: dict[tuple[str, ...], dict[str, str]] = {}
        self._by_file: dict[str, str] = {}
        self._prompted: dict[str, bool] = {}  # whether each file's first row has a prompt column
        self.found: dict[str, list[str]] = {}  # each layout seen, with the columns that it read
        self.unread: set[str] = set()

    @property
    def grouped(self) -> bool:
        return any(LAYOUTS[name].grouped for name in self.found)

    def read(self, row: Row) -> Record:
        """Raises Drop for an unusable row, and UserError, with the place, for a malformed one."""
        try:
            names = self._standard_names(tuple(row.values))
            cells = {ours: row.values[theirs] for ours, theirs in names.items()}
            name = self._by_file.get(row.origin) or self._detect(row, names)
            prompted = not cells.keys().isdisjoint(PROMPT_COLUMNS)
            # Without its prompt column, a pair of plain replies would be split at a shared first word.
            lost = self._prompted.setdefault(row.origin, prompted) and not prompted
            if not LAYOUTS[name].fits(cells) or (lost and isinstance(cells.get("chosen"), str)):
                raise BadValue(
                    f"the row has the columns {excerpt(list(row.values), 200)}, but the file's layout "
                    f"reads {', '.join(self.found[name])}. Give every row the same columns."
                )
            record = LAYOUTS[name].read(cells)
            if not isinstance(record.prompt, str):
                turns = len(record.prompt) + max(map(len, record.replies), default=0)
                if turns > MAX_TURNS:
                    raise BadValue(f"the conversation has {turns:,} turns. Keep at most {MAX_TURNS:,}.")
            return record
        except BadValue as error:
            raise UserError(f"{row.where}: {error}") from None

    def other_columns(self, row: Row) -> Cells:
        """The row without its prompt."""
        names = self._standard_names(tuple(row.values))
        prompt = next((names[name] for name in (*PROMPT_COLUMNS, "text") if name in names), None)
        return {name: value for name, value in row.values.items() if name != prompt}

    def _standard_names(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Maps each standard name to the row's own."""
        if columns not in self._names:
            names = {column_name(name): name for name in columns}
            if len(names) < len(columns):
                raise BadValue(f"two of the columns {excerpt(columns, 200)} have one name. Rename one.")
            for ours, theirs in self._mapped.items():
                if column_name(theirs) not in names:
                    raise BadValue(
                        f"there is no column {theirs!r} among {excerpt(columns, 200)}. "
                        f"Correct columns.{ours}."
                    )
            mapped = {ours: names[column_name(theirs)] for ours, theirs in self._mapped.items()}
            names = {ours: name for ours, name in names.items() if name not in mapped.values()} | mapped
            for ours, aliases in _ALIASES.items():
                if ours not in names and (alias := next((a for a in aliases if a in names), None)):
                    names[ours] = names.pop(alias)
            self._names[columns] = names
        return self._names[columns]

    def _detect(self, row: Row, names: dict[str, str]) -> str:
        # A layout that reads the columns which the user mapped comes before one that does not.
        def misses(name: str) -> int:
            return len(self._mapped.keys() - {*LAYOUTS[name].needs, *LAYOUTS[name].optional})

        fitting = [name for name in ([self._fixed] if self._fixed else LAYOUTS) if LAYOUTS[name].fits(names)]
        if not fitting:
            wanted = f"the layout {self._fixed}" if self._fixed else "a known layout"
            raise BadValue(f"the columns {excerpt(list(row.values), 200)} do not fit {wanted}. {COLUMN_HELP}")
        name = self._by_file[row.origin] = min(fitting, key=misses)
        used = [
            theirs for ours, theirs in names.items() if ours in LAYOUTS[name].needs + LAYOUTS[name].optional
        ]
        self.found.setdefault(name, used)
        self.unread.update(set(row.values) - set(used))
        return name

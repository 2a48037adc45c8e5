"""Infers from a file's first rows its layout, and the columns that all of its rows should have."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from data.errors import BadValue, Drop
from data.layouts.columns import ColumnMap
from data.layouts.layouts import LAYOUTS, score_key
from data.layouts.messages import as_conversation
from data.layouts.prompts import CONTEXT_COLUMNS, PROMPT_COLUMNS, Cells, prompt_columns


@dataclass
class FileSchema:
    layout: str
    prompted: bool  # whether the rows have a prompt column
    blanks: Cells  # the columns that count as empty in a row that lacks them
    scored: bool  # whether the lists of completions have scores
    before_input: str | None  # the column that `input` is appended to, if most rows have both


def best_layout(cells: Cells, columns: ColumnMap, view: str) -> str | None:
    """Among the layouts that fit a row, the one that reads most of the user's column map and suits the mode."""
    needs_pair = view == "pairs" or (view == "labels" and "label" not in cells)
    needs_pair |= view == "targets" and (_lacks_completion(cells) or _is_rated(cells))

    def fits(name: str) -> bool:
        with suppress(BadValue):  # the error is reported when the row is read
            return not LAYOUTS[name].missing_columns(cells) and (LAYOUTS[name].matches or bool)(cells)
        return False

    def penalty(name: str) -> tuple[int, bool]:
        layout = LAYOUTS[name]
        return len(columns.mapped.keys() - set(layout.columns)), needs_pair and not layout.paired

    return min(filter(fits, LAYOUTS), key=penalty, default=None)


def infer_schema(layout: str, first_rows: list[Cells], columns: ColumnMap, view: str) -> FileSchema:
    def is_usual(*names: str) -> bool:
        return 2 * sum(not cells.keys().isdisjoint(names) for cells in first_rows) >= len(first_rows)

    blanks = dict.fromkeys(column for column in CONTEXT_COLUMNS if column in first_rows[0] or is_usual(column))
    labelled = any("label" in row for row in first_rows) if view == "labels" else is_usual("label")
    if labelled and "label" in LAYOUTS[layout].columns:
        blanks["label"] = None
    starts = Counter(read[0] for read, _ in map(prompt_columns, first_rows) if len(read) == 2)
    before_input = next((column for column, count in starts.items() if 2 * count >= len(first_rows)), None)
    scored_inside = 2 * sum(bool(score_key(cells.get("responses"))) for cells in first_rows) >= len(first_rows)
    scored = layout == "nectar" or scored_inside or is_usual("scores") or "scores" in columns.mapped
    return FileSchema(layout, is_usual(*PROMPT_COLUMNS), blanks, scored, before_input)


def _lacks_completion(cells: Cells) -> bool:
    """Whether the row's conversation lacks a final assistant turn, which other columns may hold."""
    with suppress(BadValue):
        turns = as_conversation(cells.get("messages"))
        return "completion" not in cells and bool(turns) and turns[-1]["role"] != "assistant"
    return False


def _is_rated(cells: Cells) -> bool:
    """Whether the row is one of a prompt's rated completions, of which SFT takes only the best."""
    if "label" in cells or LAYOUTS["rated"].missing_columns(cells):
        return False
    with suppress(BadValue, Drop):
        return bool(LAYOUTS["rated"].read(cells))
    return False

"""Carries a row's other columns into a new row, under names that do not change how the new row is read."""

from collections.abc import Collection

from conf.schema import Columns
from data.layouts.detection import OPTIONS, known_columns
from data.layouts.images import holds_images
from data.layouts.prompts import Cells
from data.layouts.unread import prompt_parts
from data.layouts.values import CARRIED
from data.layouts.vote_columns import VoteColumns
from data.layouts.votes import score_columns
from data.reading.rows import column_name

# A column `completion`, or a pair, takes precedence over these. A reward often needs one of them.
_HARMLESS = {"answer", "output", "response", "text"}
_READ = (known_columns(Columns()) | {OPTIONS}) - _HARMLESS


def carried(columns: Cells, own: Collection[str]) -> Cells:
    """The columns, with `CARRIED` before those that would be read, or whose names are among the new row's `own`."""
    votes, pair = VoteColumns([columns]), {"chosen": "chosen", "rejected": "rejected"}
    read = {*prompt_parts(columns, ()), *(name for both in score_columns(list(columns), pair) for name in both)}
    result = {}
    for name, value in columns.items():
        is_read = column_name(name) in _READ or name in read or votes.is_read(name) or holds_images(name, value)
        if is_read or column_name(name) in own:
            name = CARRIED + name
            while name in columns:
                name = CARRIED + name
        result[name] = value
    return result

"""What became of a split's rows, and whether too many of them are unusable."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema import Data
from data.errors import Drop, Filtered, UserError, excerpt, first_line
from data.reading.sources import Split

# So many rows must be read before they speak for the whole source: its first rows, or a random sample.
_FIRST_ROWS, _SAMPLE = 1000, 100
_NAME_THE_PROMPT = "If a column holds the prompt, name it: data.columns.prompt=NAME."
_REMEDIES = {
    "control token in the text": "If they are meant, set data.control_tokens=keep.",
    "the prompt fills data.max_length": "Raise data.max_length.",
    "identical replies once cut": "Raise data.max_length.",
    "rejected by the chat template": "Try data.template=chatml.",
    "identical replies in tokens": "The template may leave out what tells them apart, such as their thoughts.",
    "no trained token is left once cut": "Raise data.max_length.",
    "a rendered prompt among other turns": (
        "It would get a second template. Give the bare question as the user's turn, or the whole rendered text alone "
        "as the prompt. If a system column is all that stands beside it, data.columns.system=none leaves that out."
    ),
    "no shared prompt": _NAME_THE_PROMPT,
    "no prompt column": _NAME_THE_PROMPT,
}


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
    revision: str | None = None  # the commit of a hub dataset
    stopped_early: bool = False  # by a limit on the examples
    digest: str = ""  # of the examples
    tokens: int = 0  # before the length rule
    lost_tokens: int = 0  # to that rule
    seed: int | None = None  # by which a limit samples the examples. None: it takes the first.
    extension: str = ""  # that the chat template needs to render them, as `Extension.dumps` writes it

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Account":
        return replace(cls(**stored), dropped=Counter(stored["dropped"]), notes=Counter(stored["notes"]))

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


def check_losses(parts: list[Account], split: Split, config: Data) -> None:
    """Stop if too much of a split is unusable. Its parts, the training part first, are judged together."""
    whole = Account()
    for part in parts:
        whole.rows += part.rows
        whole.by_design += part.by_design
        whole.dropped += Counter({why: rows for why, rows in part.dropped.items() if why not in part.filtered})
        whole.first_dropped = part.first_dropped | whole.first_dropped
    lost, judged = whole.dropped.total(), whole.rows - whole.by_design
    allowed = config.max_dropped * judged
    if parts and parts[0].stopped_early and whole.rows < _FIRST_ROWS:
        if parts[0].seed is None or whole.rows < _SAMPLE:
            return
        allowed += 2 * math.sqrt(allowed)  # two standard deviations, so that the seed seldom decides
    # One row is over 5% of a tiny file, and yet says nothing of the others.
    is_tolerated = lost == 1 < judged and config.max_dropped == Data.max_dropped
    if lost > allowed and not is_tolerated:
        allowing = f" To go on with the rest, set data.max_dropped={(100 * lost // judged + 1) / 100:g}."
        remedy = _REMEDIES.get(whole.dropped.most_common(1)[0][0], "Check the rows and their columns.")
        unread = sorted({column for part in parts for column in part.unread_columns})
        raise UserError(
            f"{split.origin}: {lost:,} of {whole.rows:,} rows are unusable: {whole.losses()}.\n"
            + (f"Columns that are not read: {excerpt(unread, 200)}.\n" if unread else "")
            + remedy
            + (allowing if lost < judged else "")
        )

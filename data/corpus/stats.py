"""Statistics of a prepared split, and the check that not too many of its rows were dropped."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema import Data
from data.errors import Drop, Filtered, UserError, excerpt, first_line
from data.examples import Example
from data.image_store import MISSING
from data.images import UNEVEN
from data.pictures import BROKEN, MAX_PIXELS, OVERSIZED
from data.reading.images import NOT_FETCHED, UNREACHABLE
from data.reading.sources import DatasetSplit

# The rows needed to judge a whole source, if they are its first rows and if they are a random sample.
_FIRST_ROWS, _SAMPLE = 1000, 100
_NAME_THE_PROMPT = "If a column holds the prompt, name it: data.columns.prompt=NAME."
_REMEDIES = {
    "control token in the text": "If they are meant, set data.control_tokens=keep.",
    "the prompt fills data.max_length": "Raise data.max_length, or shrink any images with data.processor_options.",
    "identical replies once cut": "Raise data.max_length.",
    "rejected by the chat template": "Try data.template=chatml.",
    "identical replies in tokens": "The template may leave out what tells them apart, such as their reasoning.",
    "no trained token is left once cut": "Raise data.max_length.",
    "a rendered prompt among other turns": (
        "It would get a second template. Give the bare question as the user's turn, or the whole rendered text alone "
        "as the prompt. If the only other turn comes from a system column, set data.columns.system=none."
    ),
    "no shared prompt": _NAME_THE_PROMPT,
    "no prompt column": _NAME_THE_PROMPT,
    MISSING: (
        "A path is relative to the data file, or else to the working folder. If another column holds the images, or "
        "the text needs none, set data.columns.images to its name or to none."
    ),
    BROKEN: "Save those images again, as PNG or JPEG.",
    OVERSIZED: f"Shrink those images to under {MAX_PIXELS:,} pixels.",
    NOT_FETCHED: "To download the images at those addresses, set data.fetch_images=true.",
    UNREACHABLE: "Check the addresses and the network.",
    UNEVEN: "Give a row one <image> or one part of the type `image` for each of its images, or none at all.",
}


@dataclass
class SplitStats:
    """What happened to a split's rows. The token cache stores these fields by name."""

    rows: int = 0
    examples: int = 0
    cut_replies: int = 0  # examples with a truncated completion
    dropped: Counter[str] = field(default_factory=Counter)  # the number of dropped rows for each reason
    by_design: int = 0  # the dropped rows that were filtered on purpose
    filtered: list[str] = field(default_factory=list)  # the reasons for those rows
    first_dropped: dict[str, str] = field(default_factory=dict)  # the location of the first row for each reason
    notes: Counter[str] = field(default_factory=Counter)  # counts of changes that did not drop a row
    layouts: dict[str, list[str]] = field(default_factory=dict)  # each layout, with the columns that it read
    unread_columns: list[str] = field(default_factory=list)
    forms: dict[str, int] = field(default_factory=dict)  # the number of examples for each prompt format
    offers: list[str] = field(default_factory=list)  # the views that every record supports
    files: list[str] = field(default_factory=list)  # the data files that hold the rows
    revision: str | None = None  # the commit of a Hub dataset
    stopped_early: bool = False  # whether a limit on the examples was reached
    digest: str = ""  # a hash of the examples
    tokens: int = 0  # the token count before truncation
    lost_tokens: int = 0  # the tokens that truncation removed
    seed: int | None = None  # the seed of the sample under a limit; None if the first rows are taken
    extension: str = ""  # the chat template extension that the examples need, from `Extension.dumps`
    images: int = 0  # in the examples, counting one that a pair shares once
    image_tokens: int = 0
    reads_images: bool = False  # whether the cache entry has a list of its images' sources

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "SplitStats":
        return replace(cls(**stored), dropped=Counter(stored["dropped"]), notes=Counter(stored["notes"]))

    def drop(self, reason: Drop, where: str, rows: int = 1) -> None:
        self.dropped[str(reason)] += rows
        if isinstance(reason, Filtered):
            self.by_design += rows
            self.filtered = sorted({*self.filtered, str(reason)})
        detail = f": {excerpt(first_line(reason.__cause__), 160)}" if reason.__cause__ else ""
        self.first_dropped.setdefault(str(reason), where + detail)

    def count_images(self, example: Example) -> None:
        found = example.images
        self.images += len(found)
        self.image_tokens += sum(image.length for image in found)

    def describe_dropped(self) -> str:
        """Each drop reason with its count and its first location, for a message."""
        return "; ".join(
            f"{count:,} {reason} (first at {self.first_dropped[reason]})"
            for reason, count in self.dropped.most_common()
        )


def check_dropped(parts: list[SplitStats], split: DatasetSplit, config: Data) -> None:
    """Stop if too many of a split's rows are unusable. `parts` are its training and held-out parts, in that order."""
    total = SplitStats()
    for part in parts:
        total.rows += part.rows
        total.by_design += part.by_design
        total.dropped += Counter({reason: rows for reason, rows in part.dropped.items() if reason not in part.filtered})
        total.first_dropped = part.first_dropped | total.first_dropped
    lost, judged = total.dropped.total(), total.rows - total.by_design
    allowed = config.max_dropped * judged
    if parts and parts[0].stopped_early and total.rows < _FIRST_ROWS:
        if parts[0].seed is None or total.rows < _SAMPLE:
            return
        allowed += 2 * math.sqrt(allowed)  # two standard deviations, so that the seed seldom decides
    # One row is over 5% of a tiny file, but says nothing about the other rows.
    is_tolerated = lost == 1 < judged and config.max_dropped == Data.max_dropped
    if lost > allowed and not is_tolerated:
        override = f" To continue with the rest, set data.max_dropped={(100 * lost // judged + 1) / 100:g}."
        remedy = _REMEDIES.get(total.dropped.most_common(1)[0][0], "Check the rows and their columns.")
        unread = sorted({column for part in parts for column in part.unread_columns})
        raise UserError(
            f"{split.origin}: {lost:,} of {total.rows:,} rows are unusable: {total.describe_dropped()}.\n"
            + (f"Columns that are not read: {excerpt(unread, 200)}.\n" if unread else "")
            + remedy
            + (override if lost < judged else "")
        )

"""How much of a source without an evaluation split is held out."""

import math
from collections import Counter
from contextlib import suppress
from itertools import accumulate, count, islice

from conf.schema import Data, Source
from data.corpus.prepare import prompt_hash, row_reader, without_warnings
from data.errors import Drop, UserError
from data.layouts.detection import known_columns
from data.reading.sources import DatasetSplit, open_source

_MOST_ROWS = 2000
_FEWEST_PROMPTS = 8


def held_out_count(prompts: int) -> int:
    """How many of a small file's prompts to hold out: a fifth of 25, 10 of 60, and 5% of 600."""
    return 0 if prompts < _FEWEST_PROMPTS else round(min(prompts / 5, math.sqrt(1.6 * prompts)))


@without_warnings()
def held_out_fraction(config: Data, view: str, hidden: str | None = None) -> float:
    """The value of `data.eval_fraction=auto`: a threshold on the prompts' hashes that holds out a useful number."""
    default, rows = Data.eval_fraction, Counter[int]()
    for source in config.sources.values():
        if source.eval_path is not None:
            continue
        split, eval_split = open_source(source, known_columns(source.columns))
        if eval_split is None:
            if (hashes := _prompt_hashes(split, source, config, view, hidden)) is None:
                return default
            rows.update(hashes)
    if not rows or len(rows) * default >= held_out_count(len(rows)) > 0:
        return default
    ordered = sorted(rows)
    within_a_third = sum(3 * total <= rows.total() for total in accumulate(rows[value] for value in ordered))
    wanted = min(held_out_count(len(rows)), within_a_third)
    if not wanted:
        return 0.0
    if wanted <= sum(value < default * 2**64 for value in ordered) <= within_a_third:
        return default
    last, following = ordered[wanted - 1 : wanted + 1]
    fractions = ((last * 10**digits // 2**64 + 1) / 10**digits for digits in count(2))
    return next(fraction for fraction in fractions if fraction * 2**64 <= following)


def _prompt_hashes(
    split: DatasetSplit, source: Source, config: Data, view: str, hidden: str | None
) -> list[int] | None:
    """The hash of each usable row's prompt, or None if there are too many rows or they cannot be read.

    Rows are read as pairs where possible, so that every mode gets the same threshold.
    """
    for tried in dict.fromkeys(("pairs", view)):
        reader, hashes = row_reader(source, config, tried, hidden), []
        with suppress(UserError):  # the error is reported when the rows are prepared
            # Counting is a pass of its own, so that a large source's images are neither held nor fetched.
            if sum(1 for _ in islice(reader.scan(split.rows()), _MOST_ROWS)) == _MOST_ROWS:
                return None
            for row in reader.scan(split.rows()):
                with suppress(Drop):
                    hashes.append(prompt_hash(reader.read(row)))
            if hashes:
                return hashes
    return None

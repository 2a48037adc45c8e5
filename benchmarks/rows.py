"""The rows that both sides train on: a file's pairs, and the other kinds of work made from them."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, zip_longest
from pathlib import Path
from typing import Any

from conf.schema import Data
from data.errors import Drop
from data.examples import Example
from data.layouts.detection import RowReader
from data.layouts.turns import as_messages, merge_record
from data.reading.files import read_file
from data.records import Record
from data.tokens import views
from data.tokens.encoder import Encoder
from data.tokens.tokenizer import Tokenizer
from examples.draw_shapes import draw

Row = dict[str, Any]
RANKED_REPLIES = 4


def file_pairs(path: Path, left_out: Counter[str]) -> Iterator[Record]:
    """Each record holds one pair, the chosen reply first."""
    reader = RowReader()
    for row in read_file(path):
        try:
            (record,) = views.pairs(reader.read(row), Counter(), 1)
        except Drop as reason:
            left_out[str(reason)] += 1
        else:
            yield record


def as_row(record: Record, chat: bool) -> Row:
    """In the columns that both sides read. Transcripts and instructions become messages for a chat model."""
    record = merge_record(as_messages(record)) if chat and record.adaptable else record
    return {"prompt": record.prompt, "chosen": record.completions[0], "rejected": record.completions[1]}


@dataclass
class Pairs:
    rows: list[Row]
    examples: list[Example]  # the same, as tokens
    left_out: Counter[str]


def draw_pairs(
    files: Sequence[Path], count: int, tokenizer: Tokenizer, max_length: int, prompt_lengths: range | None = None
) -> Pairs:
    """The first usable pairs, from each file in turn. The two sides cut differently, so all must fit."""
    left_out, encoder = Counter[str](), Encoder(tokenizer, Data(max_length=max_length))

    def fitting(path: Path) -> Iterator[tuple[Row, Example]]:
        for record in file_pairs(path, left_out):
            try:
                row = as_row(record, chat=bool(tokenizer.chat_template))
                plain = Record(row["prompt"], [row["chosen"], row["rejected"]], [(0, 1)])
                (example,) = encoder.encode(encoder.draft(plain, Counter()))
                if len(example.prompt) + example.longest_response > max_length:
                    raise Drop("too long")
                if prompt_lengths and len(example.prompt) not in prompt_lengths:
                    raise Drop("a prompt of another length")
            except Drop as reason:
                left_out[str(reason)] += 1
            else:
                yield row, example

    found = list(islice(filter(None, chain.from_iterable(zip_longest(*map(fitting, files)))), count))
    if len(found) < count:
        names, option = ", ".join(map(str, files)), "--prompts" if prompt_lengths else "--pairs"
        sys.exit(f"{names} give {len(found)} usable pairs of the {count} needed. Lower {option}.")
    return Pairs([row for row, _ in found], [example for _, example in found], left_out)


def labelled(pairs: Sequence[Row]) -> list[Row]:
    """One reply from each pair: two chosen ones, then two rejected ones, so that two files give both kinds."""
    sides = [("chosen", "rejected")[at // 2 % 2] for at in range(len(pairs))]
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(pairs, sides, strict=True)
    ]


def targets(pairs: Sequence[Row]) -> list[Row]:
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]


def ranked(pairs: Sequence[Row], count: int) -> list[Row]:
    """A prompt's own two replies, ranked above the two of a pair from the other end."""
    sides = ("chosen", "rejected")
    return [
        {"prompt": pair["prompt"], "responses": [row[side] for row in (pair, other) for side in sides]}
        for pair, other in zip(pairs[:count], reversed(pairs), strict=False)
    ]


def all_pairs(lists: Sequence[Row]) -> list[Row]:
    return [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in lists
        for chosen, rejected in combinations(row["responses"], 2)
    ]


def with_images(pairs: Sequence[Row], folder: Path, sharing: int) -> list[Row]:
    """The pairs' last questions and their replies, with a drawn JPEG for every so many."""
    table = []
    for at, pair in enumerate(pairs):
        draw(at // sharing)[0].resize((640, 480)).save(file := folder / f"{at // sharing}.jpg")
        record = as_messages(Record(pair["prompt"], [pair["chosen"], pair["rejected"]]))
        sides = dict(zip(("chosen", "rejected"), record.completions, strict=True))
        table.append({"prompt": record.turns[-1:], **sides, "image": str(file)})
    return table


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    return path

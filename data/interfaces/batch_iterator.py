"""The batch iterator of the original DPO code, over the hh, shp and se presets.

It keeps that code's truncation: an overlong example's prompt is cut straight to `max_prompt_length`, and if that is not
enough, both responses are cut to `max_length - max_prompt_length`, however short the prompt is.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

from datasets import Dataset
from rich.console import Console
from rich.progress import track

from data.batching.batches import flatten, pad, pad_mask
from data.errors import Drop, UserError
from data.interfaces import log, report_skips
from data.layouts.detection import RowReader
from data.layouts.turns import ASSISTANT, transcript
from data.reading.rows import Row
from data.reading.sources import open_split, preset
from data.records import Record, group_by_prompt
from data.tokens.tokenizer import Tokenizer, pad_token_id, tokenize
from data.tokens.truncation import keep_tokens

NAMES = ("hh", "shp", "se")
_SIDES = ("chosen", "rejected")
_UNSCORED = -100


class _Item(NamedTuple):
    texts: list[str]  # the prompt, the chosen response and, unless for SFT, the rejected one
    keep: str


def get_batch_iterator(
    names: list[str],
    tokenizer: Tokenizer,
    split: str = "train",
    batch_size: int = 1,
    shuffle: bool = True,
    max_length: int = 512,
    max_prompt_length: int = 128,
    sft_mode: bool = False,
    n_epochs: int | None = None,
    n_examples: int | None = None,
    seed: int = 0,
    silent: bool = False,
    cache_dir: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield full batches until `n_epochs` or `n_examples` is reached. The data load when the first batch is taken."""
    if n_epochs is None and n_examples is None:
        raise UserError("Give n_epochs or n_examples, or the batches would never end.")
    if isinstance(names, str) or not names or not set(names) <= set(NAMES):
        raise UserError(f"names={names!r} is not a list of known datasets. Choose from: {', '.join(NAMES)}.")
    if not 0 < max_prompt_length < max_length:
        raise UserError(f"max_prompt_length={max_prompt_length} must be from 1 to below {max_length=}.")
    if batch_size < 1:
        raise UserError(f"{batch_size=} must be at least 1.")

    def batches() -> Iterator[dict[str, Any]]:
        groups = flatten(_load(name, split, tokenizer.eos_token, sft_mode, silent, cache_dir) for name in names)
        total = sum(map(len, groups))
        if total < batch_size:
            problem = f"{names} has {total} usable examples, too few for {batch_size=}. Lower it, or add data."
            if n_epochs is None:
                raise UserError(problem)
            log.warning(problem)
        order = random.Random(int(seed))
        for _ in count() if n_epochs is None else range(n_epochs):
            if shuffle:
                order.shuffle(groups)
            items = flatten(groups)
            for end in range(batch_size, total + 1, batch_size):
                yield _collate(items[end - batch_size : end], tokenizer, max_length, max_prompt_length)

    return islice(batches(), None if n_examples is None else int(-(-n_examples // batch_size)))


def _load(name: str, split: str, eos: str, sft: bool, silent: bool, cache_dir: str | None) -> list[list[_Item]]:
    """Load a preset's examples, grouped by prompt."""
    source = preset(name)
    reader, records = RowReader(source.layout), []
    skipped: Counter[str] = Counter()
    console = Console(stderr=True)
    hidden = silent or not console.is_terminal
    for row in track(_rows(name, split, cache_dir), f"Reading {name}", console=console, disable=hidden):
        try:
            records.append(_as_transcript(reader.read(row)))
        except Drop as reason:
            skipped[str(reason)] += 1
    groups = []
    for record in group_by_prompt(records):
        examples = _examples(record, sft)
        kept = [_Item(texts, source.keep) for texts in examples if not any(eos in text for text in texts)]
        skipped["no reply is better than another"] += 0 if examples else 1
        skipped["EOS in the text"] += len(examples) - len(kept)
        groups.append(kept)
    report_skips(f"get_batch_iterator ({name}, {split})", skipped)
    return groups


def _as_transcript(record: Record) -> Record:
    """Convert a record of messages to a Human/Assistant transcript. Each completion must be one turn."""
    if isinstance(record.prompt, str):
        return record
    completions = [" " + completion[0]["content"] for completion in record.completions]
    return replace(record, prompt=transcript(record.prompt) + ASSISTANT, completions=completions)


def _rows(name: str, split: str, cache_dir: str | None) -> Iterator[Row]:
    source = replace(preset(name), streaming=False)
    if name != "se":
        return open_split(source, split, cache_dir=cache_dir).rows()
    if split not in ("train", "test"):
        raise UserError(f"se has no split {split!r}. Choose one of: train, test.")
    # The test split of se is the first 1% of a fixed shuffle of all rows.
    whole = open_split(source, source.split, cache_dir=cache_dir)
    size = sum(1 for _ in whole.rows()) if whole.dataset is None else len(whole.dataset)
    order = Dataset.from_dict({"at": range(size)}).shuffle(seed=42)[:]["at"]
    order = order[: size // 100] if split == "test" else order[size // 100 :]
    wanted = set(order)
    rows = {at: row for at, row in enumerate(whole.rows()) if at in wanted}
    return (rows.pop(at) for at in order)


def _examples(record: Record, sft: bool) -> list[list[str]]:
    choices: Sequence[tuple[int, ...]] = [(record.target,)] if sft and record.completions else record.pairs
    return [[str(record.prompt), *(record.completions[at] for at in choice)] for choice in choices]


def _collate(items: list[_Item], tokenizer: Tokenizer, max_length: int, max_prompt_length: int) -> dict[str, Any]:
    ids = iter(tokenize(tokenizer, flatten(item.texts for item in items)))
    prompts, completions = [], []
    for item in items:
        prompt = next(ids)
        responses = [[*next(ids), tokenizer.eos_token_id] for _ in item.texts[1:]]
        longest = max(map(len, responses))
        if len(prompt) + longest > max_length:
            prompt = keep_tokens(prompt, max_prompt_length, item.keep)
        if len(prompt) + longest > max_length:
            responses = [keep_tokens(part, max_length - max_prompt_length, "start") for part in responses]
        prompts.append(prompt)
        completions.append(responses)

    def padded(name: str, rows: list[list[int]], side: str) -> dict[str, Any]:
        return {
            f"{name}_input_ids": pad(rows, pad_token_id(tokenizer), side=side),
            f"{name}_attention_mask": pad_mask(rows, side=side),
        }

    batch = {"prompt": [item.texts[0] for item in items], **padded("prompt", prompts, "left")}
    for at, name in enumerate(_SIDES[: len(completions[0])]):
        rows = [(prompt, responses[at]) for prompt, responses in zip(prompts, completions, strict=True)]
        batch[name] = [item.texts[0] + item.texts[at + 1] for item in items]
        batch[f"{name}_response_only"] = [item.texts[at + 1] for item in items]
        batch |= padded(name, [prompt + response for prompt, response in rows], "right")
        labels = [[_UNSCORED] * len(prompt) + response for prompt, response in rows]
        batch[f"{name}_labels"] = pad(labels, _UNSCORED)
    return batch

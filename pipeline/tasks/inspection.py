"""`task=inspect`: exactly what would be trained, without loading any weights."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np
from rich.text import Text

from data.batching.batches import batch_tokens
from data.corpus.corpus import Corpus
from data.corpus.prepare import ExampleSpec
from data.examples import Example
from data.image_store import find, picture_of
from data.reading.folders import abbreviated_list
from data.tokens.tokenizer import Tokenizer, decode_with_marks
from pipeline.process.console import console, printable, say, show_table
from pipeline.runs.run import Run
from pipeline.runs.summary import DataSummary
from pipeline.setup.data import prepare_data, prompt_spec
from trainers.losses.objectives import make_objective

_WRITTEN, _SHOWN, _BINS = 100, 3, 8
_THUMBNAIL = 48  # characters wide, at most


def inspect(run: Run) -> None:
    config, mode = run.config, run.config.mode
    data = prepare_data(run, prompt_spec(config) if mode.is_online else ExampleSpec(make_objective(mode).view))
    run.start()
    tokenizer, first = data.vocabulary.tokenizer, data.train.examples(_WRITTEN)
    run.write_lines("examples.jsonl", [_line(example, tokenizer) for example in first])
    run.summary.inspect = stats = measure(data.train, data.held_out, config.train.batch_size)
    assert run.summary.data
    _show_sources(run.summary.data)
    _show_stats(stats)
    say("\nExamples, with the trained tokens in green between ⟦ and ⟧", "bold")
    for example in first[:_SHOWN]:
        _show_example(example, tokenizer)
        _show_images(example)


def _line(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    """An example as a line of examples.jsonl, in which `prompt_ids` and each of `response_ids` form one sequence.

    The responses' own paths come first, and then any branches. `owners` gives the response of each.
    """
    owned = list(enumerate(example.responses))
    owned += [(at, branch) for at, response in enumerate(example.responses) for branch in response.branches]
    prompt = min((path.context(example.prompt) for _, path in owned), key=len, default=example.prompt)
    ids, masks = [], []
    for _, path in owned:
        rest = path.context(example.prompt)[len(prompt) :]
        ids.append(rest + path.ids)
        masks.append([False] * len(rest) + (path.mask or [True] * len(path.ids)))
    return example.to_row() | {
        "prompt_ids": prompt,
        "response_ids": ids,
        "response_masks": masks,
        "owners": [at for at, _ in owned],
        "prompt": decode_with_marks(tokenizer, prompt),
        "responses": [decode_with_marks(tokenizer, own) for own in ids],
    }


def _examples(corpus: Corpus) -> Iterator[Example]:
    for batch in corpus.table.with_format("arrow").iter(1000) if len(corpus) else ():
        yield from map(Example.from_row, batch.to_pylist())


def measure(train: Corpus, held_out: Corpus, batch_size: int) -> dict[str, Any]:
    """The counts and the histograms of lengths that `task=inspect` shows and stores."""
    counts, examples, prompts, distinct = Counter[str](), _examples(train), set(), set()
    prompt_lengths, response_lengths = [], []
    while batch := list(islice(examples, batch_size)):
        counts["padded_tokens"] += batch_tokens(batch, packed=False)
        for example in batch:
            lengths = [response.length for response in example.responses]
            prompt_lengths.append(len(example.prompt))
            response_lengths += lengths
            prompts.add(prompt := hash(tuple(example.prompt)))
            distinct.add(hash((prompt, example.label, *(tuple(path.ids) for path in example.paths))))
            counts["pairs"] += len(example.pairs)
            counts["chosen_longer"] += sum(lengths[chosen] > lengths[rejected] for chosen, rejected in example.pairs)
            counts["desirable"] += example.label is True
            counts["undesirable"] += example.label is False
            counts["trained_tokens"] += sum(response.trained for response in example.responses)
            counts["packed_tokens"] += example.packed_tokens
            counts["unpadded_tokens"] += sum(len(example.prompt) + len(path.ids) - path.back for path in example.paths)
    return dict(counts) | {
        "duplicates": len(set(train.column("index"))) - len(distinct),  # a mix's repeats share an index
        "prompts_shared_with_eval": len({hash(tuple(example.prompt)) for example in _examples(held_out)} & prompts),
        "prompt_lengths": _histogram(prompt_lengths),
        "response_lengths": _histogram(response_lengths),
    }


def _histogram(lengths: list[int]) -> list[dict[str, int]]:
    if not lengths:
        return []
    least = min(lengths)
    width = (max(lengths) - least) // _BINS + 1
    counts = np.bincount((np.array(lengths) - least) // width).tolist()
    return [{"from": least + at * width, "to": least + (at + 1) * width - 1, "count": n} for at, n in enumerate(counts)]


def _show_sources(data: DataSummary) -> None:
    train, held_out = data.train, data.eval
    for name, source in train.sources.items():
        layouts = "; ".join(f"{layout} (from {', '.join(columns)})" for layout, columns in source.layouts.items())
        unread = f" Not read: {', '.join(source.unread_columns)}." if source.unread_columns else ""
        say(f"Layout of {name}: {layouts}.{unread}")
        for side, split in (("train", train), ("eval", held_out)):
            if name in split.sources and split.sources[name].files:
                say(f"Files of {name} for {side}: {abbreviated_list(split.sources[name].files)}.")
    rows = [
        ["rows read", train.rows, held_out.rows],
        ["examples kept", train.examples, held_out.examples],
        ["examples truncated", train.truncated, held_out.truncated],
    ]
    if train.images or held_out.images:
        rows.append(["images", train.images or 0, held_out.images or 0])
        rows.append(["tokens of images", train.image_tokens or 0, held_out.image_tokens or 0])
    if train.lost_tokens or held_out.lost_tokens:
        rows.append(["tokens lost to the length limit", f"{train.lost_tokens:.1%}", f"{held_out.lost_tokens:.1%}"])
    if train.repeated or held_out.repeated:
        rows.append(["repeated by the mix", train.repeated, held_out.repeated])
    if train.unused or held_out.unused:
        rows.append(["over the limit", train.unused, held_out.unused])
    for reason in train.dropped | held_out.dropped:
        rows.append([f"dropped: {reason}", train.dropped.get(reason, 0), held_out.dropped.get(reason, 0)])
    show_table("Rows", ["", "train", "eval"], rows)


def _show_stats(stats: dict[str, Any]) -> None:
    for name in ("prompt", "response"):
        if bins := stats[f"{name}_lengths"]:
            say(f"\n{name.capitalize()} lengths, in tokens", "bold")
            tallest = max(item["count"] for item in bins)
            for item in bins:
                say(f"{item['from']:>6}-{item['to']:<6}{item['count']:>8,} {'#' * round(40 * item['count'] / tallest)}")
    say("")
    if labelled := stats["desirable"] + stats["undesirable"]:
        share = stats["desirable"] / labelled
        say(f"Classes: {stats['desirable']:,} desirable ({share:.0%}), {stats['undesirable']:,} undesirable.")
    if stats["pairs"]:
        longer = stats["chosen_longer"] / stats["pairs"]
        say(f"The chosen completion is longer in {longer:.0%} of {stats['pairs']:,} pairs.")
    say(f"Duplicate examples: {stats['duplicates']:,}.")
    say(f"Prompts shared by train and eval: {stats['prompts_shared_with_eval']:,}.")
    if padded := stats["padded_tokens"]:
        packed = stats["packed_tokens"]
        say(
            f"Packing computes {packed:,} tokens and saves {1 - packed / padded:.0%} of the {padded:,} in padded "
            f"batches ({stats['unpadded_tokens']:,} without their padding)."
        )


def _show_example(example: Example, tokenizer: Tokenizer) -> None:
    def text(ids: list[int]) -> str:
        decoded = decode_with_marks(tokenizer, ids)
        return printable(decoded if len(decoded) <= 900 else f"{decoded[:400]} [...] {decoded[-400:]}")

    console.print(Text.assemble(("\nprompt: ", "bold"), (text(example.prompt), "dim")), soft_wrap=True)
    names = [f"response {at + 1}" for at in range(len(example.responses))]
    if example.pairs == [(0, 1)]:
        names = ["chosen", "rejected"]
    elif example.label is not None:
        names = ["desirable" if example.label else "undesirable"]
    for name, response in zip(names, example.responses, strict=True):
        for number, path in enumerate([*response.branches, response], 1):
            part = f", path {number}" if response.branches else ""
            place = f", in place of the prompt's last {path.back} tokens" if path.back else ""
            line = Text.assemble((f"{name}{part}{place}: ", "bold"))
            marked = zip(path.ids, path.mask or [True] * len(path.ids), strict=True)
            for trained, span in groupby(marked, key=lambda item: item[1]):
                piece = text([token for token, _ in span])
                line.append(f"⟦{piece}⟧" if trained else piece, "green" if trained else "dim")
            console.print(line, soft_wrap=True)


def _show_images(example: Example) -> None:
    """Each image's file and, where the terminal has colours, its picture in half blocks."""
    for image in example.images:
        picture = picture_of(image.digest)
        size = f"{picture.width} x {picture.height} pixels, {image.length:,} tokens"
        say(f"image {image.digest[:8]}: {find(image.digest)[0]} ({size})", "bold")
        picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
        colours = [[f"rgb({red},{green},{blue})" for red, green, blue in line] for line in np.asarray(picture).tolist()]
        for upper, lower in zip(colours[::2], colours[1::2], strict=False) if console.color_system else ():
            console.print(Text.assemble(*(("▀", f"{a} on {b}") for a, b in zip(upper, lower, strict=True))))

"""Each hub preset through its real loading code, on rows in the dataset's columns; and mixes."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest

from data.errors import UserError
from data.reading.sources import preset
from tests.data.samples import (
    BEGIN,
    END,
    HH,
    SE,
    SHP,
    asked,
    assistant,
    byte_tokenizer,
    hh_row,
    numbered_pairs,
    pair,
    se_row,
    shp_row,
    user,
)

ASKED = f"{BEGIN}<|user|>Q{END}<|assistant|>"
GOOD, BAD = ([user("Q"), assistant(text)] for text in ("good", "bad"))
FEEDBACK = {"prompt": "Q", "prompt_id": "1", "chosen": GOOD, "rejected": BAD, "messages": GOOD}
FEEDBACK |= {"score_chosen": 8.0, "score_rejected": 3.0}
VOTE = {"prompt": GOOD[:1], "completion": GOOD[1:], "label": True}
CHAT = {"prompt": "Q", "prompt_id": "1", "messages": GOOD}
ORCA = {"system": "", "question": "Q", "chosen": "good", "rejected": "bad"}
# The hub id, a row, the training split with the evaluation split, and the view.
PRESETS = {
    "hh": (HH, hh_row("Q"), ["train", "test"], "pairs"),
    "shp": (SHP, shp_row("Q", "bad", 1, "good", 2), ["train", "validation"], "pairs"),
    "se": (SE, se_row("Q", ("bad", 1), ("good", 2)), ["train"], "pairs"),
    "ultrafeedback": (
        "HuggingFaceH4/ultrafeedback_binarized",
        FEEDBACK,
        ["train_prefs", "test_prefs"],
        "pairs",
    ),
    "ultrachat": ("HuggingFaceH4/ultrachat_200k", CHAT, ["train_sft", "test_sft"], "targets"),
    "kto_mix": ("trl-lib/kto-mix-14k", VOTE, ["train", "test"], "labels"),
    "tldr": ("trl-lib/tldr-preference", pair(), ["train", "validation"], "pairs"),
    "orca": ("Intel/orca_dpo_pairs", ORCA, ["train"], "pairs"),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_reads_its_datasets_columns_and_splits(name, mirror, corpora, texts):
    dataset, row, splits, view = PRESETS[name]
    for size, split in enumerate(splits, 1):
        mirror(dataset, [row] * size, f"data/{split}-00000-of-00001.parquet")
    completions = ["good" + END, "bad" + END][: 2 if view == "pairs" else 1]
    assert texts(preset(name), view) == [[BEGIN + "Q" if name == "tldr" else ASKED, *completions]]
    assert corpora(preset(name), view)[1].summary()["rows"] == 2 * (len(splits) - 1)


def test_gsm8ks_worked_answers_serve_for_sft(mirror, texts):
    for split in ("train", "test"):
        row = {"question": "Q" if split == "train" else "Held out", "answer": "2*36=72\n#### 72"}
        mirror("openai/gsm8k", [row], f"main/{split}-00000-of-00001.parquet")
    assert texts(preset("gsm8k"), "targets") == [[ASKED, "2*36=72\n#### 72" + END]]


def test_imdb_is_plain_text_with_real_line_breaks(mirror, texts):
    mirror("stanfordnlp/imdb", [{"text": "Fine.<br /><br />Go.", "label": 1}])
    assert texts(preset("imdb"), "targets") == [[BEGIN, "Fine.\n\nGo." + END]]


def test_a_copy_in_a_format_that_only_the_library_reads_still_loads(mirror, texts):
    mirror("stanfordnlp/imdb", [], "train.txt").write_text("Fine.\n")
    assert texts(preset("imdb"), "targets") == [[BEGIN, "Fine." + END]]


def test_a_subset_is_one_folder_and_none_is_all(mirror, load):
    mirror(HH, [hh_row("A")], "helpful-base/train.jsonl")
    mirror(HH, [hh_row("B"), hh_row("C")], "harmless-base/train.jsonl")
    assert [len(load(replace(preset("hh"), subset=name))) for name in ("helpful-base", None)] == [1, 3]
    with pytest.raises(UserError, match="subset kind-base"):
        load(replace(preset("hh"), subset="kind-base"))


def test_shp_rows_of_one_post_form_one_example_with_each_completion_once(mirror, load, texts):
    rows = [shp_row("Q", "a", 9, "b", 4), shp_row("R", "x", 3, "y", 2), shp_row("Q", "c", 1, "a", 9)]
    mirror(SHP, rows, "askculinary/train.json")
    corpus = load(preset("shp"))
    assert [example.pairs for example in corpus.examples()] == [[(0, 1), (0, 2)]]
    assert (corpus.summary()["rows"], corpus.summary()["dropped"]) == (3, {"scores too close": 1})
    assert texts(preset("shp"), tokenizer=byte_tokenizer()) == [[asked("Q"), " a</s>", " b</s>", " c</s>"]]


def test_stack_exchange_is_read_only_as_far_as_the_limit_needs(mirror, corpora, monkeypatch):
    rows = [se_row(f"Q{number}", ("a", 1), ("b", 0)) for number in range(200)]
    file = mirror(SE, rows, "data/site/train.jsonl")
    file.write_text(file.read_text() + "never reached\n")
    monkeypatch.setattr("data.reading.sources._hash_files", lambda files: pytest.fail("read for a fingerprint"))
    train, held_out = corpora(preset("se"), max_examples=20, eval_fraction=0.2)
    assert (len(train), len(held_out)) == (20, 5)
    assert not any(prompt in train.column("prompt_ids") for prompt in held_out.column("prompt_ids"))
    with pytest.raises(UserError, match="line 201"):
        corpora(preset("se"))


def test_streamed_sites_share_a_limit_as_sources_of_their_own(mirror, load):
    for site in ("art", "zoo"):
        mirror(SE, [se_row(f"{site}{number}", ("a", 1), ("b", 0)) for number in range(4)], f"data/{site}/train.jsonl")
    sites = {site: replace(preset("se"), subset=f"data/{site}") for site in ("art", "zoo")}
    assert load(sites, max_examples=2).column("source") == ["art", "zoo"]


def test_a_hub_dataset_streams_without_reading_to_its_end(monkeypatch, load):
    import datasets

    def endless():
        for number in range(10**9):
            yield se_row(f"Q{number}", ("a", 1), ("b", 0))

    def load_dataset(name, streaming, **options):
        assert (name, streaming) == (SE, True)
        return datasets.IterableDataset.from_generator(endless)

    builder = type("Builder", (), {"config": type("Config", (), {"data_files": {"train": ["a.parquet"]}})})
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, **options: builder)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(load(preset("se"), max_examples=6, eval_fraction=0.2)) == 6


def test_real_hh_rows_are_rebuilt_from_their_tokens(shared, monkeypatch, corpora):
    monkeypatch.setenv("PREFTUNE_DATA_ROOT", str(shared / "data"))
    tokenizer, source = byte_tokenizer(), replace(preset("hh"), subset="harmless-base")
    _, held_out = corpora(source, tokenizer=tokenizer, max_length=10**5, max_examples=1)
    with gzip.open(shared / "data" / HH / "harmless-base" / "test.jsonl.gz") as lines:
        rows = [list(json.loads(line).values()) for line in lines]
    for example in held_out.examples():
        assert [tokenizer.decode(example.prompt + completion.ids[:-1]) for completion in example.responses] in rows
    assert len(held_out) + sum(held_out.summary()["dropped"].values()) == len(rows) < 1.02 * len(held_out)


def test_a_prompt_is_held_out_with_all_its_rows_in_every_mode_and_seed(corpora):
    rows = numbered_pairs(200) * 2
    sides = [set(map(tuple, side.column("prompt_ids"))) for side in corpora(rows, eval_fraction=0.25)]
    assert sides[0].isdisjoint(sides[1]) and sum(map(len, sides)) == 200 and 30 < len(sides[1]) < 70
    _, again = corpora(rows, "targets", seed=7, eval_fraction=0.25)
    assert set(map(tuple, again.column("prompt_ids"))) == sides[1]


def test_joined_sources_keep_their_order_truncation_side_and_evaluation_rows(mirror, corpora, tokenizer):
    post = "<" + "q" * 60 + ">"
    for split in ("train", "test"):
        mirror(HH, [hh_row(post)], f"{split}.jsonl")
    for split in ("train", "validation"):
        mirror(SHP, [shp_row(post, "good", 9, "bad", 1)], f"{split}.jsonl")
    train, held_out = corpora({"hh": preset("hh"), "shp": preset("shp"), "mine": [pair()]}, max_length=12)
    prompts = tokenizer.batch_decode(train.column("prompt_ids"))
    assert prompts == [ASKED.replace("Q", "<q>"), ASKED.replace("Q", "<qq"), BEGIN + "Q"]
    assert (train.column("source"), held_out.column("source")) == (["hh", "shp", "mine"], ["hh", "shp"])


def test_a_limit_on_joined_sources_is_shared_between_them(load):
    corpus = load({"a": numbered_pairs(20), "b": numbered_pairs(2), "c": numbered_pairs(20)}, max_examples=10)
    assert Counter(corpus.column("source")) == {"a": 4, "b": 2, "c": 4}


def test_weights_set_each_sources_share_and_the_seed_its_order(mirror, load):
    mirror(HH, [hh_row(f"Q{number}") for number in range(400)])
    mirror("trl-lib/tldr-preference", numbered_pairs(400))
    sources = {"hh": replace(preset("hh"), weight=3), "tldr": replace(preset("tldr"), weight=1)}
    repeating, once = load(sources), load(sources, stopping="first_exhausted")
    assert repeating.column("source").count("hh") / len(repeating) == pytest.approx(0.75, abs=0.04)
    assert (repeating.summary()["unused"], repeating.summary()["repeated"]) == (0, len(repeating) - 800)
    assert (once.summary()["unused"], once.summary()["repeated"]) == (800 - len(once), 0)
    assert load(sources).fingerprint() == repeating.fingerprint() != load(sources, seed=1).fingerprint()


def test_weights_leave_each_held_out_row_in_once(mirror, corpora):
    for split in ("train", "test"):
        mirror(HH, [hh_row(f"Q{number}") for number in range(3)], f"{split}.jsonl")
    _, held_out = corpora({"a": replace(preset("hh"), weight=9), "b": replace(preset("hh"), weight=1)})
    assert held_out.column("source") == ["a"] * 3 + ["b"] * 3

from argparse import Namespace

import pytest
from datasets import Dataset, DatasetDict

from data import UnpairedPreferenceDataset, blending_datasets, preprocess_data
from data.tokens.installing import CHATML
from tests.data.samples import BEGIN, END, assistant, byte_tokenizer, family_tokenizer, user, write_jsonl

KEYS = {"input_key": "q", "output_key": "a", "label_key": "ok"}


def make(rows, tokenizer, max_length=64, template=None, **args):
    rows = [dict(zip(KEYS.values(), row, strict=True)) for row in rows]
    strategy = Namespace(args=Namespace(**KEYS | args))
    return UnpairedPreferenceDataset(Dataset.from_list(rows), tokenizer, max_length, strategy, template)


def test_without_an_output_key_the_last_message_is_the_completion(tokenizer):
    row = {"q": [user("Q"), assistant("A")], "ok": True}
    result = preprocess_data(row, "unused {}", "q", None, "ok", tokenizer.apply_chat_template)
    assert result == (f"{BEGIN}<|user|>Q{END}<|assistant|>", "A" + END, 1)


def test_long_prompts_are_dropped_and_a_cut_row_ends_in_eos(tokenizer, caplog):
    dataset = make([("q" * 5, "long reply", 1), ("q" * 6, "a", 1), ("r", "b\n\n", 0)], tokenizer, 8)
    ids, mask, _, _ = dataset.collate_fn(list(dataset))
    rows = [tokenizer.decode(row[kept.bool()]) for row, kept in zip(ids, mask, strict=True)]
    assert rows == ["qqqqqlo" + END, "rb " + END, "qqqqqb " + END, "rlong r" + END]
    assert "1 with a prompt of 6 tokens or more" in caplog.text


def test_a_batch_of_one_borrows_another_rows_response(tokenizer):
    dataset = make([("A", "same", 1), ("B", "same", 1), ("C", "other", 0)], tokenizer)
    ids, _, labels, _ = dataset.collate_fn([dataset[0]])
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == ["Asame ", "Aother "]
    assert labels.tolist() == [1, -1]
    lone = make([("A", "only", 1)], tokenizer)
    with pytest.raises(ValueError, match="two rows"):
        lone.collate_fn([lone[0]])


def test_neighbours_that_share_a_prompt_bring_one_warning_to_shuffle(tokenizer, caplog):
    dataset = make([("A", "x", 1), ("A", "y", 0)], tokenizer)
    for _ in range(2):
        dataset.collate_fn(list(dataset))
    assert caplog.text.count("Shuffle") == 1


def test_a_space_that_merges_into_the_completion_is_not_counted_as_prompt():
    tokenizer = byte_tokenizer()
    dataset = make([("A", "46", 1), ("B", "x", 0)], tokenizer, template="{}: ")
    ids, _, _, lengths = dataset.collate_fn(list(dataset))
    rests = [tokenizer.decode(row[at:], skip_special_tokens=True) for row, at in zip(ids, lengths, strict=True)]
    assert rests == [" 46 ", "x ", "x ", " 46 "]


@pytest.mark.parametrize("label", [2, -1, 0.5, "yes", None])
def test_other_labels_than_zero_and_one_are_refused(label, tokenizer):
    with pytest.raises(ValueError, match=r"Row 1 .* unknown label"):
        make([("Q", "A", label)], tokenizer)


def test_a_template_from_the_arguments_leaves_the_tokenizer_as_it_was(tokenizer):
    before = tokenizer.chat_template
    rows = [([user("Q")], [assistant("A")], 1)]
    dataset = make(rows, tokenizer, 99, apply_chat_template=True, tokenizer_chat_template=CHATML)
    assert dataset[0][:2] == ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "A<|im_end|>\n")
    assert tokenizer.chat_template == before


def test_rows_that_the_template_rejects_are_counted(caplog):
    rows = [([user("Q")], [assistant("A")], 1), ([user("Q"), user("R")], [assistant("A")], 1)]
    assert len(make(rows, family_tokenizer("mistral"), apply_chat_template=True)) == 1
    assert "1 rejected by the chat template" in caplog.text


def test_blending_reads_every_kind_of_source_and_a_float_max_count(tmp_path, mirror):
    def rows(name):
        return [{"text": name, "n": number} for number in range(3)]

    write_jsonl(tmp_path / "a@1.jsonl", rows("007"))
    (tmp_path / "b.csv").write_text("text,n\n1,0\n1,1\n1,2\n")
    Dataset.from_list(rows("parquet")).to_parquet(tmp_path / "c.parquet")
    Dataset.from_list(rows("saved")).save_to_disk(tmp_path / "d")
    mirror("some/set", rows("wanted"), "one/train.jsonl")
    mirror("some/set", rows("unwanted"), "two/train.jsonl")
    names = [*(str(tmp_path / name) for name in ("a@1.jsonl", "b.csv", "c.parquet", "d")), "some/set@one"]
    expected = [row for name in ("007", "1", "parquet", "saved", "wanted") for row in rows(name)[:2]]
    assert blending_datasets(", ".join(names), max_count=2.0).to_list() == expected


def test_a_tables_column_is_typed_only_where_no_spelling_is_lost(tmp_path):
    (file := tmp_path / "a.csv").write_text("code,label,score,note\n007,TRUE,0.5,NA\n8,FALSE,2,null\n")
    expected = {"code": ["007", "8"], "label": [True, False], "score": [0.5, 2], "note": ["NA", "null"]}
    assert blending_datasets(str(file))[:] == expected


def test_a_weighted_blend_repeats_rows_until_every_source_is_seen(tmp_path):
    small = write_jsonl(tmp_path / "a.jsonl", [{"n": -1}])
    large = write_jsonl(tmp_path / "b.jsonl", [{"n": number} for number in range(20)])
    seen = blending_datasets(f"{small},{large}", "0.5,0.5")[:]["n"]
    assert [number for number in seen if number >= 0] == list(range(20))
    assert seen.count(-1) > 1


def test_a_missing_split_names_those_that_exist(tmp_path):
    rows = Dataset.from_dict({"n": [1]})
    DatasetDict(train=rows, dev=rows).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"no split 'test'.*train, dev"):
        blending_datasets(str(tmp_path / "saved"), dataset_split="test")
    with pytest.raises(ValueError, match=r"no split 'test'.*train"):
        blending_datasets(str(write_jsonl(tmp_path / "a.jsonl", [{"n": 1}])), dataset_split="test")


@pytest.mark.parametrize("probabilities", ["1", "0.5,0.6", "1.5,-0.5", "half,half"])
def test_probabilities_must_match_the_sources_and_sum_to_one(probabilities):
    with pytest.raises(ValueError, match="2 numbers"):
        blending_datasets("a.jsonl,b.jsonl", probabilities)


def test_a_script_is_never_run(tmp_path):
    (script := tmp_path / "rows.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="never run"):
        blending_datasets(str(script))

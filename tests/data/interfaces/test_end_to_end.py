"""Each interface, used from end to end."""

from argparse import Namespace

import pytest
from datasets import Dataset
from torch.utils.data import DataLoader

import data
from tests.data.samples import HH, family_tokenizer, hh_row, write_jsonl


@pytest.mark.parametrize("sft", [True, False])
def test_an_epoch_of_hh_batches(sft, mirror, tokenizer, tmp_path):
    mirror(HH, [hh_row(f"Q{number}") for number in range(9)])
    settings = {"batch_size": 4, "max_prompt_length": 256, "n_epochs": 1, "cache_dir": str(tmp_path / "c")}
    batches = list(data.get_batch_iterator(["hh"], tokenizer, sft_mode=sft, **settings))
    assert [len(batch["chosen_input_ids"]) for batch in batches] == [4, 4]
    assert all(("rejected_labels" in batch) != sft for batch in batches)


def test_pairs_go_from_a_dataset_to_interleaved_batches_in_several_processes():
    tokenizer = family_tokenizer("qwen2_5")
    rows = [{"instruction": f"Q{n}", "chosen": f"yes{n}", "rejected": f"no{n}"} for n in range(4)]
    encode = data.get_encode_function("qwen2_5", tokenizer, "chosen", "rejected")
    encoded = data.preprocess_dataset(Dataset.from_list(rows), 1024, encode_function=encode, num_proc=2)
    (batch,) = DataLoader(encoded, 4, collate_fn=data.DataCollatorWithPaddingForDPO(tokenizer))
    rests = [ids[start:] for ids, start in zip(batch["input_ids"], batch["prompt_id_lens"], strict=True)]
    completions = [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in rests]
    assert completions == [row[side] for row in rows for side in ("chosen", "rejected")]


def test_blended_files_become_doubled_kto_batches(tmp_path, tokenizer):
    first = write_jsonl(tmp_path / "a.jsonl", [{"input": "A", "output": "1", "label": 1}])
    (second := tmp_path / "b.csv").write_text("input,output,label\nB,2,0\n")
    strategy = Namespace(args=Namespace(input_key="input", output_key="output", label_key="label"))
    blended = data.blending_datasets(f"{first},{second}", None, strategy, 42, max_count=100)
    dataset = data.UnpairedPreferenceDataset(blended, tokenizer, 64, strategy, input_template="Say {}:")
    ((ids, mask, labels, lengths),) = DataLoader(dataset, 2, collate_fn=dataset.collate_fn)
    rows = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert rows == ["Say A:1 ", "Say B:2 ", "Say A:2 ", "Say B:1 "]
    assert (labels.tolist(), lengths, mask.all()) == ([1, 0, -1, -1], [6] * 4, True)


def test_a_loader_runs_an_epoch_excludes_a_row_and_restores_its_state():
    rows = Dataset.from_dict({"index": [0, 1, 2, 3]})
    loader = data.HFDataLoader(rows, 2, 42, 0, 1, "work", automatic_reshuffle=True)
    assert sorted(id_ for batch in loader for id_ in batch["prompt_id"]) == ["0_0", "0_1", "0_2", "0_3"]
    loader.exclude_index(2)
    loader.reshuffle()
    state = loader.state_dict()
    first = list(loader)
    loader.load_state_dict(state)
    assert list(loader) == first
    assert len(first) == 1 and set(first[0]["prompt_id"]) < {"1_0", "1_1", "1_3"}

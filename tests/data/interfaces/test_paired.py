import numpy as np
import pytest
from datasets import Dataset

from data import DataCollatorWithPaddingForDPO, get_encode_function, preprocess_dataset
from tests.data.samples import BEGIN, END, byte_tokenizer

BATCH = {"instruction": ["Q"], "good": ["yes"], "bad": ["no"]}
ITEM = {"chosen_ids": [7, 8, 9], "c_mask": [1] * 3, "reject_ids": [7, 6], "r_mask": [1] * 2}
ITEM |= {"prompt_ids_lens": 1}


@pytest.mark.parametrize("name", ["native", "qwen2_5", "qwen2_5_dpo"])
def test_the_prompt_has_one_bos_and_the_header_and_nothing_follows_the_answer(name, tokenizer):
    encoded = get_encode_function(name, tokenizer, "good", "bad")(BATCH)
    (length,), (chosen,), (rejected,) = (encoded[k] for k in ("prompt_ids_lens", "chosen_ids", "reject_ids"))
    assert tokenizer.decode(chosen[:length]) == f"{BEGIN}<|user|>Q{END}<|assistant|>"
    assert tokenizer.batch_decode([chosen[length:], rejected[length:]]) == ["yes" + END, "no" + END]
    assert (encoded["c_mask"], encoded["r_mask"]) == ([[1] * len(chosen)], [[1] * len(rejected)])


def test_chatml_needs_no_template_and_an_input_follows_the_instruction():
    tokenizer = byte_tokenizer()
    encoded = get_encode_function("chatml", tokenizer, "good", "bad")(BATCH | {"input": ["more"]})
    expected = "<|im_start|>user\nQ\n\nmore<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n"
    assert tokenizer.decode(encoded["chosen_ids"][0]) == expected
    assert tokenizer.chat_template is None


def test_an_unknown_template_a_missing_one_and_a_missing_column_are_named(tokenizer):
    with pytest.raises(ValueError, match="native, qwen2_5, qwen2_5_dpo, chatml"):
        get_encode_function("llama", tokenizer, "good", "bad")
    with pytest.raises(ValueError, match="Use chatml"):
        get_encode_function("native", byte_tokenizer(), "good", "bad")
    with pytest.raises(ValueError, match="no column 'chosen'"):
        get_encode_function("native", tokenizer, "chosen", "bad")(BATCH)


def test_prompt_len_bounds_each_whole_sequence_and_dropped_pairs_are_counted(tokenizer, caplog):
    rows = Dataset.from_dict({"instruction": list("ABC"), "good": ["xx", "x", "x"], "bad": ["y", "yyy", "y"]})
    # BOS, three markers, the question and the closing token, and two tokens of completion.
    kept = preprocess_dataset(rows, 8, get_encode_function("native", tokenizer, "good", "bad"), 1)
    assert kept[:]["instruction"] == ["A", "C"]
    assert "left out 1" in caplog.text


def test_the_collator_pads_to_max_length_or_else_to_the_longest(tokenizer):
    batch = DataCollatorWithPaddingForDPO(tokenizer, 4)([ITEM])
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[7, 8, 9, 0], [7, 6, 0, 0]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 0, 0]],
        "position_ids": [[0, 1, 2, 2], [0, 1, 1, 1]],
        "prompt_id_lens": [1, 1],
    }
    assert DataCollatorWithPaddingForDPO(tokenizer)([ITEM])["input_ids"].shape == (2, 3)


def test_the_collator_refuses_an_overlong_row(tokenizer):
    with pytest.raises(ValueError, match="3 tokens, over max_length=2"):
        DataCollatorWithPaddingForDPO(tokenizer, 2)([ITEM])


def test_return_tensors_is_honoured_or_refused(tokenizer):
    batch = DataCollatorWithPaddingForDPO(tokenizer, return_tensors="np")([ITEM])
    assert {type(value) for value in batch.values()} == {np.ndarray}
    with pytest.raises(ValueError, match="pt or np"):
        DataCollatorWithPaddingForDPO(tokenizer, return_tensors="tf")

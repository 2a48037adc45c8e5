import random

import numpy as np
import pytest
from datasets import Dataset

from data import get_batch_iterator
from tests.data.samples import END, HH, SE, SHP, asked, hh_row, se_row, shp_row


@pytest.fixture
def batches(tokenizer):
    def run(name, **settings):
        return list(get_batch_iterator([name], tokenizer, **{"shuffle": False, "n_epochs": 1} | settings))

    return run


def completions(batches):
    sides = ("chosen_response_only", "rejected_response_only")
    return [tuple(batch[side][0].strip() for side in sides if side in batch) for batch in batches]


def test_prompts_pad_left_and_responses_right_with_the_prompt_unscored(mirror, batches, tokenizer):
    mirror(HH, [hh_row("a", "x", "y"), hh_row("abc", "xyz", "z")])
    (batch,) = batches("hh", batch_size=2)
    size, pad = len(asked("a")), "<|pad|>"
    assert tokenizer.decode(batch["prompt_input_ids"][0]) == pad * 2 + asked("a")
    assert tokenizer.decode(batch["chosen_input_ids"][0]) == asked("a") + " x" + END + pad * 4
    assert batch["chosen_attention_mask"][0].tolist() == [1] * (size + 3) + [0] * 4
    scored = batch["chosen_input_ids"][0, size : size + 3].tolist()
    assert batch["chosen_labels"][0].tolist() == [-100] * size + scored + [-100] * 4


def test_each_source_keeps_its_own_side_of_the_prompt_and_a_cut_completion_has_no_eos(mirror, batches, tokenizer):
    mirror(HH, [hh_row("q" * 50, "x" * 50)])
    mirror(SHP, [shp_row("q" * 50, "x" * 50, 9, "bad", 1)])
    for name, prompt in (("hh", asked("q" * 50)[-14:]), ("shp", asked("q" * 50)[:14])):
        (batch,) = batches(name, max_length=24, max_prompt_length=14)
        assert tokenizer.decode(batch["chosen_input_ids"][0]) == prompt + " " + "x" * 9
        assert tokenizer.decode(batch["rejected_input_ids"][0]) == prompt + " bad" + END
        assert batch["prompt"] == [asked("q" * 50)]


def test_hh_splits_at_the_last_shared_turn_and_counts_rows_without_one(mirror, batches, caplog):
    longer = hh_row("Q", "one\n\nAssistant: two", "three")
    mirror(HH, [longer, {"chosen": asked("A") + " x", "rejected": asked("B") + " x"}])
    (batch,) = batches("hh")
    assert (batch["prompt"], batch["chosen"]) == ([asked("Q")], [longer["chosen"]])
    assert batch["rejected"] == [longer["rejected"]]
    assert "1 no shared prompt" in caplog.text


def test_hh_sft_takes_the_chosen_completion_of_a_prompts_last_row(mirror, batches):
    mirror(HH, [hh_row("Q", "first"), hh_row("R", "other"), hh_row("Q", "last")])
    assert completions(batches("hh", sft_mode=True)) == [("last",), ("other",)]


def test_shp_keeps_clear_wins_over_zero_and_negative_scores(mirror, batches, caplog):
    scores = [(3, 0), (-2, 5), (4, 2), (3, 2), (0, 0), (-1, -5)]
    mirror(SHP, [shp_row(f"Q{a}{b}", str(a), a, str(b), b) for a, b in scores])
    assert completions(batches("shp")) == [("3", "0"), ("5", "-2"), ("4", "2")]
    assert "3 scores too close" in caplog.text


def test_a_repeated_completion_keeps_each_of_its_scores(mirror, batches):
    mirror(SHP, [shp_row("Q", "same", 1, "other", 4), shp_row("Q", "same", 20, "third", 2)])
    assert completions(batches("shp", sft_mode=True)) == [("same",)]


def test_tied_answers_make_no_pair_and_a_repeated_question_is_merged(mirror, batches, caplog):
    rows = [se_row("Q", ("a", 2), ("b", 2), ("c", 1)), se_row("Q", ("d", 0), ("e", 5)), se_row("R")]
    mirror(SE, rows)
    assert sorted(completions(batches("se"))) == [("a", "c"), ("b", "c"), ("e", "d")]
    assert "1 no reply is better than another" in caplog.text
    assert completions(batches("se", sft_mode=True)) == [("e",)]


def test_html_keeps_the_text_of_inline_code_links_and_lists(mirror, batches):
    row = se_row("Q", ("good", 1), ("bad", 0))
    row["question"] = (
        '<p>Is <code>a &lt; b</code> <a href="x">true</a>?</p><ul><li>one</li><li>two</li></ul>'
        "<pre><code>if a:\n    b\n</code></pre>"
    )
    mirror(SE, [row])
    assert batches("se")[0]["prompt"] == [asked("Is a < b true?\n\none\n\ntwo\n\n<code>if a:\n    b\n</code>")]


def test_the_se_test_split_is_the_first_hundredth_of_a_fixed_shuffle(mirror, batches):
    rows = [se_row(f"Q{number}", ("a", 1), ("b", 0)) for number in range(230)]
    mirror(SE, rows, "data/site/train-00000-of-00001.parquet")
    order = [asked(row["question"][3:-4]) for row in Dataset.from_list(rows).shuffle(seed=42)]
    assert batches("se", split="test", batch_size=2)[0]["prompt"] == order[:2]
    assert batches("se", batch_size=228)[0]["prompt"] == order[2:]


def test_shuffling_moves_whole_prompts_from_the_seed_alone(mirror, batches):
    mirror(HH, [hh_row(f"Q{number % 8}", f"r{number}") for number in range(16)])
    state = random.getstate()

    def epochs(seed):
        return [b["prompt"] for b in batches("hh", batch_size=16, shuffle=True, seed=seed, n_epochs=2)]

    first, second = epochs(np.int64(3))
    assert first != second and sorted(first) == sorted(second) and first[::2] == first[1::2]
    assert epochs(3) == [first, second] != epochs(4)
    assert random.getstate() == state


def test_only_yielded_rows_count_toward_n_examples(mirror, batches):
    mirror(HH, [hh_row(f"Q{number}") for number in range(5)])
    assert len(batches("hh", batch_size=3, n_epochs=None, n_examples=10)) == 4
    assert len(batches("hh", batch_size=3, n_epochs=2, n_examples=10)) == 2


def test_less_than_a_batch_is_an_error_where_it_would_never_end(mirror, batches):
    mirror(HH, [hh_row("Q")])
    with pytest.raises(ValueError, match="too few for batch_size=2"):
        batches("hh", batch_size=2, n_epochs=None, n_examples=2)
    assert batches("hh", batch_size=2) == []


def test_eos_in_a_text_is_skipped_and_counted(mirror, batches, caplog):
    mirror(HH, [hh_row("Q" + END), hh_row("R", "a" + END), hh_row("S", "a", END), hh_row("T", "kept")])
    assert completions(batches("hh")) == [("kept", "bad")]
    assert "3 EOS in the text" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_epochs": None}, "n_epochs or n_examples"),
        ({"names": ["hh", "imdb"]}, "hh, shp, se"),
        ({"max_length": 128}, "max_prompt_length=128"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_impossible_arguments_are_refused_at_once(settings, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        get_batch_iterator(**{"names": ["hh"], "tokenizer": tokenizer, "n_epochs": 1} | settings)

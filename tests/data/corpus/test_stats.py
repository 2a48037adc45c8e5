"""How the rows that are left out or cut are counted."""

import pytest

from data.errors import UserError
from tests.data.samples import pair


def test_rows_left_out_by_design_count_on_neither_side_of_the_unusable_share(load):
    def rows(good, empty):
        completions = [("fine", True)] * good + [("", True)] * empty + [("poor", False)] * 20
        return [
            {"prompt": f"{at}?", "completion": text, "label": label} for at, (text, label) in enumerate(completions)
        ]

    assert len(load(rows(good=2, empty=2), "targets", max_dropped=0.5)) == 2
    with pytest.raises(UserError, match="3 of 25 rows are unusable"):
        load(rows(good=2, empty=3), "targets", max_dropped=0.5)


@pytest.mark.parametrize(("letters", "cut"), [(9, 0), (10, 1)])
def test_a_completion_that_just_fits_behind_a_cut_prompt_is_not_counted_as_cut(letters, cut, load):
    # The prompt gives way to 6 tokens, which leaves 10: for 9 letters and EOS.
    rows = [{"prompt": "p" * 30, "completion": "c" * letters}]
    summary = load(rows, "targets", max_length=16, max_prompt_length=6).summary()
    assert (summary["truncated"], summary["cut_replies"]) == (1, cut)


def spoiled(size, bad):
    return [pair(f"Q{at}", "" if at < bad else "good") for at in range(size)]


def test_over_a_twentieth_of_unusable_rows_stops_the_run_with_a_remedy_that_works(load):
    assert len(load(spoiled(100, 5))) == 95
    with pytest.raises(UserError, match=r"(?s)6 of 100 rows are unusable.*data\.max_dropped=0\.07\."):
        load(spoiled(100, 6))
    assert len(load(spoiled(100, 6), max_dropped=0.07)) == 94


@pytest.mark.parametrize("limit", [{"max_eval_examples": 8}, {"max_examples": 60}], ids=str)
def test_a_limit_does_not_hide_that_half_of_the_rows_are_unusable(limit, load):
    with pytest.raises(UserError, match="rows are unusable"):
        load(spoiled(600, 300), eval_fraction=0.05, **limit)


def test_a_sample_of_a_file_within_the_share_passes_whatever_the_seed(load):
    assert all(len(load(spoiled(300, 12), max_examples=100, seed=seed)) == 100 for seed in range(8))


def test_one_unusable_row_of_a_tiny_file_stops_the_run_only_if_asked(load):
    assert len(load(spoiled(6, 1))) == 5
    for rows, settings in ((spoiled(6, 2), {}), (spoiled(6, 1), {"max_dropped": 0})):
        with pytest.raises(UserError, match="unusable"):
            load(rows, **settings)


def test_rows_that_the_user_asked_to_drop_are_neither_counted_nor_blamed(load):
    long = [pair(f"{at}" * 40) for at in range(9)]
    assert len(load(spoiled(3, 0) + long, max_length=32, overlong="drop")) == 3
    with pytest.raises(UserError, match=r"unusable: 2 empty reply \([^)]*\)\.\nCheck the rows"):
        load(spoiled(3, 2) + long, max_length=32, overlong="drop")

"""A file has one layout, taken from its first rows."""

import pytest

from conf.schema import Columns, Source
from data.errors import UserError
from tests.data.samples import assistant, hh_row, numbered_pairs, pair, user, write_jsonl

FRUIT = pair("Name a fruit.", "A pear", "A brick")


def without(row, column):
    return {name: value for name, value in row.items() if name != column}


@pytest.mark.parametrize("column", FRUIT)
@pytest.mark.parametrize(("at", "others"), [(0, 1), (0, 5), (3, 5), (70, 70)])
def test_a_row_that_lacks_a_column_is_dropped_and_counted_wherever_it_is(column, at, others, load, texts, caplog):
    rows = numbered_pairs(others)
    rows.insert(at, without(FRUIT, column))
    assert texts(rows) == texts(numbered_pairs(others))
    assert load(rows).summary()["dropped"] == {f"no {column} column": 1}
    assert f"line {at + 1})" in caplog.text


@pytest.mark.parametrize(
    ("row", "column", "view"),
    [
        ({"prompt": "Q", "completion": "A"}, "completion", "targets"),
        ({"prompt": "Q", "completion": "A"}, "prompt", "targets"),
        ({"messages": [user("Q"), assistant("A")], "rejected_response": "B"}, "rejected_response", "pairs"),
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "A"}, "winner", "pairs"),
    ],
)
def test_an_odd_first_row_decides_no_layout(row, column, view, load):
    summary = load([without(row, column), row, row], view).summary()
    assert (summary["examples"], sum(summary["dropped"].values())) == (2, 1)


def test_a_first_row_that_lacks_a_mapped_column_is_dropped_too(load, tmp_path):
    rows = [FRUIT, FRUIT | {"ask": "Q"}, FRUIT | {"ask": "R"}]
    source = Source(path=str(write_jsonl(tmp_path / "a.jsonl", rows)), columns=Columns(prompt="ask"))
    assert load(source).summary()["dropped"] == {"no prompt column": 1}


def test_rows_that_hold_their_own_prompt_are_not_odd(load):
    implicit = without(FRUIT, "prompt")
    assert len(load([implicit, implicit, FRUIT])) == len(load([FRUIT, FRUIT, hh_row("Q")])) == 3


def test_a_first_row_without_the_system_key_takes_the_form_of_the_others(texts):
    briefed = [pair() | {"system": "S"}] * 2
    assert texts([pair(), *briefed]) == texts([pair([user("Q")]), *briefed])


def test_each_file_of_a_folder_has_its_own_layout(load, tmp_path):
    write_jsonl(tmp_path / "set" / "a.jsonl", [FRUIT] * 3)
    write_jsonl(tmp_path / "set" / "b.jsonl", [without(FRUIT, "prompt")])
    assert len(load(tmp_path / "set")) == 4


def test_looking_ahead_raises_no_fault_that_a_limit_keeps_out_of_reach(load, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", numbered_pairs(9))
    file.write_text(file.read_text() + "oops\n")
    assert len(load(file, max_examples=2, take="first")) == 2
    with pytest.raises(UserError, match="line 10"):
        load(file)


@pytest.mark.parametrize(
    ("row", "column", "view", "reason"),
    [
        ({"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 2]}, "scores", "pairs", "blank score"),
        ({"prompt": "Q", "output": ["bad", "good"], "scores": [1, 2]}, "scores", "targets", "blank score"),
        ({"instruction": "Add", "input": "2+2", "output": "4"}, "instruction", "targets", "no instruction column"),
        ({"instruction": "Add", "input": "2+2"}, "instruction", "prompts", "no instruction column"),
        (pair() | {"input": "2+2"}, "prompt", "pairs", "no prompt column"),
        ({"prompt": "Q", "completion": "A", "label": True}, "label", "targets", "blank label"),
    ],
)
def test_a_row_is_dropped_if_the_lack_of_a_usual_column_gives_it_another_meaning(row, column, view, reason, load):
    summary = load([without(row, column), row, row], view).summary()
    assert (summary["examples"], summary["dropped"]) == (2, {reason: 1})


def test_a_row_needs_no_column_of_scores_that_would_not_be_read(load):
    listed = {"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 2]}
    inside = {"prompt": "Q", "responses": [{"text": "bad", "score": 1}, {"text": "good", "score": 2}]}
    single = {"prompt": "Q", "completion": "A", "score": 1}
    assert len(load([inside, listed, listed])) == len(load([without(single, "score"), single, single], "targets")) == 3
    assert len(load([without(listed, "scores"), listed, listed], "prompts")) == 3


@pytest.mark.parametrize("cell", ["['a', 'b']", "['a' 'b']", "['a'\n \"b\"]"])
def test_a_ranked_list_may_be_written_as_pandas_or_numpy_prints_it(cell, texts):
    assert texts([{"prompt": "Q", "responses": cell}]) == texts([{"prompt": "Q", "responses": ["a", "b"]}])

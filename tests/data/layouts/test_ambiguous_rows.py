"""Rows that could be read in two ways are read in the right one, or stop the run with a remedy that works."""

import pytest

from conf.schema import Columns, Source
from data.errors import UserError
from tests.data.samples import BEGIN, END, assistant, hh_row, pair, system, user, write_jsonl

SIDES = {"chosen": "It is good", "rejected": "It is bad"}
GOOD, BAD = ([user("Q"), assistant(text)] for text in ("good", "bad"))
BRIEFED = pair([system("S"), user("Q")])


@pytest.fixture
def mapped(tmp_path):
    return lambda rows, **names: Source(
        path=str(write_jsonl(tmp_path / "a.jsonl", rows)), columns=Columns(**names), chat=False
    )


@pytest.mark.parametrize(("column", "text"), [("Prompt text", "Q"), ("ask", "What is it"), ("题", "天空")])
def test_an_unread_column_that_may_be_a_pairs_prompt_stops_the_run(column, text, texts, mapped):
    rows = [{column: text} | SIDES]
    with pytest.raises(UserError, match=rf"line 1.*{column}.*data\.columns\.prompt=.*that key to none"):
        texts(rows)
    assert texts(mapped(rows, prompt=column)) == texts([pair(text, *SIDES.values())])
    assert texts(mapped(rows, prompt="none")) == texts([SIDES])


def test_ids_and_sources_beside_an_implicit_pair_only_warn(texts, caplog):
    assert texts([SIDES | {"prompt_id": "p 1", "source": "the web", "batch": "a7"}]) == texts([SIDES])
    assert "not read: ['batch', 'prompt_id', 'source']" in caplog.text


def test_a_column_that_only_later_rows_have_is_reported(load):
    assert load([pair(), pair() | {"hint": "H"}]).source_stats["mine"].unread_columns == ["hint"]


def test_a_context_beside_an_instruction_is_its_input(texts):
    row = {"instruction": "Q", "response": "A"}
    assert texts([row | {"context": "C"}], "targets") == texts([row | {"input": "C"}], "targets")


@pytest.mark.parametrize("name", ["score", "reward"])
def test_scores_under_a_near_name_are_read(name, texts):
    beside = {"prompt": "Q", "responses": ["bad", "good"], name: [1, 9]}
    inside = {"prompt": "Q", "responses": [assistant("bad") | {name: 1}, assistant("good") | {name: 9}]}
    assert texts([beside]) == texts([inside]) == texts([pair()])


def test_unknown_numbers_with_a_list_of_completions_stop_the_run(texts, mapped):
    rows = [{"prompt": "Q", "responses": ["bad", "good"], "votes": [1, 9]}]
    with pytest.raises(UserError, match=r"line 1.*votes.*columns\.scores=votes"):
        texts(rows)
    assert texts(mapped(rows, scores="votes")) == texts([pair()])
    assert texts(mapped(rows, scores="none")) == texts([pair("Q", "bad", "good")])
    with pytest.raises(UserError, match=r"line 1.*columns\.scores=responses\.stars"):
        texts([{"prompt": "Q", "responses": [assistant("bad") | {"stars": 1}, assistant("good") | {"stars": 2}]}])


@pytest.mark.parametrize("sides", [(GOOD, BAD), (GOOD[1], BAD[1]), ("good", "bad")])
def test_a_finished_conversation_beside_a_pair_is_not_glued_to_it(sides, texts):
    assert texts([{"messages": GOOD, "chosen": sides[0], "rejected": sides[1]}]) == texts([pair([user("Q")])])


def test_a_finished_conversation_beside_another_completion_stops_the_run(texts, mapped):
    rows = [{"messages": GOOD, "answer": "4"}]
    with pytest.raises(UserError, match=r"line 1.*columns\.completion=none"):
        texts(rows, "targets")
    assert texts(mapped(rows, completion="none"), "targets") == texts([{"messages": GOOD}], "targets")


def test_two_different_prompts_stop_the_run_until_one_is_named(texts, load, mapped):
    rows = [{"instruction": "Translate", "question": "Q", "chosen": "good", "rejected": "bad"}]
    with pytest.raises(UserError, match=r"line 1: instruction and question.*columns\.prompt=instruction"):
        texts(rows)
    assert texts(mapped(rows, prompt="question")) == texts([pair()])
    assert load(mapped(rows, prompt="question")).source_stats["mine"].unread_columns == ["instruction"]


def test_an_ignored_prompt_is_listed_as_unread(load):
    assert load([pair() | {"question": "Q"}]).source_stats["mine"].unread_columns == ["question"]
    assert load([pair("Q", GOOD, BAD) | {"messages": GOOD}]).source_stats["mine"].unread_columns == [
        "messages",
        "prompt",
    ]


def test_mapped_messages_come_before_a_prompt_column(texts, mapped):
    dialog = [*GOOD, user("last")]
    assert texts(mapped([pair("last") | {"dialog": dialog}], messages="dialog")) == texts([pair(dialog)])


def test_a_system_column_reaches_transcripts(texts):
    assert texts([hh_row("Q") | {"system": "S"}]) == texts([BRIEFED])


def test_a_system_column_gives_all_rows_one_form(texts):
    rows = [pair() | {"system": "S"}, pair() | {"system": ""}, pair()]
    assert texts(rows) == texts([BRIEFED, pair([user("Q")]), pair([user("Q")])])


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_whole_conversations_keep_their_system_turn_beside_a_prompt(prompt, texts):
    good, bad = ([system("S"), *side] for side in (GOOD, BAD))
    assert texts([pair(prompt, good, bad)]) == texts([BRIEFED])
    assert texts([{"prompt": prompt, "completion": good}], "targets") == texts([BRIEFED], "targets")


def test_a_tag_that_is_no_label_can_be_set_aside(texts, mapped):
    rows = [{"prompt": "Q", "completion": "good", "tag": "math"}]
    with pytest.raises(UserError, match=r"line 1.*math.*columns\.label=none"):
        texts(rows, "targets")
    assert texts(mapped(rows, label="none"), "targets") == texts([pair()], "targets")


def test_an_implicit_pair_in_chinese_is_split_between_characters(texts):
    rows = [{"chosen": "天空是蓝色的", "rejected": "天空是红色的"}]
    assert texts(rows) == [[BEGIN + "天空是", "蓝色的" + END, "红色的" + END]]


def test_spaces_and_nan_are_empty_cells(texts):
    row = {"instruction": "Q", "output": "A", "label": 1}
    rows = [row | {"history": float("nan")}, dict.fromkeys(row, float("nan")), dict.fromkeys(row, " ")]
    assert texts(rows, "labels") == texts([row], "labels")


def test_a_function_call_is_a_tool_call(texts):
    call = {"name": "f", "arguments": "{}"}
    old, new = (assistant("See") | key for key in ({"function_call": call}, {"tool_calls": [call]}))
    assert texts([{"messages": [user("Q"), old]}], "targets") == texts([{"messages": [user("Q"), new]}], "targets")

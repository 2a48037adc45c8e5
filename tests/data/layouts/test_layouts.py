import json

import pytest

from conf.schema import Columns, Source
from data.corpus.prepare import ExampleSpec
from tests.data.samples import BEGIN, END, assistant, hh_row, pair, system, user, write_jsonl


def chat(*turns):
    return BEGIN + "".join(f"<|{turn['role']}|>{turn['content']}{END}" for turn in turns) + "<|assistant|>"


def said(speaker, text):
    return {"from": speaker, "value": text}


PLAIN, ASKED = BEGIN + "Q", chat(user("Q"))
BRIEFED = chat(system("S"), user("Q"))
SIDES = {"chosen": "good", "rejected": "bad"}
WHOLE = {side: [user("Q"), assistant(text)] for side, text in SIDES.items()}
PAIRS = {
    "strings": (pair(), PLAIN),
    "messages": (pair([user("Q")], [assistant("good")], [assistant("bad")]), ASKED),
    "messages and strings": (pair([user("Q")]), ASKED),
    "a string and messages": (pair("Q", [assistant("good")], [assistant("bad")]), ASKED),
    "whole conversations": (WHOLE, ASKED),
    "whole conversations beside a string": (WHOLE | {"prompt": "unused"}, ASKED),
    "whole conversations beside messages": (WHOLE | {"prompt": [user("Q")]}, ASKED),
    "content in parts": (pair([user([{"type": "text", "text": "Q"}])]), ASKED),
    "transcripts": (hh_row("Q"), ASKED),
    "sharegpt": (
        {"conversations": [said("system", "S"), said("human", "Q")]}
        | {side: said("gpt", text) for side, text in SIDES.items()},
        BRIEFED,
    ),
    "roll": ({"instruction": "Q", "input": ""} | SIDES, ASKED),
    "orca": ({"system": "S", "question": "Q"} | SIDES, BRIEFED),
    "orca without a system": ({"system": "", "question": "Q"} | SIDES, ASKED),
    "query": ({"query": "Q"} | SIDES, PLAIN),
    "ranked": ({"prompt": "Q", "responses": ["good", "bad"]}, PLAIN),
    "ranked alpaca": ({"instruction": "Q", "output": ["good", "bad"]}, ASKED),
    "scores beside": ({"prompt": "Q", "responses": ["bad", "good"], "scores": [-1, 0.5]}, PLAIN),
    "scores inside": (
        {"prompt": "Q", "completions": [{"text": "bad", "score": 1}, {"text": "good", "score": 2}]},
        PLAIN,
    ),
}
SINGLES = {
    "completion": ({"prompt": "Q", "completion": "good"}, PLAIN),
    "openrlhf": ({"input": "Q", "output": "good"}, PLAIN),
    "messages": ({"messages": [user("Q"), assistant("good")]}, ASKED),
    "sharegpt": ({"conversations": [said("human", "Q"), said("gpt", "good")], "system": "S"}, BRIEFED),
    "alpaca": (
        {"instruction": "Q", "input": "I", "output": "good", "system": "S", "history": [["A", "B"]]},
        chat(system("S"), user("A"), assistant("B"), user("Q\n\nI")),
    ),
}


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_a_pair_layout_serves_every_mode(row, prompt, texts, load):
    assert texts([row]) == [[prompt, "good" + END, "bad" + END]]
    assert texts([row], "targets") == [[prompt, "good" + END]]
    assert texts([row], "labels") == [[prompt, "good" + END], [prompt, "bad" + END]]
    assert load([row], "labels").column("label") == [True, False]


@pytest.mark.parametrize(("row", "prompt"), SINGLES.values(), ids=SINGLES)
def test_a_single_completion_serves_sft_and_with_a_label_kto(row, prompt, texts):
    assert texts([row], "targets") == texts([row | {"label": 0}], "labels") == [[prompt, "good" + END]]


@pytest.mark.parametrize("column", ["label", "tag", "kto_tag"])
def test_labels_in_every_spelling(column, load):
    spellings = [1, 0, True, False, "1", "0", "TRUE", "false", " Yes", "no", 1.0, 0.0]
    rows = [{"prompt": "Q", "completion": "A", column: label} for label in spellings]
    assert load(rows, "labels").column("label") == [True, False] * 6
    assert load(rows, "targets").summary()["dropped"] == {"undesirable reply": 6}


def test_a_list_of_completions_is_one_example_with_all_its_pairs_up_to_the_cap(load, tokenizer, caplog):
    rows = [{"prompt": "Q", "responses": list("abcd"), "scores": [1, 3, 2, 2]}]
    (example,) = load(rows).examples()
    names = [tokenizer.decode(response.ids[:-1]) for response in example.responses]
    assert sorted(names) == list("abcd")
    assert sorted(names[a] + names[b] for a, b in example.pairs) == ["ba", "bc", "bd", "ca", "da"]
    assert len(load(rows, max_pairs=3).examples()[0].pairs) == 3
    assert "2 pairs over data.max_pairs" in caplog.text


def test_capped_pairs_are_spread_over_the_list_and_not_all_the_best_replys(load, tokenizer):
    (example,) = load([{"prompt": "Q", "responses": list("abcd")}], max_pairs=3).examples()
    names = [tokenizer.decode(response.ids[:-1]) for response in example.responses]
    assert [names[a] + names[b] for a, b in example.pairs] == ["ab", "ad", "bd"]  # of ab, ac, ad, bc, bd and cd


def test_rows_of_a_pair_file_are_not_merged(load):
    assert len(load([pair(), pair("Q", "fine", "poor")])) == 2


def test_a_document_is_trained_whole(texts):
    assert texts([{"text": "Once."}], "targets") == [[BEGIN, "Once." + END]]


def test_prompts_alone_keep_their_other_columns_and_leave_room_for_a_completion(load):
    corpus = load([{"prompt": "q" * 40, "topic": "t"}], ExampleSpec("prompts", reserve=12), max_length=32)
    (example,), (context,) = corpus.examples(), map(json.loads, corpus.column("context"))
    assert (len(example.prompt), example.responses) == (20, [])
    assert (context["record"]["prompt"], context["columns"]) == ("q" * 40, {"topic": "t"})


def test_a_column_map_reads_other_names_and_unread_columns_are_reported(load, texts, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"Ask": "Q", "won": "good", "lost": "bad", "id": 1}])
    source = Source(path=str(file), columns=Columns(prompt="ask", chosen="won", rejected="lost"), chat=False)
    assert texts(source) == texts([pair()])
    summary = load(source).summary()["sources"]["mine"]
    assert (summary["layouts"], summary["unread_columns"]) == ({"pair": ["Ask", "won", "lost"]}, ["id"])


def test_every_public_sample_loads_with_each_row_accounted_for(shared, load):
    files = sorted((shared / "data" / "layouts").iterdir())
    assert files
    for file in files:
        text = file.read_text("utf-8")
        rows = len(json.loads(text)) if file.suffix == ".json" else text.strip().count("\n") + 1
        view = "labels" if "kto" in file.name else "pairs"
        view = "targets" if "sft" in file.name or "ultrachat" in file.name else view
        summary = load(file, view, ties="keep").summary()
        assert summary["rows"] == summary["examples"] + sum(summary["dropped"].values()) == rows, file.name
        assert summary["examples"] >= 0.95 * rows, file.name


@pytest.mark.parametrize(
    ("rows", "offers"),
    [
        ([pair()], ["pairs", "labels", "targets"]),
        ([{"prompt": "Q", "completion": "A", "label": 0}], ["labels", "targets"]),
        ([{"instruction": "Q", "output": ["a", "b"]}, {"instruction": "Q", "output": "a"}], ["targets"]),
        ([{"text": "Once."}], ["targets"]),
        ([{"prompt": "Q"}], []),
    ],
)
def test_an_account_says_which_views_every_row_offers(rows, offers, load):
    assert load(rows, "prompts").source_stats["mine"].offers == offers

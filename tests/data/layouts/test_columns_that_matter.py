"""A column that bears on what is trained is read rightly, or refused with its name and a map that works."""

import json
import re
import shlex
from collections import Counter

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from conf.schema import Columns, Source, Votes
from data.errors import UserError
from data.layouts.turns import merge_record
from data.records import Record
from tests.data.samples import END, assistant, pair, system, user, write_jsonl

SINGLE = {"prompt": "Q", "completion": "good"}
GOOD, BAD = ([user("Q"), assistant(text)] for text in ("good", "bad"))


@pytest.fixture
def mapped(tmp_path):
    def source(rows, **names):
        return Source(path=str(write_jsonl(tmp_path / "a.jsonl", rows)), columns=Columns(**names), chat=False)

    return source


@pytest.fixture
def completions(texts):
    return lambda *args, **settings: [
        [r.removesuffix(END) for r in example[1:]] for example in texts(*args, **settings)
    ]


@pytest.fixture
def advised(load, mapped):
    """The rows as a source with the map that their refusal gives."""

    def source(rows, view="pairs"):
        with pytest.raises(UserError) as refusal:
            load(rows, view)
        typed = re.findall(r"'data\.columns\.\w+=\".*?\"'|data\.columns\.\w+=[\w.]*\w", str(refusal.value))
        settings = (shlex.split(word)[0].removeprefix("data.columns.").partition("=") for word in typed)
        return mapped(rows, **{ours: theirs.strip('"') for ours, _, theirs in settings})

    return source


def compared(column, votes):
    sides = [("good", "bad"), ("bad", "good")]
    return [
        {"prompt": "Q", "response_1": first, "response_2": second, column: vote, "preference_strength": 3}
        for (first, second), vote in zip(sides, votes, strict=True)
    ]


@pytest.mark.parametrize("votes", [(1, 2), ("A", "B"), ("good", "good")])
def test_a_winner_comes_before_a_strength(votes, completions):
    assert completions(compared("preferred_response", votes)) == [["good", "bad"]] * 2


def test_a_strength_that_is_never_negative_is_refused(advised, completions, mapped):
    assert completions(advised(compared("judgement", (1, 2)))) == [["good", "bad"]] * 2
    alone = compared("id", (7, 8)) * 2
    with pytest.raises(UserError, match="'preference_strength' is never negative"):
        completions(alone)
    assert completions(mapped(alone, preference="preference_strength"))[0] == ["bad", "good"]
    assert len(completions(alone, "prompts")) == 4


@pytest.mark.parametrize(
    ("column", "up", "down"),
    [
        ("thumbs", "up", "down"),
        ("Vote", 1, -1),
        ("rating", "good", "bad"),
        ("userFeedback", "like", "dislike"),
        ("thumbs_down", False, True),
        ("is_correct", True, False),
        ("feedback", {"rating": "up", "note": "Fine"}, {"rating": "down"}),
        ("mood", "👍", "👎"),
        ("thumbs", "Thumbs up - just right", "Thumbs down - wrong"),
        ("thumbs", "👍", "👎 wrong city given"),
        ("feedback", "Could be shorter, really.", "Bad: wrong city given"),
        ("Thumbs Up/Down", 1, -1),
        ("Was this helpful?", "yes", "no"),
        ("votes", 1, -1),
        ("metadata", {"id": 7, "thumbs": "up"}, {"id": 8, "thumbs": "down"}),
        ("metadata", '{"feedback": {"value": 1}}', '{"feedback": {"value": 0}}'),
    ],
)
@pytest.mark.parametrize("whole", [False, True])
def test_sft_leaves_out_a_completion_that_was_voted_down(column, up, down, whole, load, completions):
    voted = [("good", up), ("unseen", None), ("bad", down), ("worse", down)]
    rows = [{"messages": [user("Q"), assistant(text)]} if whole else SINGLE | {"completion": text} for text, _ in voted]
    rows = [row | {column: vote} for row, (_, vote) in zip(rows, voted, strict=True)]
    assert completions(rows, "targets", max_dropped=0) == [["good"], ["unseen"]]
    assert load(rows, "targets").source_stats["mine"].unread_columns == []


@pytest.mark.parametrize(
    ("column", "low", "high"),
    [
        ("rating", "1 - Very bad", "5 - Very good"),
        ("rating", "1 out of 5", "5 out of 5"),
        ("feedback", "1 out of 5", "5 out of 5"),
        ("Rating (1-5)", 1, 5),
        ("rating_1_to_5", "1/5", "5/5"),
    ],
)
def test_a_rating_on_a_scale_is_refused_until_its_numbers_are_listed(column, low, high, completions):
    rows = [SINGLE | {"completion": text, column: stars} for text, stars in (("bad", low), ("good", high))]
    with pytest.raises(UserError, match="unknown label"):
        completions(rows, "targets")
    assert completions(rows, "targets", votes=Votes(good=["5"], bad=["1"])) == [["good"]]


def test_a_remark_in_a_column_of_votes_is_refused(completions):
    with pytest.raises(UserError, match="unknown label 'not at all' in 'helpful'"):
        completions([SINGLE | {"helpful": "not at all"}], "targets")


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("votes", [1, -1, 0, 12]),
        ("votes", [1] * 50 + [0, 12]),
        ("upvotes", [0, 1]),
        ("thumbs_up", [0, 12]),
        ("stars", [0, 1200]),
        ("sentiment", ["negative", "positive"]),
        ("product", [{"rating": 1}, {"rating": 4.5}]),
    ],
)
def test_counts_and_the_ratings_of_other_things_are_no_votes(column, cells, load):
    assert len(load([SINGLE | {column: cell} for cell in cells], "targets")) == len(cells)


def test_a_vote_inside_an_object_counts_when_the_first_rows_have_none(completions):
    rows = [SINGLE | {"meta": {"id": 1}}] * 50 + [SINGLE | {"completion": "bad", "meta": {"thumbs": "down"}}]
    assert completions(rows, "targets") == [["good"]] * 50


def test_sft_asks_what_stars_mean_and_takes_a_remark_for_no_vote(completions, mapped):
    rows = [SINGLE | {"completion": text, "rating": stars} for text, stars in (("bad", 1), ("good", 5))]
    rows = [row | {"feedback": "Could be shorter, really."} for row in rows]
    with pytest.raises(UserError, match=r"unknown label 5 in 'rating'.*data\.votes\.good"):
        completions(rows, "targets")
    assert completions(rows, "targets", votes=Votes(good=["5"], bad=["1"])) == [["good"]]
    assert completions(mapped(rows, label="none"), "targets") == [["bad"], ["good"]]


@pytest.mark.parametrize(
    "column", ["system_prompt", "System Message", "systemPrompt", "sys_prompt", "system_instruction"]
)
@pytest.mark.parametrize("row", [SINGLE, {"messages": GOOD}, {"chosen": GOOD, "rejected": BAD}])
def test_a_system_prompt_is_read_under_its_other_names(column, row, texts):
    assert texts([row | {column: "S"}], "targets") == texts([{"messages": [system("S"), *GOOD]}], "targets")


def test_a_history_may_be_messages_under_another_name(texts):
    row = SINGLE | {"chat_history": [user("Hi"), assistant("Hello")]}
    assert texts([row], "targets") == texts([SINGLE | {"history": [["Hi", "Hello"]]}], "targets")


def test_two_system_prompts_that_differ_are_refused(advised, texts):
    row, expected = SINGLE | {"system_prompt": "S"}, texts([SINGLE | {"system": "S"}], "targets")
    assert texts(advised([row | {"system": ""}], "targets"), "targets") == expected
    assert texts([row | {"system": "S"}], "targets") == expected


@pytest.mark.parametrize(
    "row", [{"messages": [system("Be\nbrief.\n"), *GOOD]}, {"instruction": "Be brief.\n\nQ", "output": "good"}]
)
def test_a_system_prompt_that_the_row_holds_already_is_not_added(row, texts):
    assert texts([row | {"system_prompt": "Be brief."}], "targets") == texts([row], "targets")


def test_a_system_column_that_differs_from_the_system_turn_is_refused(advised, texts):
    row = {"messages": [system("Be brief."), *GOOD]}
    assert texts(advised([row | {"system_prompt": "v2"}], "targets"), "targets") == texts([row], "targets")


@pytest.mark.parametrize(
    "material",
    [
        {"context": "It rained."},
        {"choices": ["wet", "dry"]},
        {"choices": {"text": ["wet", "dry"], "label": ["A", "B"]}},
        {"choices": [{"text": "wet", "label": "A"}]},
        {"options": {"A": "wet", "B": "dry"}},
    ],
)
def test_material_that_the_prompt_lacks_is_refused(material, advised, texts):
    assert texts(advised([SINGLE | material], "targets"), "targets") == texts([SINGLE], "targets")
    assert len(texts([SINGLE | material | {"prompt": "It  rained. Is it wet or dry?"}], "targets")) == 1
    assert len(texts([SINGLE | material], "prompts")) == 1


@pytest.mark.parametrize("names", ["score_{}", "{}_score", "{}-rating", "{}Reward", "avg_rating_{}"])
def test_a_pair_with_equal_scores_is_a_tie(names, load):
    scores = [(8, 3), (7, 7.0), ("6,5", "6,50"), (None, None), (0, 0)]
    rows = [pair() | {names.format("chosen"): high, names.format("rejected"): low} for high, low in scores]
    for view in ("pairs", "labels"):
        assert load(rows, view, max_dropped=0).summary()["dropped"] == {"tie": 3}
    assert len(load(rows, "targets")) == len(load(rows, "prompts")) == 5


def test_ties_can_be_kept_and_the_cache_tells_the_two_apart(load, tmp_path):
    rows = [pair() | {"score_chosen": 7, "score_rejected": low} for low in (3, 7)]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    assert (len(load(file)), len(load(file, ties="keep"))) == (1, 2)


@pytest.mark.parametrize("view", ["pairs", "prompts"])
@pytest.mark.parametrize("media", [{"videos": ["a.mp4"]}, {"Audio URL": "a"}, {"file_name": "a.WAV"}], ids=str)
def test_a_column_of_other_media_is_refused_unless_it_is_empty(media, view, load):
    (column,) = media
    with pytest.raises(UserError, match=f"line 2: '{column}' holds media"):
        load([pair() | {column: []}, pair() | media], view)
    assert len(load([pair() | {column: None, "docker_image": "python", "path": "a.py", "avatar": "a.png"}], view)) == 1


def test_stored_sound_is_refused(load, tmp_path):
    rows = [pair() | {"speech": {"bytes": b"1", "path": None}}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="'speech' holds media"):
        load(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "message",
    [user("Q") | {"images": ["a.png"]}, user([{"text": "Q", "image": "a.png"}]), user([{"image": {"format": "png"}}])],
)
def test_an_image_that_is_no_content_part_is_refused(message, load):
    with pytest.raises(UserError, match=r"a message has 'images?', which cannot be trained on"):
        load([pair([message])])


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": [1, 3]},
        {"answer": {"x": 1, "y": None}},
        {"answer": ["4", ["four"]], "weights": [1, 2]},
        {"answer": "4", "label": "sums"},
        {"answers": ["4"], "question": "What is 2+2?"},
        {"input": "2 2", "output": "4"},
        {"question": "Add two and two."},
    ],
    ids=str,
)
def test_a_prompts_other_columns_are_kept_as_they_are(columns, load, texts):
    prompt = {"prompt": [system("Reason first."), user("What is 2+2? Box it.")]}
    (context,) = map(json.loads, load([prompt | columns], "prompts").column("context"))
    assert context["columns"] == columns and texts([prompt | columns], "prompts") == texts([prompt], "prompts")


def test_parquets_nulls_stay_in_a_prompts_other_columns(load, tmp_path):
    others = [
        {"info": {"hint": hint, "tests": [{"input": hint, "output": "4"}]}, "level": hint} for hint in (None, "Add")
    ]
    parquet.write_table(pa.Table.from_pylist([{"prompt": "Q"} | row for row in others]), tmp_path / "a.parquet")
    contexts = map(json.loads, load(tmp_path / "a.parquet", "prompts").column("context"))
    assert [context["columns"] for context in contexts] == others


@pytest.mark.parametrize("column", ["question", "query"])
@pytest.mark.parametrize("prompt", ["Reason first. What is 2+2?", [system("Reason first."), user("What is 2+2?")]])
def test_a_question_that_the_prompt_holds_is_asked_once(column, prompt, texts):
    assert texts([pair(prompt) | {column: "What is 2+2?"}]) == texts([pair(prompt)])


def test_a_question_and_its_answer_go_to_the_reward_beside_messages_that_ask_it(load, texts):
    asked, columns = {"messages": [system("S"), user("Box it: 2+2?")]}, {"question": "2+2?", "answer": "4"}
    (context,) = map(json.loads, load([columns | asked], "prompts").column("context"))
    assert context["columns"] == columns and texts([columns | asked], "prompts") == texts([asked], "prompts")


def test_a_transcript_that_ends_in_two_completions_asks_for_a_new_turn(texts):
    start = "\n\nHuman: Q\n\nAssistant: Well.\n\nAssistant:"
    row = {"chosen": start + " good", "rejected": start + " bad"}
    assert texts([row], "prompts") == texts([{"prompt": GOOD[:1]}], "prompts")


def test_the_start_of_a_completion_stays_in_a_prompt_to_sample_from():
    started = [user("Q"), assistant("First,")]
    assert merge_record(Record(started)).prompt == started
    assert merge_record(Record([user("Q"), assistant("")])).prompt == [user("Q")]
    assert merge_record(Record(started, adaptable=True)).prompt == [user("Q")]


def test_a_finished_conversation_beside_an_answer_is_not_continued(texts):
    assert texts([{"messages": GOOD, "answer": "4"}], "prompts") == texts([{"prompt": GOOD[:1]}], "prompts")


def scored(column, text, key, *scores):
    listed = zip(("bad", "good", "fair"), scores, strict=True)
    return {"instruction": "Q", column: [{"model": "m", text: completion, key: score} for completion, score in listed]}


def beside(*scores, column="ratings"):
    return {"instruction": "Q", "generations": ["bad", "good", "fair"], column: list(scores)}


@pytest.fixture
def wins(load, tokenizer):
    """How many pairs each completion wins, for each example."""

    def count(source, **settings):
        return [
            Counter(tokenizer.decode(example.responses[won].ids[:-1]) for won, _ in example.pairs)
            for example in load(source, **settings).examples()
        ]

    return count


@pytest.mark.parametrize(
    "row",
    [
        scored("completions", "response", "overall_score", 2, 9, 6),
        scored("answers", "answer", "rank", 3, 1, 2),
        beside(2, 9, 6),
    ],
)
def test_scored_and_ranked_lists_load_as_they_are_published(row, wins, tmp_path):
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    listed = [{"good": 2, "fair": 1}]
    assert wins([row]) == listed and ("generations" in row or wins(tmp_path / "a.csv") == listed)


@pytest.mark.parametrize(
    "row",
    [
        scored("completions", "response", "stars", 2, 9, 6),
        scored("completions", "body", "score", 2, 9, 6),
        scored("Candidates", "body", "human rank", 3, 1, 2),
        beside(3, 1, 2, column="ranks"),
        beside(3, 1, 2, column="ranking"),
        beside(3, 1, 2, column="humanPlaces"),
        beside(2, 9, 6, column="ranking_scores"),
        scored("responses", "text", "ranking", 3, 1, 2),
        scored("responses", "text", "position", 3, 1, 2),
    ],
)
def test_the_refusal_of_another_list_gives_its_map(row, advised, wins):
    assert wins(advised([row])) == [{"good": 2, "fair": 1}]


@pytest.mark.parametrize(("column", "best"), [("ranking", "lowest"), ("marks", "highest")])
@pytest.mark.parametrize("completions", ["responses", "candidates"])
def test_that_refusal_says_which_way_the_numbers_would_be_read(column, best, completions, load):
    with pytest.raises(UserError, match=f"'{column}' is then read as .*the {best} is best"):
        load([{"prompt": "Q", completions: ["good", "bad"], column: [1, 2]}])


def test_a_mapped_key_of_the_completions_counts_as_read(advised, load):
    source = advised([scored("responses", "text", "ranking", 3, 1, 2)])
    assert load(source).source_stats["mine"].unread_columns == ["responses[].model"]


def test_a_rating_deep_inside_each_completion_is_not_passed_over(advised, wins):
    row = scored("completions", "response", "annotations", *({"honesty": {"Rating": n}} for n in ("2", "5", "N/A")))
    assert wins(advised([row])) == [{"good": 1}]


def test_a_map_that_names_a_key_of_the_completions_is_completed(load, mapped):
    with pytest.raises(UserError, match=r"Set data\.columns\.scores=completions\.stars"):
        load(mapped([scored("completions", "response", "stars", 2, 9, 6)], scores="stars"))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("write", [beside, lambda *scores: scored("completions", "text", "score", *scores)])
def test_a_null_score_leaves_its_completion_out_and_is_counted(write, kind, wins, load, tmp_path):
    rows, path = [write(2, 9, 6), write(2, 9, None), write(None, None, None), write(1, 2, 3)], tmp_path / f"a.{kind}"
    write_jsonl(path, rows) if kind == "jsonl" else parquet.write_table(pa.Table.from_pylist(rows), path)
    assert wins(path, max_dropped=0)[:2] == [{"good": 2, "fair": 1}, {"good": 1}]
    account = load(path).source_stats["mine"]
    assert (account.dropped, account.notes) == ({"blank score": 1}, {"replies left out of a list for a blank score": 1})


def test_a_null_helpfulness_is_counted(load):
    rows = [{"prompt": "Q", "response": text, "helpfulness": n} for text, n in (("a", 1), ("b", None), ("c", 4))]
    assert load(rows, max_dropped=0).summary()["dropped"] == {"blank score": 1}


def test_a_good_and_a_bad_answer_are_a_pair(completions):
    assert completions([{"Question": "Q", "Bad answer": "bad", "Good answer": "good"}]) == [["good", "bad"]]


@pytest.mark.parametrize(
    ("row", "view"),
    [
        ({"Question": "Q", "Wrong reply": "bad", "Right reply (checked)": "good"}, "pairs"),
        ({"id": "7", "Customer": "Q", "loser": "bad", "winner": "good"}, "pairs"),
        ({"Frage": "Q", "Gut": "good", "Schlecht": "bad"}, "pairs"),
        ({"prompt": "Q", "answer": "good", "rejected_answer": "bad"}, "pairs"),
        ({"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, "pairs"),
        ({"data": {"ask": "Q", "won": "good", "lost": "bad"}}, "labels"),
        ({"prompt": "Q", "completion": "good", "user_feedback": "up"}, "labels"),
        ({"problem": "Q", "solution": "good", "source": "a book"}, "targets"),
        ({"问题": "Q", "回答": "good"}, "targets"),
        ({"dialog": GOOD}, "targets"),
    ],
    ids=str,
)
def test_a_refusal_of_unknown_columns_gives_the_map_that_works(row, view, advised, texts):
    prompt, *read = texts(advised([row], view), view)[0]
    assert "Q" in prompt and read == ["good" + END, "bad" + END][: 2 if view == "pairs" else 1]


@pytest.mark.parametrize("columns", [("answer", "solution"), ("response_a", "response_b")])
def test_no_map_is_made_up_for_columns_that_do_not_say_which_completion_is_better(columns, load):
    with pytest.raises(UserError, match="Choose another mode, such as mode="):
        load([{"prompt": "Q"} | dict(zip(columns, ("one", "two"), strict=True))])


def test_an_empty_list_of_answers_leaves_the_prompt_as_it_is(texts):
    assert texts([{"prompt": "Q", "answer": []}], "prompts") == texts([{"prompt": "Q"}], "prompts")

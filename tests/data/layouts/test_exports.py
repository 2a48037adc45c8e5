"""Other trainers' and other sites' rows give the examples of the same pair in the standard columns."""

import json

import pandas as pd
import pytest
from datasets import Dataset

from conf.schema import Columns, Source
from data.corpus.prepare import ExampleSpec
from data.errors import UserError
from tests.data.samples import BEGIN, END, assistant, byte_tokenizer, pair, system, trained_text, user, write_jsonl

Q, GOOD, BAD = user("Q"), assistant("good"), assistant("bad")
EARLIER = [user("Hi"), assistant("Hello")]
SINGLE, LONGER, BRIEFED = pair([Q]), pair([*EARLIER, Q]), pair([system("S"), Q])
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}
RESULT = {"role": "tool", "content": "4"}
OUTPUTS = {"preferred_output": [GOOD], "non_preferred_output": [BAD]}
COMPLETIONS = {"response_1": "bad", "response_2": "good"}


def colossal(*turns):
    return [{"from": turn["role"], "content": turn["content"]} for turn in turns]


def in_parts(*turns):
    return [turn | {"content": [{"type": "text", "text": turn["content"], "image": None}]} for turn in turns]


def flags(a, b, tie):
    return {"winner_model_a": a, "winner_model_b": b, "winner_tie": tie}


PAIRS = {
    "openai": ({"input": {"messages": [Q], "tools": [], "parallel_tool_calls": True}} | OUTPUTS, SINGLE),
    "openai with tools": ({"input": {"messages": [Q], "tools": [TOOL]}} | OUTPUTS, SINGLE | {"tools": [TOOL]}),
    "openai with functions": (
        {"input": {"messages": [Q], "functions": [TOOL["function"]]}} | OUTPUTS,
        SINGLE | {"tools": [TOOL]},
    ),
    "openai without the request": ({"messages": [Q]} | OUTPUTS, SINGLE),
    "swift": ({"messages": [Q, GOOD], "rejected_response": "bad"}, SINGLE),
    "swift, a message": ({"messages": [Q, GOOD], "rejected_response": [BAD]}, SINGLE),
    "swift, whole": ({"messages": [Q, GOOD], "rejected_messages": [Q, BAD], "rejected_response": None}, SINGLE),
    "swift, query": ({"query": "Q", "response": "good", "rejected_response": "bad"}, SINGLE),
    "swift, history": (
        {"history": [["Hi", "Hello"]], "query": "Q", "response": "good", "rejected_response": "bad"},
        LONGER,
    ),
    "swift, exchanges": (
        {"system": "S", "conversation": [{"human": "Q", "assistant": "good"}], "rejected_response": "bad"},
        BRIEFED,
    ),
    "llama-factory": ({"chosen_messages": [*EARLIER, Q, GOOD], "rejected_messages": [*EARLIER, Q, BAD]}, LONGER),
    "responses": ({"prompt": "Q", "chosen_response": "good", "rejected_response": "bad"}, SINGLE),
    "colossal": ({"context": colossal(*EARLIER, Q), "chosen": colossal(GOOD), "rejected": colossal(BAD)}, LONGER),
    "arena 33k": ({"conversation_a": [Q, BAD], "conversation_b": [Q, GOOD], "winner": "model_b"}, SINGLE),
    "arena 55k": ({"prompt": '["Q"]', "response_a": '["good"]', "response_b": '["bad"]'} | flags(1, 0, 0), SINGLE),
    "arena 140k": (
        {"conversation_a": in_parts(Q, GOOD), "conversation_b": in_parts(Q, BAD), "winner": "model_a"},
        SINGLE,
    ),
    "a model's name": ({"prompt": "Q", "model_a": "m", "model_b": "n", "winner": "n"} | COMPLETIONS, SINGLE),
    "helpsteer 2": (
        {"prompt": "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nQ", "preference_strength": 2} | COMPLETIONS,
        LONGER,
    ),
    "helpsteer 3": (
        {"context": [*EARLIER, Q], "response1": "good", "response2": "bad", "overall_preference": -1},
        LONGER,
    ),
}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(("row", "standard"), PAIRS.values(), ids=PAIRS)
def test_an_export_is_read_with_no_settings_and_through_the_template(row, standard, kind, texts, tmp_path):
    path = tmp_path / f"rows.{kind}"
    if kind == "csv":
        cells = {name: json.dumps(cell) if isinstance(cell, list | dict) else cell for name, cell in row.items()}
        pd.DataFrame([cells]).to_csv(path, index=False)
    else:
        write_jsonl(path, [row]) if kind == "jsonl" else pd.DataFrame([row]).to_parquet(path)
    assert texts(path) == texts([standard])


@pytest.mark.parametrize("name", ["openai", "openai without the request", "swift", "arena 55k", "helpsteer 3"])
def test_an_exported_pair_serves_the_other_modes(name, texts):
    row, standard = PAIRS[name]
    for view in ("labels", "targets", "prompts"):
        assert texts([row], view) == texts([standard], view), view


def test_a_new_layouts_text_stays_text_without_a_template_or_when_asked_to(texts):
    rows = [{"prompt": "Q", "winner": 2} | COMPLETIONS]
    assert texts(rows, chat=False) == texts([pair()])
    assert texts(rows, tokenizer=byte_tokenizer()) == [["Q", "good</s>", "bad</s>"]]


def test_sft_trains_all_of_swifts_conversation_and_holds_out_what_dpo_does(corpora, texts, tokenizer):
    talks = [[user(f"Hi {number}."), assistant("Hello"), Q, GOOD] for number in range(30)]
    rows = [{"messages": talk, "rejected_response": "bad"} for talk in talks]
    assert texts(rows, "targets") == texts([{"messages": talk} for talk in talks], "targets")
    sft, dpo = (corpora(rows, view, eval_fraction=0.3)[1].column("prompt_ids") for view in ("targets", "pairs"))
    assert sft and [tokenizer.decode(ids).split(".")[0] for ids in sft] == [
        tokenizer.decode(ids).split(".")[0] for ids in dpo
    ]


def test_swifts_rejected_completion_may_be_a_list_of_one(texts):
    assert texts([{"messages": [Q, GOOD], "rejected_response": ["bad"]}]) == texts([SINGLE])
    with pytest.raises(UserError, match="its own row"):
        texts([{"messages": [Q, GOOD], "rejected_response": ["bad", "worse"]}])


def test_an_overlong_swift_pair_loses_its_oldest_turns_and_keeps_both_completions(texts):
    rows = [{"messages": [user("x" * 50), assistant("Hello"), Q, GOOD], "rejected_response": "bad"}]
    assert texts(rows, max_length=24) == texts([SINGLE])


def test_conversations_that_part_at_the_first_completion_train_each_models_turns(load, tokenizer):
    sides = [[user("Hi"), assistant(name), Q, assistant(name * 2)] for name in "ab"]
    whole = {"conversation_a": sides[0], "conversation_b": sides[1], "winner": "model_b"}
    listed = {"prompt": '["Hi","Q"]', "response_a": '["a","aa"]', "response_b": '["b","bb"]'} | flags(0, 1, 0)
    (example,) = load([whole]).examples()
    assert [trained_text(tokenizer, example.responses[at]) for at in example.pairs[0]] == [
        f"b{END}bb{END}",
        f"a{END}aa{END}",
    ]
    assert load([listed]).examples() == [example]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [Q, CALL, RESULT, GOOD], "rejected": [Q, BAD]},
        {"messages": [Q, CALL, RESULT, GOOD], "rejected_messages": [Q, BAD]},
        {"messages": [Q, CALL, RESULT, GOOD], "rejected_response": [BAD]},
    ],
)
def test_whole_conversations_may_differ_in_their_use_of_tools(row, texts):
    assert texts([row]) == texts([pair([Q], [CALL, RESULT, GOOD], [BAD])])


def test_helpsteers_rated_completions_form_pairs_by_prompt(load, texts):
    rated = [("Q", "bad", 1), ("R", "x", 3), ("Q", "good", 4), ("R", "y", 3)]
    rows = [dict(zip(("prompt", "response", "helpfulness"), row, strict=True)) for row in rated]
    assert texts(rows) == texts([SINGLE])
    assert load(rows).summary()["dropped"] == {"no reply is better than another": 2}
    best = [{"messages": [user(question), assistant(answer)]} for question, answer in (("Q", "good"), ("R", "x"))]
    assert texts(rows, "targets") == texts(best, "targets")


def test_xtuners_exchanges_are_a_conversation_and_a_lone_output_is_a_document(texts):
    rows = [{"conversation": [{"system": "S", "input": "Hi", "output": "Hello"}, {"input": "Q", "output": "good"}]}]
    assert texts(rows, "targets") == texts([{"messages": [system("S"), *EARLIER, Q, GOOD]}], "targets")
    for row in ({"conversation": [{"system": "", "input": "", "output": "good"}]}, {"messages": [GOOD]}):
        assert texts([row], "targets") == [[BEGIN, "good" + END]]


@pytest.mark.parametrize("spell", [lambda rows: "\n".join(map(json.dumps, rows)), json.dumps])
def test_a_row_may_be_a_bare_list_of_messages(spell, texts, tmp_path):
    talks = [[Q, GOOD], [*EARLIER, Q, BAD]]
    (tmp_path / "a.jsonl").write_text(spell(talks))
    assert texts(tmp_path / "a.jsonl", "targets") == texts([{"messages": talk} for talk in talks], "targets")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"ask": [Q], "chosen": [GOOD], "rejected": [BAD]}, r"no shared prompt.*not read: \['ask'\].*columns\.prompt"),
        ({"ask": "Q", "winner": "A"} | COMPLETIONS, r"no prompt column.*not read: \['ask'\].*columns\.prompt"),
        ({"messages": [Q], "rejected_response": "bad"}, "does not end with a reply"),
        ({"conversation_a": [Q, GOOD], "conversation_b": [user("R"), BAD], "winner": "A"}, "different prompts"),
    ],
)
def test_a_refusal_names_the_true_cause(row, reason, load):
    with pytest.raises(UserError, match=f"(?s){reason}"):
        load([row])


@pytest.mark.parametrize("kind", ["jsonl", "csv", "flat"])
def test_a_column_map_reaches_into_objects_and_lists(kind, load, texts, tmp_path):
    rows = [{"id": 1, "data": {"ask": "Q", "replies": [{"text": "good"}, {"text": "bad"}], "mood": "calm"}}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    if kind != "jsonl":
        (pd.DataFrame if kind == "csv" else pd.json_normalize)(rows).to_csv(path := tmp_path / "a.csv", index=False)
    columns = Columns(prompt="data.ask", chosen="data.replies.0.text", rejected="data.replies.1.text")
    assert texts(Source(path=str(path), columns=columns, chat=False)) == texts([pair()])
    assert load(Source(path=str(path), columns=columns)).source_stats["mine"].unread_columns == ["data.mood", "id"]
    with pytest.raises(UserError, match=r"no column 'data\.asks'.*'data\.ask'"):
        load(Source(path=str(path), columns=Columns(prompt="data.asks")))


def test_a_rows_template_options_are_read_without_those_of_other_rows(load, tmp_path):
    given = [{"effort": "low"}, {"think": False}, None]
    rows = [{"prompt": [Q], "chat_template_kwargs": options} for options in given]
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    for source in (rows, tmp_path / "a.parquet", tmp_path / "a.csv"):
        contexts = map(json.loads, load(source, ExampleSpec("prompts")).column("context"))
        assert [context["record"].get("options") for context in contexts] == given


def test_the_unread_keys_of_openais_request_are_named(load):
    request = {"messages": [Q], "tools": [], "parallel_tool_calls": True, "seed": 1}
    assert load([{"input": request} | OUTPUTS]).source_stats["mine"].unread_columns == ["input.seed"]

"""Messages as other trainers spell them."""

import json

import pandas as pd
import pytest

from data.errors import BadValue, UserError
from data.layouts.messages import as_turns, unread_keys
from data.layouts.tools import as_tools
from tests.data.samples import BEGIN, END, assistant, byte_tokenizer, pair, trained_text, user
from tests.data.tokens.shipped import TOOLS, call, result, shipped_tokenizer

OSLO, LIMA = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Oslo", "Lima"))
OFF = [{"weight": 0}, {"weight": "0"}, {"loss": False}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"step_loss_mask": 0}]
OFF += [{"loss_scale": 0}, {"trainable": False}, {"train": False}, {"training": "false"}, {"masked": True}]
OFF += [{"train_on_turn": False}, {"learn": False}, {"output_with_loss": False}]


def corrected(mark):
    return [user("Q"), assistant("bad") | mark, user("Again"), assistant("good")]


@pytest.mark.parametrize("mark", OFF, ids=str)
def test_a_marked_turn_is_context_only(mark, texts):
    expected = [f"{BEGIN}<|user|>Q{END}<|assistant|>bad{END}<|user|>Again{END}<|assistant|>", "good" + END]
    assert texts([{"messages": corrected(mark)}], "targets") == [expected]


@pytest.mark.parametrize("mark", [{"weight": 1}, {"loss": True}, {"masked": False}, {"weight": None}], ids=str)
def test_a_turn_marked_to_be_trained_is_trained(mark):
    assert as_turns(corrected(mark)) == corrected({}) and unread_keys(corrected(mark)) == set()


@pytest.mark.parametrize("family", [None, "qwen3", "glm4_7"])
@pytest.mark.parametrize("view", ["targets", "labels"])
def test_marks_hold_at_the_start_in_the_middle_and_at_the_end_of_a_completion(view, family, load):
    tokenizer = shipped_tokenizer(family) if family else byte_tokenizer()
    turns = [[assistant(f"A{at}") | {"weight": at % 2}, user("More")] for at in range(5)]
    row = {"prompt": [user("Q")], "completion": [turn for both in turns for turn in both][:-1], "label": 1}
    examples = load([row], view, tokenizer=tokenizer, chat=bool(family)).examples()
    trained = "".join(trained_text(tokenizer, path) for example in examples for path in example.paths)
    assert [f"A{at}" in trained for at in range(5)] == [False, True, False, True, False]


def test_a_row_with_no_turn_to_train_is_left_out_by_design(load):
    off = assistant("bad") | {"loss": False}
    rows = [{"messages": [user("Q"), off], "label": 1}] * 3 + [{"messages": [user("Q"), assistant("A")], "label": 1}]
    for view in ("targets", "labels"):
        assert load(rows, view).summary()["dropped"] == {"no turn is marked to be trained": 3}


def test_a_marked_turn_stays_context_when_it_is_merged_with_a_trained_one(load, tokenizer):
    given = [user("Q"), assistant("Well,") | {"weight": 0}, assistant("good")]
    unclear = [user("Q"), assistant("good") | {"weight": 0}, assistant("good")]
    corpus = load([{"messages": given}, {"messages": unclear}], "targets")
    ((response,),) = [example.responses for example in corpus.examples()]
    assert tokenizer.decode(response.ids) == "Well,\n\ngood" + END
    assert trained_text(tokenizer, response) == "\n\ngood" + END
    assert corpus.summary()["dropped"] == {"a marked turn cannot be told from its neighbour": 1}


def test_an_overlong_conversation_does_not_train_a_marked_turn_once_it_is_the_first(load, tokenizer):
    turns = [user("x" * 50), assistant("old"), *corrected({"weight": 0})]
    (example,) = load([{"messages": turns}], "targets", max_length=40, overlong="truncate").examples()
    assert trained_text(tokenizer, example.responses[0]) == "good" + END and "bad" in tokenizer.decode(example.prompt)


def test_a_marked_call_stays_context_where_tools_become_text(load, tokenizer):
    turns = [user("Rain?"), call("Oslo") | {"loss": False}, result("dry"), assistant("No.")]
    (example,) = load([{"messages": turns}], "targets").examples()
    assert trained_text(tokenizer, example.responses[0]) == "No." + END


def parts(role, weight, *typed):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in typed], "loss_weight": weight}


SPELLINGS = {
    "typed parts": [
        parts("user", 0.0, ("text", "Ra"), ("text", "in?")),
        parts("assistant", 1.0, ("reasoning", "Hm."), ("tool_call", OSLO), ("tool_call", LIMA)),
        *(parts("tool", 0.0, ("text", text)) for text in ("dry", "wet")),
        parts("assistant", 1.0, ("text", "No.")),
    ],
    "a role for each call": [
        user("Rain?"),
        {"role": "tool_call", "content": OSLO, "reasoning_content": "Hm."},
        {"role": "tool_call", "content": LIMA},
        *({"role": "tool_response", "content": text} for text in ("dry", "wet")),
        assistant("No."),
    ],
    "from and content, with nulls": [
        {"from": "human", "content": "Rain?", "value": None, "tool_calls": None, "weight": None},
        {"from": "gpt", "content": None, "tool_calls": [OSLO, LIMA], "reasoning_content": "Hm.", "thinking": None},
        *({"from": "observation", "content": None, "value": text, "name": None} for text in ("dry", "wet")),
        {"from": "bot", "content": [{"type": "text", "text": "No.", "image": None}], "mood": None},
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_trainers_spellings_give_the_same_turns(name):
    thinking = call("Oslo", "Lima") | {"reasoning_content": "Hm."}
    assert as_turns(SPELLINGS[name]) == [user("Rain?"), thinking, result("dry"), result("wet"), assistant("No.")]
    assert unread_keys(SPELLINGS[name]) == set()


def test_a_part_that_is_not_text_is_refused():
    with pytest.raises(BadValue, match="only text and images can be trained on"):
        as_turns([parts("user", 0, ("input_file", "a.pdf"))])


def test_keys_that_are_not_followed_are_unread():
    turns = [
        user("Q") | {"loss": True},
        assistant("A") | {"mood": "calm", "weight": 0.5, "name": "Al", "reasoning": True},
    ]
    assert unread_keys({"messages": turns, "id": 1}) == {"loss", "mood", "weight", "reasoning"}
    assert as_turns(turns) == [user("Q"), assistant("A") | {"name": "Al"}]


def test_an_unread_key_in_any_row_gets_a_warning(load, caplog):
    rows = [pair([user("Q")], [assistant("A") | extra], [assistant("B")]) for extra in ({}, {"mood": "calm"})]
    assert len(load(rows)) == 2 and "chosen[].mood" in caplog.text


def test_the_nulls_of_other_rows_keys_reach_neither_a_schema_nor_a_call(texts):
    (function,) = [tool["function"] for tool in TOOLS]
    properties = {"city": function["parameters"]["properties"]["city"] | {"default": None}, "item": None}
    filled = function | {"strict": None, "parameters": function["parameters"] | {"properties": properties}}
    called = assistant("") | {"tool_calls": [{"name": "weather", "arguments": {"city": "Oslo", "item": None}}]}
    rows = [
        {"messages": [user("Rain?"), turn], "tools": tools}
        for turn, tools in ((called, [filled]), (call("Oslo"), TOOLS))
    ]
    first, second = texts(rows, "targets", tokenizer=shipped_tokenizer("qwen2_5"))
    assert first == second


def test_a_null_that_a_tool_means_is_kept(texts):
    schema = {"name": "f", "parameters": {"properties": {"unit": {"default": None}}}}
    assert as_tools([schema])[0]["function"] == schema
    called = assistant("") | {"tool_calls": [{"name": "f", "arguments": {"unit": None}}]}
    row = {"messages": [user("Q"), called], "tools": [schema]}
    assert '{"unit": null}' in texts([row], "targets", tokenizer=shipped_tokenizer("qwen2_5"))[0][1]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_tables_cells_are_messages_and_tools_whichever_key_comes_first(kind, texts, tmp_path):
    rows = [pair([{"id": 1} | user("Q")], [{"reasoning": "T"} | assistant("A")], {"id": 2} | assistant("B"))]
    rows[0]["tools"] = TOOLS
    path, frame, tokenizer = tmp_path / f"a.{kind}", pd.DataFrame(rows), shipped_tokenizer("qwen3")
    (frame.to_csv if kind == "csv" else frame.to_excel)(path, index=False)
    assert texts(path, tokenizer=tokenizer) == texts(rows, tokenizer=tokenizer)


def test_a_cell_of_other_objects_stays_text_and_one_of_broken_messages_is_refused(texts, tmp_path):
    def table(completion):
        pd.DataFrame([pair(chosen=completion)]).to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv"

    for completion in (
        '[{"name": "Al", "role": "user"}]',
        '[{"name": "Al", "role": "user"',
        json.dumps({"a": [user("Q")]}),
    ):
        assert texts(table(completion))[0][1] == completion + END
    with pytest.raises(UserError, match="looks like messages"):
        texts(table("[{'ids': array([1]), 'role': 'assistant', 'content': 'A'}]"))


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_calls_arguments_are_read_under_their_other_names(key):
    assert as_turns([assistant("") | {"tool_calls": [{"name": "weather", key: {"city": "Oslo"}}]}]) == [call("Oslo")]


def test_a_call_is_not_trained_without_arguments_that_it_holds_elsewhere():
    with pytest.raises(BadValue, match=r"\['city'\] and no arguments"):
        as_turns([assistant("") | {"tool_calls": [{"name": "weather", "city": "Oslo"}]}])
    (message,) = as_turns([assistant("") | {"tool_calls": [{"name": "time", "id": "1", "type": "function"}]}])
    assert message["tool_calls"][0]["function"]["arguments"] == {}


@pytest.mark.parametrize("best", [assistant("A") | {"reasoning": "T"}, call("Oslo") | {"content": "Let me see."}])
def test_a_message_that_holds_its_score_keeps_its_reasoning_and_its_calls(best, texts):
    row = {"prompt": [user("Q")], "responses": [assistant("B") | {"score": 1}, best | {"score": 2}]}
    tokenizer = shipped_tokenizer("qwen3")
    assert texts([row], tokenizer=tokenizer) == texts(
        [pair([user("Q")], [best], [assistant("B")])], tokenizer=tokenizer
    )


def test_the_keys_beside_a_scored_text_are_unread(load):
    completions = [{"text": "A", "score": 2, "reasoning": "It is right."}, assistant("B") | {"score": 1}]
    assert load([{"prompt": "Q", "responses": completions}]).source_stats["mine"].unread_columns == [
        "responses[].reasoning"
    ]


def test_an_exchanges_mark_and_reasoning_are_its_answers_and_its_other_keys_are_unread(load, texts):
    exchanges = [{"input": "Q", "output": "bad", "loss": False}, {"input": "Again", "output": "good"}]
    exchanges[1] |= {"reasoning": "T", "mood": "calm"}
    turns = [*corrected({"weight": 0})[:-1], assistant("good") | {"reasoning": "T"}]
    given = {"view": "targets", "tokenizer": shipped_tokenizer("qwen3")}
    assert texts([{"conversation": exchanges}], **given) == texts([{"messages": turns}], **given)
    assert load([{"conversation": exchanges}], **given).source_stats["mine"].unread_columns == ["conversation[].mood"]


@pytest.mark.parametrize(
    ("marks", "mark", "unread"),
    [
        ([{"train": False}, {"weight": 0}], {"weight": 0}, []),
        ([{"train": True}, {}], {}, []),
        ([{"train": False}, {"mood": "calm"}], {}, ["messages[].content[].mood", "messages[].content[].train"]),
    ],
)
def test_a_mark_on_all_parts_is_the_turns_and_one_on_some_is_unread(marks, mark, unread, load, texts):
    content = [{"type": "text", "text": text} | own for text, own in zip(("b", "ad"), marks, strict=True)]
    rows = [{"messages": corrected({"content": content})}]
    assert texts(rows, "targets") == texts([{"messages": corrected(mark)}], "targets")
    assert load(rows, "targets").source_stats["mine"].unread_columns == unread


def test_a_part_that_is_text_is_read_without_a_type():
    assert as_turns([user([{"text": "Q"}])]) == [user("Q")]


def test_a_text_in_an_unknown_form_is_not_said_to_be_untrainable():
    with pytest.raises(BadValue, match="Join its texts"):
        as_turns([assistant(["Q"])])


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"a": "é"}, '{"a": "é"}'),
        ([{"a": 1}, 2], '[{"a": 1}, 2]'),
        ([{"id": 1, "text": "hi"}], '[{"id": 1, "text": "hi"}]'),
        ([{"type": "flight"}], '[{"type": "flight"}]'),
        (["a", "b"], '["a", "b"]'),
        ([{"text": "hi"}], "hi"),
    ],
)
def test_a_tools_result_may_be_json(result, text):
    as_part = {"role": "user", "content": [{"type": "tool_result", "content": result}]}
    assert as_turns([{"role": "tool", "content": result}, as_part]) == [{"role": "tool", "content": text}] * 2

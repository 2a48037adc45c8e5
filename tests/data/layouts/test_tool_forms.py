"""However a row spells its tool use, the model is trained on what its template makes of the standard form."""

import json

import pandas as pd
import pytest

from data.layouts.detection import RowReader
from data.reading.rows import Row
from tests.data.samples import assistant, system, user
from tests.data.tokens.shipped import shipped_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ABOUT = {"name": "weather", "description": "Tells the weather."}
FUNCTION = ABOUT | {"parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
ASKED, DONE = user("Rain?"), assistant("In Lima.")
CALLING = assistant("") | {"tool_calls": [{"type": "function", "function": call} for call in CALLS]}
RESULTS = [{"role": "tool", "content": text} for text in ("dry", "wet")]
STANDARD = [system("Be brief."), ASKED, CALLING, *RESULTS, DONE]


def hermes(listing, spell=json.dumps, answerer="tool"):
    told = f"Be brief. Signatures are in <tools></tools> tags:\n<tools>\n{listing}\n</tools>\nAnswer in this form:"
    told = told.replace(
        "Answer in this form:", "Put calls in <tool_call></tool_call>:\n<tool_call>\n{...}\n</tool_call>"
    )
    return [
        system(told),
        ASKED,
        assistant("\n".join(f"<tool_call>\n{spell(call)}\n</tool_call>" for call in CALLS)),
        {"role": answerer, "content": "<tool_response>\ndry\n</tool_response>\n<tool_response>\nwet\n</tool_response>"},
        DONE,
    ]


def encoded(times, value):
    return encoded(times - 1, json.dumps(value)) if times else value


def with_calls(calls):
    return [*STANDARD[:2], assistant(None) | {"tool_calls": calls}, *STANDARD[3:]]


def in_blocks(text, use, result):
    uses = [use(f"id{at}", call) for at, call in enumerate(CALLS)]
    results = [result(f"id{at}", turn["content"]) for at, turn in enumerate(RESULTS)]
    turns = [user([text("Rain?")]), assistant(uses), user(results), assistant([text("In Lima.")])]
    return {"system": [text("Be brief.")], "messages": turns}


ROWS = {
    "hermes": {"tools": json.dumps(TOOLS), "messages": hermes(json.dumps(TOOLS))},
    "hermes, in Python's spelling": {"tools": TOOLS, "messages": hermes(repr(TOOLS), repr)},
    "hermes, without the column": {"messages": hermes(json.dumps(TOOLS))},
    "results as a user's turn, without the column": {"messages": hermes(json.dumps(TOOLS), answerer="user")},
    "qwen's rendering": {"tools": TOOLS, "messages": hermes(json.dumps(TOOLS[0]), answerer="user")},
    "a schema in the system prompt": {
        "tools": TOOLS,
        "messages": [system("Be brief.\n" + json.dumps(FUNCTION, indent=2)), *STANDARD[1:]],
    },
    "encoded twice": {
        "tools": encoded(2, [ABOUT | {"parameters": json.dumps(SCHEMA)}]),
        "messages": with_calls([call | {"arguments": encoded(2, call["arguments"])} for call in CALLS]),
    },
    "functions": {"functions": [FUNCTION], "messages": STANDARD},
    "anthropic": {"tools": [ABOUT | {"input_schema": SCHEMA}]}
    | in_blocks(
        lambda text: {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}},
        lambda id, call: {"type": "tool_use", "id": id, "name": call["name"], "input": call["arguments"]},
        lambda id, text: {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}]},
    ),
    "bedrock": {"toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]}}
    | in_blocks(
        lambda text: {"text": text},
        lambda id, call: {"toolUse": {"toolUseId": id, "name": call["name"], "input": call["arguments"]}},
        lambda id, text: {"toolResult": {"toolUseId": id, "content": [{"text": text}]}},
    ),
}


@pytest.fixture
def check(load, tmp_path):
    """Compares a row's tokens, from JSON and from a table, with the library's rendering of these turns."""
    tokenizer = shipped_tokenizer("qwen2_5")

    def compare(row, turns):
        pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
        expected = tokenizer.apply_chat_template(turns, tools=TOOLS, tokenize=False)
        for source in ([row], tmp_path / "a.csv"):
            corpus = load(source, "targets", tokenizer=tokenizer, max_length=4000)
            (example,) = corpus.examples()
            assert tokenizer.decode(example.prompt + example.responses[0].ids) == expected
            assert corpus.source_stats["mine"].unread_columns == []

    return compare


@pytest.mark.parametrize("name", ROWS)
def test_tool_use_is_trained_in_the_templates_form_once(name, check):
    check(ROWS[name], STANDARD)


@pytest.mark.parametrize("spell", [json.dumps, list])
def test_xlams_answers_are_calls(spell, check):
    check({"query": "Rain?", "answers": spell(CALLS), "tools": json.dumps([FUNCTION])}, [ASKED, CALLING])


def read(row):
    return RowReader(view="targets").read(Row(row, "rows", "row 1"))


@pytest.mark.parametrize(
    "text",
    ["<tool_call>\n{oops\n</tool_call>", '{"name": "Al", "age": 3}', "[]", f"<think>{json.dumps(CALLS)}</think>No."],
)
def test_a_completion_that_is_no_call_stays_text(text):
    assert read({"messages": [ASKED, assistant(text)], "tools": TOOLS}).completions == [[assistant(text)]]


def test_a_tagged_call_needs_no_arguments():
    ((completion,),) = read(
        {"messages": [ASKED, assistant('<tool_call>{"name": "time"}</tool_call>')], "tools": TOOLS}
    ).completions
    assert [call["function"] for call in completion["tool_calls"]] == [{"name": "time", "arguments": {}}]


def test_a_row_without_the_column_or_a_result_has_the_same_form(check):
    check({"messages": hermes(json.dumps(TOOLS))[:3]}, STANDARD[:3])


def test_tags_that_are_only_spoken_of_stay_text():
    turns = [system("Explain <tools></tools>."), ASKED, assistant('<tool_call>{"name": "time"}</tool_call> is a call.')]
    record = read({"messages": turns})
    assert (record.prompt + record.completions[0], record.tools) == (turns, None)


def test_reasoning_json_results_and_text_beside_blocks_keep_their_order():
    reasoning = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}
    use = {"toolUse": {"toolUseId": "7", "name": "weather", "input": {}}}
    result = {"toolResult": {"toolUseId": "7", "content": [{"json": {"mm": 3}}]}}
    turns = [ASKED, assistant([reasoning, {"text": "One moment."}, use]), user([result, {"text": "Well?"}]), DONE]
    call = {"type": "function", "function": {"name": "weather", "arguments": {}}, "id": "7"}
    assert read({"messages": turns}).prompt[1:] == [
        assistant("One moment.") | {"tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "content": '{"mm": 3}', "tool_call_id": "7"},
        user("Well?"),
    ]

"""Rows that went through Arrow give the text that they gave before."""

import pyarrow as pa
import pytest
from datasets import Dataset, Features, Json, List
from pyarrow import parquet

from tests.data.samples import assistant, family_tokenizer, pair, user, write_jsonl


def calling(name, **arguments):
    """Its keys are in alphabetical order, into which older releases of pyarrow put them as they build a table."""
    schema = {"properties": {key: {"type": "string"} for key in arguments}, "type": "object"}
    call = {"function": {"arguments": arguments, "name": name}, "type": "function"}
    return {
        "messages": [user("Q"), {"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"function": {"name": name, "parameters": schema}, "type": "function"}],
    }


ROWS = [calling("weather", city="Oslo"), calling("send", content="Hi", role="admin"), calling("time")]


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.parquet": parquet.write_table,
    "a.arrow": write_stream,
    "saved": lambda table, path: Dataset(table).save_to_disk(path),
    "a.jsonl": lambda table, path: Dataset(table).to_json(path),
}


@pytest.fixture
def rendered(texts):
    tokenizer = family_tokenizer("qwen2_5")
    return lambda source: texts(source, "targets", tokenizer=tokenizer)


@pytest.mark.parametrize("name", WRITERS)
def test_nulls_for_other_rows_keys_never_reach_the_text(name, rendered, tmp_path):
    table = pa.Table.from_pylist(ROWS)
    assert table.to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["role"] is None
    WRITERS[name](table, tmp_path / name)
    assert rendered(tmp_path / name) == rendered(ROWS)


@pytest.mark.parametrize("name", ["a.parquet", "saved", "a.jsonl"])
def test_a_null_that_the_user_wrote_stays_where_the_format_can_tell(name, rendered, tmp_path):
    rows = [calling("weather", city=None), calling("price", item="tea")]
    dataset = Dataset.from_list(rows, Features(messages=List(Json()), tools=List(Json())))
    writers = {"a.parquet": dataset.to_parquet, "saved": dataset.save_to_disk}
    writers.get(name, lambda path: write_jsonl(path, rows))(tmp_path / name)
    assert rendered(tmp_path / name) == rendered(rows)
    assert '{"city": null}' in rendered(tmp_path / name)[0][1]


def test_a_message_whose_content_is_null_is_an_empty_completion(load, tmp_path):
    rows = [pair([user("Q")], [assistant(text)], [assistant("bad")]) for text in ("good", None)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet").summary()["dropped"] == {"empty reply": 1}


@pytest.mark.parametrize("paired", [False, True])
def test_nulls_for_a_tools_optional_arguments_do_not_reach_the_text_through_json(paired, texts, tmp_path):
    tools = calling("find", city="", item="")["tools"]
    talks = [calling("find", **{key: "tea"})["messages"] for key in ("city", "item")]
    rows = [
        {"chosen": talk, "rejected": [user("Q"), assistant("No.")]} if paired else {"messages": talk} for talk in talks
    ]
    rows = [row | {"tools": tools} for row in rows]
    Dataset(pa.Table.from_pylist(rows)).to_json(tmp_path / "a.jsonl")
    given = {"view": "targets", "tokenizer": family_tokenizer("qwen2_5")}
    assert '"item":null' in (tmp_path / "a.jsonl").read_text()
    assert texts(tmp_path / "a.jsonl", **given) == texts(rows, **given)

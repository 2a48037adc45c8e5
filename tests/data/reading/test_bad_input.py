import gzip
import json

import pytest
from datasets import Dataset

from conf.schema import Columns, Source
from data.errors import UserError
from tests.data.samples import END, assistant, numbered_pairs, pair, user, write_jsonl

GOOD = json.dumps(pair()) + "\n"
HEADER = "prompt,chosen,rejected\n"


def third(row):
    return GOOD * 2 + json.dumps(row) + "\n"


# For each file: its content, then the place, what was found and the remedy that the message must hold.
FAULTS = {
    "cut.jsonl": (GOOD * 2 + '{"prompt": "Oops\n' + GOOD, "line 3", "Oops", "Fix"),
    "unclosed.jsonl": (GOOD + '\n{"prompt": "Oops"\n' + GOOD, "line 3", "Oops", "Fix"),
    "list.jsonl": (third([1, 2]), "line 3", "[1, 2]", "object"),
    "array.json": (f"[\n{GOOD}{GOOD}]", "line 3", "expected ','", "Fix"),
    "bytes.jsonl": (
        "é".join(third(pair("\0")).split("Q")).encode().replace(b"\\u0000", b"\x81"),
        "line 3",
        "undecodable",
        "UTF-8",
    ),
    "role.jsonl": (third(pair([{"role": "robot", "content": "Q"}])), "line 3", "robot", "Use system"),
    "video.jsonl": (third(pair([user([{"type": "video"}])])), "line 3", "video", "Remove"),
    "columns.jsonl": ('{"ask": "Q", "won": "A"}', "line 1", "'ask', 'won'", "data.columns"),
    "unpaired.jsonl": ('{"prompt": "Q", "completion": "A"}', "line 1", "no pair", "another mode"),
    "label.csv": ("prompt,completion,label\n\nQ,B,maybe\n", "line 3", "maybe", "yes/no"),
    "scores.jsonl": ('{"prompt": "Q", "responses": ["a", "b"], "scores": [1]}', "line 1", "1 scores", "Give"),
    "inf.jsonl": ('{"prompt": "Q", "responses": ["a", "b"], "scores": [1, Infinity]}', "line 1", "inf", "finite"),
    "wide.csv": (HEADER + '"Q\nQ",a,b\nQ,yes, sir,no\n', "line 4", "4 cells", "double quotes"),
    "narrow.csv": (HEADER + "Q,a,b\nQ,a\n", "line 3", "2 cells", "Give each column"),
    "quote.csv": (HEADER + 'Q,a,b\nQ,"a,b\nQ,a,b\n', "line 3", "not a valid table row", "Close"),
    "twice.csv": ("prompt,chosen,Chosen\n", "line 1", "chosen", "Rename"),
    "deep.jsonl": (GOOD * 2 + '{"a":' * 100_000, "line 3", "64 levels", "Flatten"),
    "nested.jsonl": (GOOD * 2 + '{"a":' * 65 + "1" + "}" * 65, "line 3", "64 levels", "Flatten"),
    "deep_cell.jsonl": (third(pair() | {"tools": "[" * 99 + "]" * 99}), "line 3", "64 levels", "Flatten"),
    "turns.jsonl": (third(pair([user("Q"), assistant("A")] * 500)), "line 3", "1,001 turns", "at most"),
    "replies.jsonl": (json.dumps({"prompt": "Q", "responses": ["a"] * 1001}), "line 1", "1,001", "at most"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "cannot be read", "complete"),
    "text.parquet": (GOOD, "cannot be read as parquet", "extension"),
    "book.xls": ("", "not a data file", ".xlsx"),
    "book.xlsx": (HEADER, "cannot be read as xlsx", "save it as"),
    "false.jsonl": (third(pair() | {"chat_template_kwargs": {"think": "false"}}), "line 3", "think", "without quotes"),
    "options.jsonl": (third(pair() | {"chat_template_kwargs": "fast"}), "line 3", "fast", "JSON object"),
    "nested.json": ('{"id": 1, "data": {"ask": "Q"}}', "line 1", "'data.ask'", "data.columns"),
    "empty.jsonl": ("", "no training examples", "Add rows"),
    "header.csv": (HEADER, "no training examples", "Add rows"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_the_file_the_place_the_finding_and_the_remedy(name, load, tmp_path):
    content, *parts = FAULTS[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError) as caught:
        load(tmp_path / name)
    assert [part for part in (name, *parts) if part not in str(caught.value)] == []
    assert len(str(caught.value)) < 700


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_row_over_the_size_limit_is_refused(name, load, tmp_path, monkeypatch):
    for module in ("rows", "columnar"):
        monkeypatch.setattr(f"data.reading.{module}.MAX_ROW_CHARS", 1000)
    rows = Dataset.from_list([pair(), pair("q" * 1001)])
    {"a.jsonl": rows.to_json, "a.csv": rows.to_csv, "a.parquet": rows.to_parquet}[name](tmp_path / name)
    with pytest.raises(UserError, match=r"(line|row) \d: the row is over 1,000 characters"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("path", "message"),
    [("no.jsonl", "does not exist"), ("no*.csv", "No file matches"), ("", "no data files")],
)
def test_a_path_without_data_is_named(path, message, load, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path / path)


def test_a_wrong_column_map_or_layout_is_named(load, tmp_path):
    path = str(write_jsonl(tmp_path / "a.jsonl", [pair()]))
    with pytest.raises(UserError, match=r"no column 'won'.*columns\.chosen"):
        load(Source(path=path, columns=Columns(chosen="won")))
    with pytest.raises(UserError, match=r"no layout 'pairs'.*pair, hh"):
        load(Source(path=path, layout="pairs"))


def test_unusable_rows_are_dropped_and_counted_by_reason_with_a_warning(load, caplog):
    diverging = pair("Q", [user("A"), assistant("x")], [user("B"), assistant("y")])
    unusable = [pair("Q", "a", "a"), pair("Q", " "), pair("Q", "a", None), pair(""), diverging]
    unusable += [pair("Q<|user|>"), pair("Q", f"a{END}b"), pair("Q\ud800")]
    summary = load(numbered_pairs(8) + unusable, max_dropped=0.5).summary()
    assert (summary["rows"], summary["examples"]) == (16, 8)
    assert summary["dropped"] == {
        "identical replies": 1,
        "empty reply": 2,
        "empty prompt": 1,
        "sides differ before the last turn": 1,
        "control token in the text": 2,
        "half of a surrogate pair in the text": 1,
    }
    assert "left out 8 of 16 training rows" in caplog.text and "rows0.jsonl, line 9" in caplog.text


def test_losing_most_rows_is_an_error_with_a_remedy_also_from_the_cache(load, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [pair(), *numbered_pairs(2, "<|user|>")])
    assert len(load(file, max_dropped=0.9)) == 1
    with pytest.raises(UserError, match=r"(?s)2 of 3 rows are unusable.*data\.control_tokens=keep"):
        load(file)
    assert len(load(file, control_tokens="keep")) == 3


def test_an_unrecognised_prompt_column_points_to_the_column_map(load):
    with pytest.raises(UserError, match=r"data\.columns\.prompt=NAME"):
        load([{"ask": "Q", "chosen": "good", "rejected": "bad"}])


@pytest.mark.parametrize(
    ("path", "said"),
    [("~nouser/a.csv", "does not exist"), ("x" * 300 + ".csv", "not a usable path")],
    ids=["home", "long"],
)
def test_a_path_that_cannot_be_looked_up_is_named(path, said, load):
    with pytest.raises(UserError, match=f"{path[:9]}.*{said}"):
        load(path)


def test_whatever_a_template_raises_rejects_the_row(load, tmp_path):
    file = tmp_path / "a.jinja"
    file.write_text("{% for m in messages %}{{ m.content }}{% set _ = 1 // m.content|length %}{% endfor %}")
    rows = [pair([user("Q")]), pair([user(""), assistant("A"), user("Q")])]
    assert load(rows, template=str(file)).summary()["dropped"] == {"rejected by the chat template": 1}


def test_held_out_prompts_are_judged_with_the_rest_of_their_source(corpora, tokenizer):
    rows = numbered_pairs(40)
    held = [tokenizer.decode(ids[1:]) for ids in corpora(rows, eval_fraction=0.1)[1].column("prompt_ids")]
    rows = [row | {"rejected": "good"} if row["prompt"] in held else row for row in rows]
    train, held_out = corpora(rows, eval_fraction=0.1, max_dropped=0.5)
    assert (len(train), held_out.summary()["dropped"]) == (40 - len(held), {"identical replies": len(held)})


def test_an_evaluation_file_is_judged_alone(corpora, tmp_path):
    good = write_jsonl(tmp_path / "a.jsonl", numbered_pairs(9))
    bad = write_jsonl(tmp_path / "b.jsonl", [pair("Q", "a", "a")])
    with pytest.raises(UserError, match=r"b\.jsonl: 1 of 1 rows are unusable"):
        corpora(Source(path=str(good), eval_path=str(bad)))


def test_a_source_that_a_limit_cuts_short_is_judged_only_on_a_large_sample(load):
    bad = [pair("Q", "a", "a")]
    assert len(load(bad * 3 + numbered_pairs(100), max_examples=2, take="first")) == 2
    with pytest.raises(UserError, match="1,000 of 1,002 rows are unusable"):
        load(bad * 1000 + numbered_pairs(100), max_examples=2, take="first")

"""Layouts whose rows are merged by prompt."""

import json

import pytest

from conf.schema import Source
from tests.data.samples import write_jsonl

RATED = [
    {"prompt": "Q", "response": text, "helpfulness": score, "topic": "maths"}
    for text, score in (("bad", 1), ("good", 4))
]


def test_rewards_get_the_other_columns_of_a_groups_first_row(load, tmp_path):
    corpus = load(Source(path=str(write_jsonl(tmp_path / "a.jsonl", RATED)), layout="rated"), "prompts")
    columns = [json.loads(context)["columns"] for context in corpus.column("context")]
    assert columns == [{"response": "bad", "helpfulness": 1, "topic": "maths"}]


@pytest.mark.parametrize("limit", [None, 10])
@pytest.mark.parametrize("name", ["a.jsonl", "c.jsonl"])
def test_a_grouped_file_does_not_group_the_rows_of_another(name, limit, load, tmp_path):
    write_jsonl(tmp_path / "rows" / name, RATED)
    labelled = [{"prompt": "Q", "completion": text, "label": text == "yes"} for text in ("yes", "no")]
    write_jsonl(tmp_path / "rows/b.jsonl", labelled)
    assert sorted(load(tmp_path / "rows", "labels", max_examples=limit).column("label")) == [False, False, True, True]

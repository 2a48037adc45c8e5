"""The column map that an error proposes can be used as it is."""

import re

import pytest

from conf.schema import Columns, Source
from data.errors import UserError
from tests.data.samples import BEGIN, END


@pytest.mark.parametrize(
    ("header", "completions", "view"),
    [
        ("Customer message,Good reply,Bad reply", ["Soon", "Never"], "pairs"),
        ("Customer message,Agent reply", ["Soon"], "targets"),
        ("prompt,Agent reply", ["Soon"], "targets"),
    ],
)
def test_the_first_error_under_dpo_proposes_what_works(header, completions, view, texts, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"{header}\nWhen is it due?,{','.join(completions)}\n")
    with pytest.raises(UserError) as caught:
        texts(file)
    assert ("mode=sft" in str(caught.value)) == (view == "targets")
    columns = Columns(**dict(re.findall(r"data\.columns\.(\w+)=(\w+)", str(caught.value))))
    source = Source(path=str(file), columns=columns, chat=False)
    assert texts(source, view) == [[BEGIN + "When is it due?", *(text + END for text in completions)]]

"""A workbook as people save it reads as a clean CSV would, or gets a message that names the cell."""

import json
import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from data.errors import UserError
from tests.data.samples import END, assistant, pair, user, write_jsonl, write_workbook

HEADER, ROW = list(pair()), list(pair().values())


@pytest.fixture
def book(tmp_path):
    return lambda rows=None, **sheets: write_workbook(tmp_path / "a.xlsx", **sheets or {"Votes": rows})


def edit(path, old, new):
    """Changes the workbook's XML, to store what only other programs write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    # openpyxl writes empty elements in another way where lxml is installed.
    parts = {name: re.sub(r"(?<! )/>", " />", text.replace("<v></v>", "<v />")) for name, text in parts.items()}
    assert any(old in text for text in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(old, new))
    return path


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (" Café\nau lait", " Café\nau lait"),
        ("one_x000D_\ntwo _x0041_", "one\ntwo _x0041_"),
        ("007", "007"),
        (4, "4"),
        (4.0, "4"),
        (0.1 + 0.2, "0.3"),
        (12345678901234, "12345678901234"),
        (True, "TRUE"),
        ((4.5, "0.00"), "4.50"),
        ((2.5, "0"), "3"),
        ((7, "000"), "007"),
        ((0.125, "0.0%"), "12.5%"),
        ((-1234.5, "#,##0.00"), "-1,234.50"),
        ((5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)'), "$5.00"),
        ((5, "#,##0\\ [$€-407]"), "5 €"),
        (date(2024, 1, 2), "2024-01-02"),
        (datetime(2024, 1, 2), "2024-01-02"),
        ((datetime(2024, 1, 2, 9, 30), "m/d/yy h:mm"), "2024-01-02 09:30"),
        ((time(9, 30), "h:mm"), "09:30"),
    ],
)
def test_a_cell_gives_its_text(cell, text, book, texts):
    assert texts(book([HEADER, ["Q", cell, "bad"]]), chat=False) == texts([pair("Q", text)])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ((date(2024, 1, 2), "d-mmm"), "B2 stores 2024-01-02.*d-mmm.*as Text"),
        ((0.5, "# ?/?"), "B2 stores 0.5.*as Text"),
        (timedelta(hours=30), "B2 stores.*as Text"),
        ("#NAME?", r"B2 holds the error #NAME\?"),
        ("=1+1", r"B2 is the formula '=1\+1', without a stored result"),
    ],
)
def test_a_cell_that_may_not_be_what_was_typed_is_refused_only_if_it_is_read(cell, message, book, load):
    with pytest.raises(UserError, match=rf"a\.xlsx, sheet 'Votes', row 2: {message}"):
        load(book([HEADER, ["Q", cell, "bad"]]))
    assert len(load(book([[*HEADER, "remark"], [*ROW, cell]]))) == 1


def test_a_formula_gives_its_stored_result_but_not_a_writers_placeholder(book, texts):
    rows = [HEADER, ROW, [], ["Q", "=1+1", "bad"], ROW]
    assert [completion for _, completion, _ in texts(edit(book(rows), "<v />", "<v>2</v>"))] == [
        completion + END for completion in ("good", "2", "good")
    ]
    with pytest.raises(UserError, match="without a stored result"):
        texts(edit(book(rows), "<v />", "<v>0</v>"))


def test_a_workbook_uses_the_template_and_its_cells_may_hold_messages(book, texts):
    spelled = [json.dumps([user("Q")]), repr([assistant("good")]), "bad"]
    assert texts(book([HEADER, ROW, spelled])) == texts([pair([user("Q")])] * 2)


def test_titles_blank_rows_margins_and_a_wrong_stored_size_do_not_matter(book, load, texts, caplog):
    rows = [["My votes"], [], [None, " Prompt", "chosen", "rejected"], [], [None, *ROW, "check"], [" "], [None, *ROW]]
    path = edit(book(rows), '<dimension ref="A1:E7"', '<dimension ref="A1:A1"')
    assert texts(path, chat=False) == texts([pair()] * 2)
    assert "in row 3" in caplog.text and "not read: ['(column E)']" in caplog.text


def test_labels_and_scores_keep_their_values(book, load, texts):
    votes = [["Q", "a", vote] for vote in (True, False, 1, (0, "0.00"), None)]
    corpus = load(book([["prompt", "completion", "label"], *votes]), "labels")
    assert (corpus.column("label"), corpus.summary()["dropped"]) == ([True, False] * 2, {"blank label": 1})
    rounded = [["Q", "bad", (0.2, "0")], ["Q", "good", (0.4, "0")]]
    assert texts(book([["prompt", "response", "helpfulness"], *rounded])) == texts([pair([user("Q")])])


def test_the_one_sheet_with_a_table_is_read_and_the_others_are_named(book, load, caplog):
    path = book(Notes=[["Rate each"], ["prompt"]], Empty=[], Votes=[HEADER, ROW], Old=[HEADER, ROW, ROW])
    workbook = openpyxl.load_workbook(path)
    workbook["Old"].sheet_state = "hidden"
    workbook.save(path)
    assert len(load(path)) == 1
    assert "sheets that are not read: ['Notes', 'Old']" in caplog.text


def test_two_sheets_with_tables_stop_the_run(book, load):
    with pytest.raises(UserError, match=r"\['May', 'June'\].*sheets=\[NAME\]"):
        load(book(May=[HEADER, ROW], June=[HEADER, ROW]))


def test_a_folders_workbook_is_read_unless_another_format_lies_beside_it(load, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_workbook(folder / "votes.xlsx", Votes=[HEADER, ROW, ROW])
    (folder / "~$votes.xlsx").write_text("open in Excel")
    assert len(load(folder)) == len(load(folder / "*.xlsx")) == 2
    write_jsonl(folder / "votes.jsonl", [pair()])
    assert len(load(folder)) == 1

"""A file as people save it gives the same examples as a clean one."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict
from pyarrow import parquet

from conf.schema import Columns, Source
from data.errors import UserError
from data.layouts.detection import known_columns
from data.reading import sources
from data.reading.files import read_file
from tests.data.samples import BEGIN, END, assistant, numbered_pairs, pair, user, write_jsonl, write_workbook

ROWS = [pair("Café, “€5”?", 'Say "oui";\nthen go', "NA"), pair("007", "null", "2024-01-02")]
EXPECTED = [[BEGIN + row["prompt"], row["chosen"] + END, row["rejected"] + END] for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=tuple(ROWS[0]), rows=ROWS):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, rows)])
    return stream.getvalue()


def arrow(new_writer):
    stream, rows = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with new_writer(stream, rows.schema) as writer:
        writer.write_table(rows)
    return stream.getvalue()


FORMS = {
    "plain.jsonl": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "UPPER.JSONL": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.encode("cp1252"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "unended.jsonl": LINES.strip(),
    "empty_cells.jsonl": LINES + json.dumps(pair("", "", None)),
    "names.jsonl": LINES.replace('"prompt"', '" Prompt"'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table("\t").encode("utf-16"),
    "windows.csv": table(";").replace("\n", "\r\n").encode("cp1252"),
    "empty_cells.csv": table() + ",,\n\n , ,\n",
    "title.csv": "Votes, second round\n\n" + table(),
    "hint.csv": "sep=;\n" + table(";"),
    "names.csv": table(header=(" PROMPT", "Chosen ", "rejected")),
    "packed.CSV.GZ": gzip.compress(table().encode()),
    "plain.parquet": arrow(parquet.ParquetWriter),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(name, texts, tmp_path):
    content = FORMS[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert texts(tmp_path / name) == EXPECTED


def test_a_named_encoding_is_used(texts, tmp_path):
    (tmp_path / "a.csv").write_bytes(table(rows=[pair("Привет")]).encode("cp1251"))
    assert texts(Source(path=str(tmp_path / "a.csv"), encoding="cp1251", chat=False))[0][0] == BEGIN + "Привет"


def test_a_space_after_the_separator_stays_in_the_text_with_a_warning(texts, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt, chosen, rejected\nQ, good, bad\n")
    assert texts(tmp_path / "a.csv") == [[BEGIN + "Q", " good" + END, " bad" + END]]
    assert "a space follows each ','" in caplog.text


def test_json_numbers_keep_their_spelling(texts, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": 12, "chosen": 4.50, "rejected": 1e3}')
    assert texts(tmp_path / "a.jsonl") == [[BEGIN + "12", "4.50" + END, "1e3" + END]]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_tables_cells_may_hold_messages(spell, texts, tmp_path):
    row = pair([user("Q")], [assistant("good")], '[{"value": 3}]')
    cells = row | {"prompt": spell(row["prompt"]), "chosen": spell(row["chosen"])}
    (tmp_path / "a.csv").write_text(table(rows=[cells]))
    assert texts(tmp_path / "a.csv") == texts([row])


def test_rows_that_span_the_readers_blocks_are_whole(texts, tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.files._BLOCK", 7)
    for name in ("plain.jsonl", "array.json", "array.jsonl"):
        (tmp_path / name).write_text(FORMS[name], "utf-8")
        assert texts(tmp_path / name) == EXPECTED


def test_saved_datasets_with_and_without_splits(corpora, texts, tmp_path):
    rows = Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "two")
    assert texts(tmp_path / "one") == texts(tmp_path / "two") == EXPECTED
    assert len(corpora(tmp_path / "two")[1]) == 1


def test_a_folder_and_a_glob_join_their_files_and_a_test_file_is_held_out(corpora, texts, tmp_path):
    write_jsonl(tmp_path / "set" / "part1.jsonl", ROWS[:1])
    (tmp_path / "set" / "part2.csv").write_text(table(rows=ROWS[1:]))
    (tmp_path / "set" / "README.md").write_text("Not data.")
    write_jsonl(tmp_path / "set" / "test.jsonl", numbered_pairs(3))
    assert texts(tmp_path / "set") == texts(tmp_path / "set" / "part*") == EXPECTED
    assert len(corpora(tmp_path / "set")[1]) == 3


def test_an_evaluation_path_replaces_the_held_out_share(corpora, tmp_path):
    train, held_out = (write_jsonl(tmp_path / f"{size}.jsonl", numbered_pairs(size)) for size in (30, 4))
    source = Source(path=str(train), eval_path=str(held_out))
    assert list(map(len, corpora(source, eval_fraction=0.5))) == [30, 4]
    assert list(map(len, corpora(source, max_examples=7, max_eval_examples=2))) == [7, 2]


def test_messages_are_read_as_datasets_writes_them_to_a_table(texts, tmp_path):
    rows = [pair("Q", [user("Q} {'"), assistant("good " * 30)], [user("Q} {'"), assistant("bad")])]
    rows += [pair("Q", [user("Q"), assistant("a")], [user("Q"), assistant("b")])]
    Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    assert texts(tmp_path / "a.csv") == texts(rows)


def test_a_cell_may_hold_one_message(texts, tmp_path):
    (tmp_path / "a.csv").write_text(table(rows=[pair("Q", repr(assistant("good")), repr(assistant("bad")))]))
    assert texts(tmp_path / "a.csv") == texts([pair([user("Q")])])


def test_a_cell_of_broken_messages_stops_the_run(texts, tmp_path):
    (tmp_path / "a.csv").write_text(table(rows=[pair(repr([user("Q")])[:-3])]))
    with pytest.raises(UserError, match=r"a\.csv, line 2.*looks like messages.*JSON"):
        texts(tmp_path / "a.csv")


def test_a_completion_cell_that_spells_a_list_warns_and_can_be_mapped(texts, tmp_path, caplog):
    (file := tmp_path / "a.csv").write_text('prompt,output\nQ,"[""good"",""bad""]"\n')
    assert texts(file, "targets") == [[BEGIN + "Q", '["good","bad"]' + END]]
    assert "data.columns.responses=NAME" in caplog.text
    assert texts(Source(path=str(file), columns=Columns(responses="output"), chat=False)) == texts([pair()])


@pytest.mark.parametrize(
    ("prompts", "encoding"),
    [
        (["Größe", "„Gruß“"], "cp1252"),
        (["Ça, thé", "CAFÉ\xa0?"], "cp1252"),
        (["CAFÉ\xa0?", "Ça, thé"], "cp1252"),
        (["Gruß…", "Größe"], "cp1252"),
        (["Er sagte „weiß“ und ging"], "cp1252"),
        (["Gruß"], "utf-8"),
        (["Fix Ã© please", "and Ã¼ too", *["déjà vu"] * 3], "cp1252"),
        (["the letter xߊ", "déjà vu"], "utf-8"),
    ],
)
def test_a_chance_utf8_sequence_does_not_decide_the_encoding(prompts, encoding, texts, tmp_path):
    rows = [pair(prompt) for prompt in prompts]
    (tmp_path / "a.csv").write_bytes(table(rows=rows).encode(encoding))
    assert texts(tmp_path / "a.csv") == texts(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("text", ["£5", "ÅÄÖ", "café", "½ × ¾", "<meta charset='utf-16'>", "# coding: cp1252 é"])
def test_a_short_file_without_a_last_line_break_is_decoded(text, encoding, tmp_path):
    (tmp_path / "a.csv").write_bytes(f"text\r\n{text}".encode(encoding))
    assert [row.values for row in read_file(tmp_path / "a.csv")] == [{"text": text}]


def test_a_file_that_fits_no_encoding_is_an_error(load, tmp_path):
    row = json.dumps(pair("“déjà vu”"), ensure_ascii=False).encode()
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "caf\xe9"}\n' + row)
    with pytest.raises(UserError, match="line 1: undecodable bytes"):
        load(tmp_path / "a.jsonl")


def test_a_bad_byte_in_a_utf8_file_is_an_error(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes('{"text": "déjà vu"}\n'.encode() + b'{"text": "caf\xe9"}')
    with pytest.raises(UserError, match="line 2: undecodable bytes"):
        list(read_file(file))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", range(62, 65))
def test_the_only_accent_may_lie_at_the_edge_of_a_block(start, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.files._BLOCK", 64)
    text = "x" * (start - len("text\n")) + "é" + "x" * 200
    (tmp_path / "a.csv").write_bytes(f"text\n{text}".encode(encoding))
    assert [row.values for row in read_file(tmp_path / "a.csv")] == [{"text": text}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_named_encoding_skips_the_bom(encoding, texts, tmp_path):
    (tmp_path / "a.csv").write_bytes(("\ufeff" + table()).encode(encoding))
    assert texts(Source(path=str(tmp_path / "a.csv"), encoding=encoding, chat=False)) == EXPECTED


def test_a_title_above_unknown_columns_points_to_the_column_map(texts, tmp_path):
    (file := tmp_path / "a.csv").write_text("My votes\nask,won,lost\nQ,good,bad\n")
    with pytest.raises(UserError, match=r"line 2.*'ask', 'won', 'lost'.*data\.columns"):
        texts(file)
    assert texts(
        Source(path=str(file), columns=Columns(prompt="ask", chosen="won", rejected="lost"), chat=False)
    ) == texts([pair()])


@pytest.mark.parametrize(
    ("trained", "held", "warns"),
    [
        (["dev_tools", "general", "unit_test_questions"], [], True),
        (["ab_test_train", "extra"], [], True),
        (["hh_train"], ["hh_test"], False),
        (["data/train-00000-of-00001"], ["data/test-00000-of-00001"], False),
        (["train/0"], ["dev/0"], False),
    ],
)
def test_only_a_splits_own_name_holds_a_file_out(trained, held, warns, corpora, tmp_path, caplog):
    files = [[str(write_jsonl(tmp_path / "set" / f"{name}.jsonl", ROWS)) for name in side] for side in (trained, held)]
    assert [[f for a in side.source_stats.values() for f in a.files] for side in corpora(tmp_path / "set")] == files
    assert ("Trained on: " in caplog.text) == warns


def test_a_folders_unused_files_are_named(load, tmp_path, caplog):
    files = [write_jsonl(tmp_path / "set" / name, ROWS) for name in ("a.jsonl", "val.jsonl", "b.xlsx", "test.jsonl")]
    assert len(load(tmp_path / "set")) == 2
    assert "Trained on: {}. Held out: {}. Not used: {}, {}.".format(*files) in caplog.text


@pytest.mark.parametrize("path", ["set", "set/*.jsonl"])
def test_an_evaluation_file_among_the_training_files_is_not_trained_on(path, corpora, tmp_path):
    write_jsonl(tmp_path / "set" / "a.jsonl", numbered_pairs(5))
    held_out = write_jsonl(tmp_path / "set" / "holdout.jsonl", ROWS)
    assert list(map(len, corpora(Source(path=str(tmp_path / path), eval_path=str(held_out))))) == [5, 2]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("prompt", ["plain", "Größe"])
def test_wide_encodings_need_no_bom(encoding, prompt, texts, tmp_path):
    (tmp_path / "a.csv").write_bytes(table(rows=[pair(prompt)]).encode(encoding))
    assert texts(tmp_path / "a.csv") == texts([pair(prompt)])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_found_past_ascii_rows_and_in_a_line_longer_than_a_block(
    encoding, texts, tmp_path, monkeypatch
):
    monkeypatch.setattr("data.reading.files._BLOCK", 16)
    rows = [*numbered_pairs(9), pair("x" + "é€" * 40)]
    (tmp_path / "a.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode(encoding))
    assert texts(tmp_path / "a.json") == texts(rows)


@pytest.mark.parametrize("prompt", ["plain", "Größe"])
def test_a_utf8_file_is_read_without_a_word(prompt, load, tmp_path, caplog):
    (tmp_path / "a.csv").write_text(table(rows=[pair(prompt)]), "utf-8")
    assert (len(load(tmp_path / "a.csv", chat=True)), caplog.text) == (1, "")


@pytest.mark.parametrize(
    "rows",
    [
        [["prompt", "completion"], ["Q", "A table:\n| Question | Answer | Score |\n| 1 | 2 | 3 |"]],
        [["prompt", "completion"], ["Q", "| Question | Answer | Score |"]],
        [["text"], ["A table:\nprompt,chosen,rejected\n" + "a,b,c\n" * 30]],
        [["question", "gold"], ["Q", "A"], ["prompt", "answer"], ["R", "B"]],
        [["", "question", "gold"], ["0", "Q", "A"], ["1", "prompt", "answer"]],
    ],
)
@pytest.mark.parametrize("title", [[], [["Feedback"], ["Prompt, and more"]]])
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_known_names_in_a_row_do_not_make_it_the_header(rows, title, name, tmp_path):
    path, (header, *body) = tmp_path / name, rows
    title = title if len(header) > 1 else []
    if name == "a.xlsx":
        write_workbook(path, Rows=title + rows)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(title + rows)
    read = [row.values for row in read_file(path, known_columns(Columns()), None, None)]
    for at, column in enumerate(header):
        assert not column or [row[column] for row in read] == [cells[at] for cells in body]


@pytest.mark.parametrize("folder", ["held", "held/part"])
def test_a_subset_applies_to_eval_path_only_if_it_has_one(folder, tmp_path):
    write_jsonl(tmp_path / "rows/part/train.jsonl", [pair("Q")])
    write_jsonl(tmp_path / folder / "test.jsonl", [pair("R")])
    if folder == "held/part":
        write_jsonl(tmp_path / "held/other/test.jsonl", [pair("S")])
    source = Source(path=str(tmp_path / "rows"), eval_path=str(tmp_path / "held"), subset="part")
    assert [row.values for row in sources.open_source(source)[1].rows()] == [pair("R")]


@pytest.mark.parametrize(("eval_path", "revision"), [("a/train", "v1"), ("b/other", None)])
def test_a_revision_applies_only_to_the_dataset_in_path(eval_path, revision, monkeypatch):
    monkeypatch.setattr(sources, "_hub", lambda source, *_: {"train": lambda: split(source)})

    def split(source):
        return sources.DatasetSplit(source.path, "", list, revision=source.revision)

    train, held_out = sources.open_source(Source(path="a/train", eval_path=eval_path, revision="v1"))
    assert (train.revision, held_out.revision) == ("v1", revision)

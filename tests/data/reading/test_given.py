"""Rows in memory are read as the same rows in a file are."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from datasets import ClassLabel, Dataset, IterableDataset

from conf.schema import Data, Source
from data.errors import UserError
from data.reading.in_memory import forget_rows, keep_rows, rows_of, store_rows
from data.reading.sources import open_source

pytestmark = pytest.mark.usefixtures("home")

# The keys of a message are in the order of the alphabet, into which older releases of pyarrow put them.
CHATS = [
    {"messages": [{"content": "007", "role": "user"}, {"content": "NA \u2028é", "role": "assistant"}], "score": 0.5},
    {"messages": [{"content": "a", "role": "user"}, {"content": "b", "role": "assistant"}], "score": None},
]
RAGGED = [
    {"prompt": "a", "tools": [{"name": "f", "parameters": {"x": 1, "unit": None}}]},
    {"prompt": "b", "tools": [{"name": "g", "parameters": {"y": "1"}}], "late": True},
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    yield
    forget_rows()


def read(data):
    rows, held_out = open_source(Source(store_rows(data, "data")))
    assert held_out is None
    return [row.values for row in rows.rows()]


@pytest.mark.parametrize(
    "holder",
    [
        iter,
        Dataset.from_list,
        pa.Table.from_pylist,
        lambda rows: pd.DataFrame(rows, index=[9, 4]),
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: Dataset.from_list(rows).to_pandas(),  # its lists are NumPy's arrays
        lambda rows: Dataset.from_list(rows[::-1]).select([1, 0]).with_format("numpy"),
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
    ],
)
def test_every_holder_gives_the_rows_under_one_name(holder):
    assert read(holder(CHATS)) == CHATS
    assert store_rows(holder(CHATS), "data") == store_rows(CHATS, "data") != store_rows(CHATS[::-1], "data")


def test_rows_keep_the_keys_that_they_have():
    def stream():
        yield from RAGGED

    assert read(RAGGED) == read(IterableDataset.from_generator(stream)) == RAGGED
    calls = [{"call": {"arguments": arguments, "name": "f"}} for arguments in ({"x": 1}, {"y": 2})]
    assert read(Dataset(pa.Table.from_pylist(calls))) == calls  # Arrow has given each the other's key


def test_a_transform_and_a_named_index_are_part_of_the_rows():
    shouting = Dataset.from_dict({"text": ["a"]}).with_transform(lambda rows: {"text": [rows["text"][0].upper()]})
    assert read(shouting) == [{"text": "A"}]
    assert read(pd.DataFrame({"prompt": ["a"], "n": [1]}).set_index("prompt")) == [{"prompt": "a", "n": 1}]


def test_cells_become_plain_values():
    row = {"a": np.float32(0.1), "b": (np.int64(2), np.bool_(True)), "c": pd.NaT, "d": date(2020, 1, 2), 5: np.nan}
    assert read([row]) == [{"a": 0.1, "b": [2, True], "c": None, "d": "2020-01-02", "5": None}]
    assert read([CHATS[0]["messages"]]) == [{"messages": CHATS[0]["messages"]}]


def endless():
    cell = []
    cell.append(cell)
    return [{"a": cell}]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ([], "no rows"),
        (5, "holds no rows"),
        ({"prompt": ["a"]}, "pandas.DataFrame"),
        ([{"a": 1}, "text"], r"row 1 \(counting from 0\) is 'text'"),
        ([{"image": b"1"}], "column 'image' holds a value of the type bytes"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (endless(), "nested more than"),
    ],
)
def test_what_holds_no_usable_rows_is_refused_and_leaves_no_file(data, said, tmp_path):
    with pytest.raises(UserError, match=said):
        store_rows(data, "data")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_damaged_copy_is_refused_until_the_rows_are_given_again(tmp_path):
    data = Data(sources={"local": Source(store_rows(CHATS, "data"))})
    keep_rows(data, tmp_path)
    forget_rows()
    (copy,) = tmp_path.rglob("*.jsonl")
    copy.write_text(copy.read_text().replace("007", "008"))
    with rows_of([tmp_path]), pytest.raises(UserError, match="missing or damaged"):
        open_source(data.sources["local"])
    assert read(CHATS) == CHATS
    keep_rows(data, tmp_path)
    assert "007" in copy.read_text()


def test_a_run_keeps_only_the_rows_that_it_names(tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / "mine.jsonl").touch()
    for rows in (CHATS, RAGGED):
        keep_rows(Data(sources={"local": Source(name := store_rows(rows, "data"))}), tmp_path)
    assert {path.stem for path in tmp_path.glob("rows/*")} == {"mine", name.removeprefix("<data>:")}


def test_rows_that_an_earlier_release_stored_in_the_home_folder_are_found_under_the_same_name(tmp_path):
    text = "".join(json.dumps(row) + "\n" for row in CHATS)
    digest = xxhash.xxh3_128_hexdigest(text.encode())
    (folder := tmp_path / "preftune" / "rows-v1").mkdir(parents=True)
    (folder / f"{digest}.jsonl").write_text(text)
    assert [row.values for row in open_source(Source(f"<data>:{digest}"))[0].rows()] == CHATS
    assert store_rows(CHATS, "data") == f"<data>:{digest}"


@pytest.mark.parametrize(("names", "read"), [(["Good", "bad"], ["Good", "bad"]), (["bad", "good"], [0, 1])])
def test_a_class_that_is_a_vote_keeps_its_meaning_whatever_its_index(names, read, tmp_path):
    rows = Dataset.from_dict({"label": [0, 1]}).cast_column("label", ClassLabel(names=names))
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for path in (store_rows(rows, "data"), tmp_path / "rows.parquet", tmp_path / "saved"):
        assert [row.values["label"] for row in open_source(Source(path=str(path)))[0].rows()] == read


def test_a_datasets_nulls_stay_but_for_those_in_messages():
    infos, turns = [{"hint": None}, {"hint": "Add."}], [{"content": "Q", "role": "user"}]
    rows = [
        {"prompt": [turns[0] | {"name": name}], "info": info} for name, info in zip((None, "Al"), infos, strict=True)
    ]
    assert read(Dataset.from_list(rows))[0] == {"prompt": turns, "info": infos[0]}

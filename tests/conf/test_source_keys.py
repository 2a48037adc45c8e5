"""The keys under `data.sources.NAME`."""

import datasets
import pytest

from tests.data.samples import BEGIN, END, numbered_pairs, pair, write_jsonl, write_workbook

MINE = "+data.sources.mine"


@pytest.fixture
def mine(run):
    """Inspects one source of the user's own: its training prompts, and the count of its held-out rows."""

    def inspect(**settings):
        given = (f"{MINE}.{name}={value}" for name, value in settings.items())
        result = run("task=inspect", "data=[]", "data.eval_fraction=0", "data.chat=false", *given)
        prompts = [line["prompt"].removeprefix(BEGIN) for line in result.lines("examples.jsonl")]
        return prompts, result.summary["data"]["eval"]["rows"]

    return inspect


@pytest.fixture
def folder(tmp_path):
    """Each file's prompts name it, and no two files have as many rows."""
    for size, name in enumerate(("train", "test", "first", "second"), 1):
        write_jsonl(tmp_path / "set" / f"{name}.jsonl", numbered_pairs(size, name))
    return tmp_path / "set"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub: the library's own loaders, given a local folder for each revision of me/mine."""

    def local(load):
        def load_locally(path, revision, cache_dir, **options):
            assert path == "me/mine"
            return load(str(tmp_path / "hub" / (revision or "main")), cache_dir=str(tmp_path / "downloads"), **options)

        return load_locally

    for revision in ("main", "v1"):
        write_jsonl(tmp_path / "hub" / revision / "train.jsonl", [pair(revision)])
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, local(getattr(datasets, name)))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")


def test_a_sources_rows_come_from_its_two_paths(mine, folder):
    assert mine(path=folder / "train.jsonl", eval_path=folder / "first.jsonl") == (["train0"], 3)


def test_the_named_splits_are_trained_on_and_held_out(mine, folder):
    assert mine(path=folder, split="first", eval_split="second") == (["first0", "first1", "first2"], 4)


def test_a_subset_is_a_folder_inside_the_dataset(mine, folder):
    write_jsonl(folder / "part" / "train.jsonl", [pair("inside")])
    assert mine(path=folder, subset="part") == (["inside"], 0)


def test_a_revision_gives_its_own_rows_also_after_another_was_cached(mine, hub):
    assert mine(path="me/mine") == (["main"], 0)
    assert mine(path="me/mine", revision="v1") == (["v1"], 0)


def test_a_streamed_dataset_is_not_stored_first(mine, hub, tmp_path):
    assert mine(path="me/mine", streaming=True) == (["main"], 0)
    assert not list(tmp_path.glob("downloads/**/*.arrow"))
    mine(path="me/mine")
    assert list(tmp_path.glob("downloads/**/*.arrow"))


def test_files_are_read_in_the_named_encoding(mine, tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,chosen,rejected\nПривет,a,b\n", encoding="cp1251")
    assert mine(path=file, encoding="cp1251") == (["Привет"], 0)


def test_the_named_sheets_are_read(mine, tmp_path):
    sheets = {name: [list(pair()), [name, "a", "b"]] for name in ("May", "June", "July")}
    prompts, _ = mine(path=write_workbook(tmp_path / "a.xlsx", **sheets), sheets="[July,May]")
    assert prompts == ["July", "May"]


def test_rows_are_read_in_the_named_layout(inspected):
    rows = [{"text": "a<br />b"}]
    assert inspected("mode=sft", "data.sources.local.layout=review", rows=rows) == [[BEGIN, "a\nb" + END]]


def test_an_overlong_prompt_can_keep_its_start(inspected):
    seen = inspected("data.sources.local.keep=start", "data.max_length=8", rows=[pair("abcdefghij", "x", "y")])
    assert seen == [[BEGIN + "abcde", "x" + END, "y" + END]]


def test_weights_are_the_sources_shares_of_the_mix(run, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", numbered_pairs(200))
    mix = (f"{MINE}.path={other}", f"{MINE}.weight=4", "data.sources.local.weight=1")
    train = run("task=inspect", *mix, rows=numbered_pairs(200)).summary["data"]["train"]
    assert train["sources"]["mine"]["examples"] / train["examples"] == pytest.approx(0.8, abs=0.04)


def test_one_sources_prompts_can_stay_plain_text(inspected):
    assert inspected("data.sources.local.chat=false", rows=[pair("Q")])[0][0] == BEGIN + "Q"

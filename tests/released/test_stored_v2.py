"""What commit eebfed9 stored still resumes on its own curve, and exports. write_fixtures_v2.py made v2/."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import preftune
from tests.released.pins import without_ties
from tests.released.test_stored import assert_holds, assert_same_weights
from tests.support import Result, pair_rows, snapshot

V2 = Path(__file__).with_name("v2")
COMMANDS = json.loads((V2 / "commands.json").read_text())
INTERRUPTED = [name for name in COMMANDS if name != "finished"]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "v2" / "home"))


def repeat(name, *more):
    rows = pair_rows(14) if name == "rows" else None
    return preftune.train(*COMMANDS[name], *more, data=rows, run_dir=f"runs/{name}")


def assert_ends_as_released(name):
    folder = Path("runs", name, "dpo" if name == "staged" else "")
    assert_holds(Result(folder).lines(), without_ties(Result(Path("expected", name)).lines()))
    weights = folder / ("best" if name == "best" else "model") / "model.safetensors"
    assert_same_weights(weights, f"expected/{name}/model.safetensors")


@pytest.mark.parametrize("name", INTERRUPTED)
def test_repeating_an_interrupted_runs_command_finishes_it_on_its_own_curve(name):
    if name != "columns":  # a column of its file is read now, so only the token cache has its examples
        shutil.rmtree("cache")
    repeat(name)
    assert_ends_as_released(name)


def test_a_stage_that_had_not_begun_gets_the_defaults_of_its_runs_release():
    shutil.rmtree("runs/staged/dpo")
    repeat("staged")
    assert_ends_as_released("staged")


def test_what_the_release_did_without_a_key_is_stored_as_a_value():
    repeat("defaults", "data.chat=auto")
    stored = yaml.safe_load(Path("runs/defaults/config.yaml").read_text())
    assert stored["train"].items() >= {"drop_last": True, "lr": 5e-6, "epochs": 1}.items()
    assert stored["data"].items() >= {"take": "first", "max_length": 1024, "eval_fraction": 0.05}.items()
    assert stored["data"]["sources"]["local"]["chat"] is False


def test_a_callback_gets_the_steps_after_the_releases_checkpoint():
    losses = []
    preftune.train(
        "cache_dir=cache", run_dir="runs/kto", callbacks=lambda _, seen, __: losses.append(seen["train/loss"])
    )
    assert losses == Result(Path("runs/kto")).curve()[2:] != []


def test_the_folder_alone_resumes_a_run():
    preftune.train("cache_dir=cache", run_dir="runs/kto")
    assert_ends_as_released("kto")


def test_a_finished_run_is_left_alone_and_can_be_continued_from_its_final_state():
    before = snapshot(Path("runs/finished"))
    repeat("finished")
    assert snapshot(Path("runs/finished")).items() >= before.items()
    longer = preftune.train("continue_from=runs/finished", "cache_dir=cache", run_dir="longer").summary
    assert longer["continued"] == {"folder": "runs/finished", "step": 3, "exact": True, "optimizer_steps": 3}
    released = Result(Path("runs/finished")).summary["eval"]
    assert longer["eval_before"] == pytest.approx(released, rel=1e-4) and longer["steps"] == 6

"""The package `preftune`: its names, its import, and reading a run."""

import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import fields
from typing import get_type_hints

import pytest

import preftune
from tests.support import ROOT, environment, snapshot

RELEASED = ROOT / "tests" / "released" / "v1" / "runs"
USERS_SCRIPT = """
import preftune

def mistaken() -> preftune.UserError:
    preftune.train(loss=1)
    return preftune.UserError()

rows = [{"prompt": f"{number}?", "completion": " Yes."} for number in range(9)]
run = preftune.train("mode=sft", "model=tiny", "data.eval_fraction=0", data=rows)
print(preftune.__file__, run.summary["status"])
"""


def python(cwd, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment(), capture_output=True, text=True)


def test_the_public_names_and_signatures_stay():
    def signature(function):
        parameters = inspect.signature(function).parameters
        assert get_type_hints(function).keys() == {*parameters, "return"}
        return str(inspect.Signature([item.replace(annotation=item.empty) for item in parameters.values()]))

    calls = ["compare", "evaluate", "generate", "inspect", "load", "score", "train"]
    assert preftune.__all__ == ["Comparison", "Run", "StopTraining", "UserError", *calls]
    shared = "*overrides, data=None, eval_data=None, reward=None, loss=None"
    last = "tools=None, environment=None, agent=None, teacher=None, run_dir=None"
    for function in (preftune.train, preftune.inspect):
        assert signature(function) == f"({shared}, callbacks=None, {last})"
    assert signature(preftune.evaluate) == f"({shared}, {last})"
    assert signature(preftune.load) == "(run_dir)"
    names = [
        "folder",
        "summary",
        "metrics",
        "config",
        "model_path",
        "adapter_path",
        "best_path",
        "stages",
        "weights_path",
        "rows_path",
    ]
    assert [item.name for item in fields(preftune.Run)] == names


def test_importing_and_loading_need_no_torch_and_mind_no_train_py_or_data_folder(tmp_path):
    (tmp_path / "train.py").write_text("raise RuntimeError('the wrong module')")
    (tmp_path / "data").mkdir()
    script = f"""
import sys, preftune
assert not {{"hydra", "numpy", "rich"}} & set(sys.modules)
open("pipeline.py", "w").close()
print(preftune.load({str(RELEASED / "finished")!r}))
assert "torch" not in sys.modules
"""
    done = python(tmp_path, "-c", script)
    assert "train, dpo, finished>" in done.stdout and not done.stderr


@pytest.mark.parametrize("name", ["data.py", "pipeline.py", "conf/__init__.py", "trainers/__init__.py"])
def test_a_module_that_hides_a_package_is_named_and_not_run(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("print('it ran')")
    said = f"{tmp_path / name.removesuffix('/__init__.py')} hides preftune's own package"
    imported, command = python(tmp_path, "-c", "import preftune"), python(tmp_path, "-m", "preftune")
    assert f"ImportError: {said}" in imported.stderr and not imported.stdout
    assert command.returncode == 1 and command.stderr.startswith(f"Error: {said}")


def test_a_module_that_was_imported_before_asks_for_a_restart(tmp_path):
    (tmp_path / "data.py").touch()
    assert (
        "imported already. Rename it, as to my_data, and restart"
        in python(tmp_path, "-c", "import data, preftune").stderr
    )


@pytest.mark.parametrize("name", ["finished", "dpo", "lora", "iterative"])
def test_a_released_run_opens_with_its_report_and_is_not_written_to(name, tmp_path):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    before, run = snapshot(folder), preftune.load(folder)
    assert run.summary == json.loads((folder / "summary.json").read_text())
    assert run.metrics == [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert (run.model_path, run.best_path, run.stages) == (folder / "model" if name == "finished" else None, None, {})
    assert run._repr_html_().startswith("<iframe") and snapshot(folder) == before


def test_a_staged_run_stands_for_its_last_stage_and_is_not_finished_before_that_is(tmp_path):
    (tmp_path / "stages.json").write_text(json.dumps({"format_version": 1, "stages": ["dpo", "dpo2"]}))
    shutil.copytree(RELEASED / "finished", tmp_path / "dpo")
    halfway = preftune.load(tmp_path)
    assert (halfway.summary["status"], halfway.model_path) == ("interrupted", None)
    assert halfway.stages["dpo"].model_path == tmp_path / "dpo" / "model"
    shutil.copytree(RELEASED / "finished", tmp_path / "dpo2")
    run = preftune.load(tmp_path)
    assert (run.folder, run.model_path, list(run.stages)) == (tmp_path, tmp_path / "dpo2" / "model", ["dpo", "dpo2"])


@pytest.mark.parametrize(
    ("place", "said"), [("nothing", "does not exist"), (".", "several runs"), ("finished/model", "a part of a run")]
)
def test_a_folder_that_is_no_run_says_what_it_is(place, said):
    with pytest.raises(preftune.UserError, match=said):
        preftune.load(RELEASED / place)


@pytest.mark.slow
def test_the_installed_wheel_trains_and_is_typed_beside_a_users_train_py(tmp_path):
    installed, work = tmp_path / "installed", tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", installed, ROOT], check=True)
    work.mkdir()
    (work / "train.py").write_text(USERS_SCRIPT)
    env = environment(PYTHONPATH=str(installed), XDG_CACHE_HOME=str(tmp_path))

    def output(*line, **more):
        done = subprocess.run(line, cwd=work, env=env | more, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert f"{installed / 'preftune' / '__init__.py'} finished" in output(sys.executable, "train.py")
    typed = output(sys.executable, "-m", "mypy", "--strict", "train.py")
    assert 'Argument "loss" to "train" has incompatible type "int"' in typed and "Found 1 error" in typed
    command, path = installed / "bin" / "preftune", f"{work}:{installed}"
    assert "Presets" in output(command, "--help", PYTHONPATH=path)
    (work / "data.py").touch()
    assert output(command, PYTHONPATH=path).startswith(f"Error: {work / 'data.py'} hides")

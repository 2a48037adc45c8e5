"""What commit 3673f1c stored still opens, resumes, exports and reports. write_fixtures.py says how v1/ was made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from pipeline.reporting.report import write_report
from pipeline.runs.run import AlreadyFinished
from pipeline.tasks.export import export
from tests.released.pins import without_ties
from tests.support import Result, configure, run_in_process, snapshot
from trainers.distributed.ranks import join_ranks

V1 = Path(__file__).with_name("v1")
COMMANDS = json.loads((V1 / "commands.json").read_text())
BUILT_DIFFERENTLY = ["multimodal", "mixture"]  # a new run keeps the tower, and adapts no router
INTERRUPTED = ["dpo", "lora", "iterative", *BUILT_DIFFERENTLY]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def require_its_transformers(name):
    if name == "multimodal" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older releases of transformers give Qwen3.5's config another key, and so another fingerprint")


def assert_same_weights(file, expected):
    """Twenty steps at this rate move a weight by up to 0.02, and rounding on another processor by far less."""
    torch.testing.assert_close(load_file(file), load_file(expected), rtol=0, atol=2e-5)


def assert_holds(found, expected):
    """All that the release wrote is there, under its name. Later releases may write more."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value)
    elif isinstance(expected, list):
        for part, value in zip(found, expected, strict=True):
            assert_holds(part, value)
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-5) if isinstance(expected, float) else expected)


def assert_ends_as_released(result, name):
    expected = Result(Path("expected", name))
    assert_holds(result.lines(), without_ties(expected.lines()))
    assert_same_weights(result.folder / "model" / "model.safetensors", expected.folder / "model.safetensors")
    summary = expected.summary
    assert result.summary["speed"].keys() >= summary.pop("speed").keys()
    assert result.summary["versions"].keys() >= summary.pop("versions").keys()
    del summary["work"]["seconds"], summary["reference"]  # these follow the machine and the cache
    summary["layout"] = "packed"  # which Qwen3.5 was not
    assert_holds(result.summary, summary)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_to_the_result_that_the_release_gave(name, capsys):
    require_its_transformers(name)
    done = Result(Path("runs", name)).lines()
    result = run_in_process(Path("runs", name), *COMMANDS[name], as_typed=True)
    assert "Resuming from" in capsys.readouterr().out
    assert result.lines()[: len(done)] == done
    assert_ends_as_released(result, name)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in BUILT_DIFFERENTLY])
def test_the_same_command_from_scratch_on_plain_text_gives_the_result_that_the_release_gave(name):
    whole_batches = ["train.drop_last=true"] * (name == "iterative")  # the release threw a partial one away
    whole_embeddings = ["model.lora.stop_tokens=false"] * (name == "lora")  # for the tokens of its template
    assert_ends_as_released(
        run_in_process(Path("again"), *COMMANDS[name], *whole_batches, *whole_embeddings, "cache_dir=empty"), name
    )


def test_a_finished_run_is_known_as_finished_and_left_alone():
    before = snapshot(folder := Path("runs/finished"))
    with pytest.raises(AlreadyFinished):
        run_in_process(folder, *COMMANDS["finished"], as_typed=True)
    assert snapshot(folder) == before


@pytest.mark.parametrize("name", COMMANDS)
def test_a_checkpoint_exports_the_weights_that_the_release_exported(name):
    require_its_transformers(name)
    named = f"run_dir=runs/{name}" if name in INTERRUPTED else f"checkpoint=runs/{name}/checkpoints/step-4"
    export(configure("task=export", named), join_ranks())
    (exported,) = Path("runs", name).glob("exports/*/model/model.safetensors")
    assert_same_weights(exported, f"expected/{name}/{'exported' if name in INTERRUPTED else 'model'}.safetensors")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_has_a_report_with_its_status_and_its_curve(name):
    result = Result(Path("runs", name))
    write_report(result.folder)
    page = (result.folder / "report.html").read_text()
    assert f">{'interrupted' if name in INTERRUPTED else 'finished'}</span>" in page
    assert f'"y": {json.dumps(result.curve())}' in page


@pytest.mark.parametrize("name", ["dpo", "lora"])
def test_the_reference_cache_answers_a_new_run_and_no_cached_file_is_changed(name):
    before = snapshot(Path("cache"))
    assert run_in_process(Path("again"), *COMMANDS[name]).summary["reference"] == {"scored": 0, "cached": 40}
    assert snapshot(Path("cache")).items() >= before.items()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", BUILT_DIFFERENTLY)
def test_an_adapter_scores_as_it_did_and_its_model_is_saved_whole(name, rank):
    overrides = (*COMMANDS[name], f"model.path=expected/{name}/adapter", f"model.lora.rank={rank}", "train.max_steps=1")
    result, released = run_in_process(Path("again"), *overrides), Result(Path("expected", name)).summary
    assert result.summary["eval_before"]["logps/chosen"] == pytest.approx(released["eval"]["logps/chosen"], rel=1e-6)
    assert released["eval"]["logps/chosen"] != pytest.approx(released["eval_before"]["logps/chosen"], rel=1e-5)
    assert result.weights().keys() == load_file(f"{name}/model.safetensors").keys()

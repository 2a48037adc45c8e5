"""A run notices when its models or the user's code are no longer the same."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from data.errors import UserError
from pipeline.runs.run import AlreadyFinished
from tests.images.families import write_family, write_pictures
from tests.pipeline.runs.test_restarts import ITERATIVE, SAVING, assert_identical
from tests.released.test_stored import COMMANDS, V1
from tests.support import run_in_process, snapshot, write_rows
from trainers.models.files import ModelFiles
from trainers.runtime.plugins import code_digest, import_function

LOSS = "def loss(chosen, rejected, mode):\n    return (rejected.log_ratio - chosen.log_ratio) * {}\n"
REWARD = "def reward(prompts, replies):\n    return [sum(map(ord, reply)) % {} for reply in replies]\n"


def alter(model):
    weights = load_file(model / "model.safetensors")
    save_file({name: weight * 1.01 for name, weight in weights.items()}, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("key", "extra"),
    [
        ("model.path", ["task=eval"]),
        ("model.reference", ["task=eval"]),
        ("model.path", ["model.lora.rank=2", "data.chat=true", "data.template=chatml", "train.precision=bf16"]),
    ],
)
@pytest.mark.slow
def test_a_finished_run_is_refused_once_its_model_has_other_weights(run, pairs, key, extra, tmp_path, monkeypatch):
    model = shutil.copytree(V1 / "base", tmp_path / "base")
    settings = (f"model.path={V1 / 'base'}", f"{key}={model}", f"data.eval_path={pairs}", *extra)
    before = snapshot(run(*settings, folder="done").folder)
    with monkeypatch.context() as patch, pytest.raises(AlreadyFinished):
        patch.setattr(ModelFiles, "weights", lambda *_, **__: pytest.fail("weights were loaded"))
        run(*settings, folder="done")
    (model / "model.safetensors").touch()
    with pytest.raises(AlreadyFinished):
        run(*settings, folder="done")
    alter(model)
    with pytest.raises(UserError, match=rf"The model at {key}=.*base changed"):
        run(*settings, folder="done")
    assert snapshot(tmp_path / "done") == before


@pytest.mark.slow
def test_a_finished_run_is_refused_once_its_reward_model_has_other_weights(run):
    model = run("mode=reward").folder / "model"
    settings = (*ITERATIVE, "mode.rounds=1", "reward=model", f"reward.path={model}")
    run(*settings, folder="done")
    (model / "model.safetensors").touch()
    with pytest.raises(AlreadyFinished):
        run(*settings, folder="done")
    alter(model)
    with pytest.raises(UserError, match=r"The model at reward\.terms\.model\.path=.* changed"):
        run(*settings, folder="done")


def test_a_released_run_is_refused_once_its_model_has_other_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    alter(Path("base"))
    with pytest.raises(UserError, match=r"The model at model\.path=base changed"):
        run_in_process(Path("runs/finished"), *COMMANDS["finished"])


@pytest.mark.parametrize(
    ("code", "settings", "key"),
    [
        (LOSS, ("mode.loss={}:loss", *SAVING), "mode.loss"),
        (REWARD, (*ITERATIVE, "mode.rounds=2", "reward.function={}:reward"), "reward.terms.function.function"),
    ],
)
def test_code_that_was_edited_between_attempts_is_a_warning_in_the_summary(
    run, stop_at, code, settings, key, tmp_path, caplog
):
    (file := tmp_path / "mine.py").write_text(code.format(97))
    settings = [item.format(file) for item in settings]
    stop_at(3, *settings, number=signal.SIGTERM)
    assert "warnings" not in stop_at(1, *settings).summary
    file.write_text(code.format(101))
    (warning,) = run(*settings, folder="stopped").summary["warnings"]
    assert f"code of {key} changed after step 3" in warning and warning in caplog.text
    file.write_text(code.format(1009))
    with pytest.raises(AlreadyFinished):
        run(*settings, folder="stopped")
    assert f"code of {key} has changed since the run finished" in caplog.text


def test_a_functions_digest_covers_the_users_modules_that_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("import json, torch\nfrom my_helper import scale\n")
    digests = []
    for factor in (2, 2, 30):
        (tmp_path / "my_helper.py").write_text(f"def scale(): return {factor}")
        import_function(name := f"{tmp_path}/mine.py:scale", "mode.loss")
        digests.append(code_digest(name))
        del sys.modules["my_helper"]
    assert digests[0] == digests[1] != digests[2]


def test_a_loss_that_changes_its_arguments_changes_nothing_else(run, tmp_path):
    body = "    value = (rejected.log_ratio - chosen.log_ratio) * (mode.beta + 0)\n"
    meddling = "    mode.beta *= 2\n    chosen.reference.zero_()\n    chosen.tokens.zero_()\n"
    for name, extra in (("plain", ""), ("meddling", meddling)):
        (tmp_path / f"{name}.py").write_text(f"def loss(chosen, rejected, mode):\n{body}{extra}    return value\n")
    assert_identical(run(f"mode.loss={tmp_path}/meddling.py:loss"), run(f"mode.loss={tmp_path}/plain.py:loss"))


@pytest.mark.slow
def test_the_best_adapter_of_an_image_run_has_the_files_of_the_last(run, tmp_path, tmp_path_factory):
    write_pictures(tmp_path, 2)
    rows = [{"prompt": [{"role": "user", "content": "Why?"}], "completion": "So", "image": f"{n}.png"} for n in (0, 1)]
    model, held_out = write_family("qwen3_vl", tmp_path_factory.mktemp("vision"), 0), tmp_path / "held-out.jsonl"
    given = ("mode=sft", f"model.path={model}", "model.lora.rank=2", "train.keep_best=true", "train.batch_size=1")
    folder = run(*given, f"data.eval_path={write_rows(held_out, rows[1:])}", rows=rows[:1]).folder
    best, last = ({path.name for path in (folder / name).iterdir()} for name in ("best/adapter", "adapter"))
    assert best == last and any("processor" in name for name in best)

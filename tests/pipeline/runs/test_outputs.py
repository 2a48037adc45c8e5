"""The files that a run writes: room for them, their mode, how metrics grow, and their loss."""

import json
import os
import re
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from data.errors import UserError
from pipeline.runs.metrics import MetricsFile
from pipeline.runs.run import AlreadyFinished
from tests.hooks import CALLBACK, after_steps, crash
from tests.pipeline.runs.test_restarts import ITERATIVE, SAVING, assert_identical
from tests.released.test_stored import COMMANDS, V1
from tests.support import REWARDS, run_in_process


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_too_little_room_is_reported_before_the_first_step_and_the_remedy_works(run, monkeypatch):
    whole = run(*SAVING).folder
    checkpoint, model = size(whole / "checkpoints") / 2, size(whole / "model")

    def leave_free(count):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=count))

    leave_free(3 * checkpoint)  # two are kept while a third is written
    run(*SAVING)
    leave_free(2.5 * checkpoint)
    with after_steps(1, crash):
        with pytest.raises(UserError, match=r"MB free, and the run needs .* set train\.save_every=0"):
            run(*SAVING, CALLBACK, folder="tight")
        leave_free(model / 2)
        with pytest.raises(UserError, match=r"Free some disk space, or set run_dir"):
            run(*SAVING, CALLBACK, folder="tight")
    leave_free(model)
    assert run(*SAVING, "train.save_every=0", folder="tight").summary["status"] == "finished"


def test_a_finished_run_says_what_is_missing(run):
    folder = run("model.lora.rank=2", folder="done").folder

    def refusal():
        with pytest.raises(UserError, match="finished, but") as raised:
            run("model.lora.rank=2", folder="done")
        return str(raised.value)

    (folder / "model" / "README.md").unlink()
    (folder / "model" / "generation_config.json").write_text("{}")
    with pytest.raises(AlreadyFinished):
        run("model.lora.rank=2", folder="done")
    os.truncate(folder / "model" / "model.safetensors", 1000)
    assert "but model/model.safetensors is truncated." in refusal()
    (folder / "adapter" / "tokenizer.json").unlink()
    (folder / "metrics.jsonl").write_text("")
    shutil.rmtree(folder / "model")
    assert "but model/ is missing, adapter/tokenizer.json is missing, metrics.jsonl is empty." in refusal()


def test_a_released_run_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    shutil.rmtree("runs/finished/model")
    with pytest.raises(UserError, match=r"model/ is missing.*task=export"):
        run_in_process(Path("runs/finished"), *COMMANDS["finished"])


@pytest.mark.parametrize("umask", [0o002, pytest.param(0o027, marks=pytest.mark.slow)])
def test_the_umask_decides_the_mode_of_every_file(run, tmp_path, umask):
    before = os.umask(umask)
    try:
        folder = run(*ITERATIVE, f"reward.function={REWARDS}:noisy", "mode.rounds=1", "model.lora.rank=2").folder
    finally:
        os.umask(before)
    paths = [path for root in (folder, tmp_path / "cache") for path in root.rglob("*") if "lock" not in path.name]
    assert folder / "model" / "model.safetensors" in paths
    wrong = [
        path for path in paths if stat.S_IMODE(path.stat().st_mode) != (0o777 if path.is_dir() else 0o666) & ~umask
    ]
    assert wrong == []


@pytest.mark.parametrize(
    "settings",
    [(*SAVING, "train.eval_every=2"), (*ITERATIVE, f"reward.function={REWARDS}:noisy", "mode.rounds=2")],
    ids=["steps", "rounds"],
)
def test_metrics_are_only_appended_one_line_for_a_step(run, pairs, settings, monkeypatch):
    flush, seen = MetricsFile.flush, []

    def watched(self):
        flush(self)
        if self.path.exists():
            seen.append((self.path.stat().st_ino, self.path.read_bytes()))

    monkeypatch.setattr(MetricsFile, "flush", watched)
    result = run(*settings, f"data.eval_path={pairs}", "data.max_eval_examples=2")
    file = result.folder / "metrics.jsonl"
    assert seen and all(inode == file.stat().st_ino and file.read_bytes().startswith(text) for inode, text in seen)
    assert [line["step"] for line in result.lines()] == list(range(result.summary["steps"] + 1))
    assert {"train/loss", "eval/loss"} <= result.lines()[-1].keys()


@pytest.mark.slow
def test_a_line_that_was_lost_after_its_checkpoint_comes_back(run, stop_at, pairs):
    settings = (*SAVING, "train.eval_every=3", f"data.eval_path={pairs}", "data.max_eval_examples=2")
    stopped = stop_at(5, *settings)
    (stopped.folder / "metrics.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in stopped.lines()[:3]) + "\0"
    )
    assert_identical(run(*settings, folder="stopped"), run(*settings))


def test_a_run_says_what_it_will_write(run, capsys):
    folder = run("train.max_steps=1").folder
    said = re.search(r"will write .* free: ([\d.]+) MB for model/, ([\d.]+) MB for final/\.", capsys.readouterr().out)
    model, final = (size(folder / name) / 1e6 for name in ("model", "final"))
    assert float(said[1]) == pytest.approx(model, abs=0.1) and float(said[2]) == pytest.approx(final, rel=0.2)


def test_without_a_final_state_a_finished_run_keeps_no_checkpoint(run):
    folder = run("train.save_every=1", "train.final_state=false").folder
    assert not [*folder.rglob("step-*")] and (folder / "model" / "model.safetensors").exists()


@pytest.mark.parametrize("lacks", ["disk", "memory"])
def test_an_adapter_is_saved_alone_where_the_merged_model_does_not_fit(lacks, run, monkeypatch, capsys):
    if lacks == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=200_000))
        with pytest.raises(UserError, match=r"model\.save_merged=false"):
            run("model.lora.rank=2", "model.save_merged=true")
    else:
        monkeypatch.setattr("pipeline.runs.space.cgroup_limits", lambda: [200_000])
    folder = run("model.lora.rank=2", "train.max_steps=1").folder
    assert (folder / "adapter").exists() and not (folder / "model").exists()
    assert re.search(f"{lacks}.*adapter/ will be saved alone", capsys.readouterr().out)

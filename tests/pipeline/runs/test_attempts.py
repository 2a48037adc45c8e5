"""When an earlier attempt fixes a run's settings, and that the remedy for a failed attempt works as printed."""

import json
import os
import re
import shlex
import shutil
import signal
from datetime import date, datetime
from pathlib import Path

import pytest

from data.errors import UserError
from pipeline.process.launch import Interrupted, cause_of
from pipeline.runs import run as run_module
from pipeline.runs.run import AlreadyFinished, open_run
from pipeline.setup import models
from tests.pipeline.runs.test_restarts import ITERATIVE, SAVING, assert_identical
from tests.pipeline.whole_job import whole_job
from tests.released.test_stored import COMMANDS, V1
from tests.support import REWARDS, Result, configure, pair_rows, run_in_process, snapshot, write_rows
from trainers.distributed.ranks import join_ranks

DIVERGING = ("train.batch_size=4", "train.lr=1e30")


def test_after_a_nan_before_any_checkpoint_a_lower_rate_works_and_the_old_files_are_kept(run, tmp_path):
    with pytest.raises(UserError, match=r"Lower train\.lr") as raised:
        run(*DIVERGING, folder="again")
    assert "run_dir" not in cause_of(raised.value)
    failed = Result(tmp_path / "again").lines()
    assert_identical(run("train.batch_size=4", folder="again"), run("train.batch_size=4"))
    kept = Result(tmp_path / "again" / "attempts" / "1")
    assert (kept.lines(), kept.summary["status"]) == (failed, "failed")


def test_after_a_checkpoint_the_same_advice_asks_for_another_folder(run):
    with pytest.raises(UserError) as raised:
        run(*DIVERGING, "train.save_every=1")
    assert re.search(r"Lower train\.lr.*needs another run_dir", cause_of(raised.value), re.DOTALL)


@pytest.mark.slow
def test_data_and_weights_may_be_fixed_until_there_is_a_checkpoint(run, stop_at, pairs):
    model = run("mode=sft").folder / "model"
    settings = (*ITERATIVE, f"reward.function={REWARDS}:noisy", "mode.rounds=1", f"model.path={model}")
    stop_at(1, *settings)
    write_rows(pairs, pair_rows(12))
    stop_at(1, *settings)
    (run().folder / "model" / "model.safetensors").replace(model / "model.safetensors")
    assert_identical(result := run(*settings, folder="stopped"), run(*settings))
    assert len(list(result.folder.glob("attempts/*/rounds/1/samples.jsonl"))) == 2


def test_a_failed_run_that_named_no_folder_says_how_to_resume(tmp_path, monkeypatch, capsys):
    def full(*_, **__):
        raise Exception("No space left on device (os error 28)")

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(models.LoadedModel, "save", full)
        whole_job(tmp_path, "train.save_every=2")
    message = capsys.readouterr().err
    assert "Free some disk space" in message and "Traceback" not in message
    whole_job(tmp_path, "train.save_every=2", shlex.split(message.splitlines()[-1])[-1])
    assert "Resuming from" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "content"),
    [
        (["summary.json"], ""),
        (["config.yaml"], "task: train\n"),
        pytest.param(["summary.json", "config.yaml"], None, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_stands_in_for_a_lost_summary_or_config(run, stop_at, files, content, capsys):
    folder = stop_at(8, *SAVING).folder
    for name in files:
        (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(UserError, match=r"mode\.beta was 0\.1, not 0\.2"):
        run(*SAVING, "mode.beta=0.2", folder="stopped")
    assert_identical(run(*SAVING, folder="stopped"), run(*SAVING))
    assert "checkpoints/step-6." in capsys.readouterr().out


def test_a_released_run_resumes_with_both_files_empty(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    for name in ("summary.json", "config.yaml"):
        Path("runs/dpo", name).write_text("")
    result = run_in_process(Path("runs/dpo"), *COMMANDS["dpo"])
    assert result.curve() == pytest.approx(Result(Path("expected/dpo")).curve(), rel=1e-4)
    assert "Resuming from" in capsys.readouterr().out and "settings are assumed to be" in caplog.text


def test_a_model_without_a_summary_or_a_checkpoint_is_never_overwritten(run):
    folder = run(folder="done").folder
    (folder / "summary.json").write_text("")
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"summary\.json is not a run's summary: it is empty"):
        run(folder="done")
    assert snapshot(folder) == before


def test_a_plan_takes_no_setting_from_the_last_plan_in_its_folder(run):
    steps = [run("task=plan", *given, folder="same").summary["plan"]["steps"] for given in (["train.max_steps=7"], [])]
    assert steps == [7, 2]


def start_date(folder, *overrides):
    with pytest.raises(Interrupted), open_run(configure(*overrides), folder, join_ranks()) as run:
        raise Interrupted(signal.SIGTERM)
    return run.today


@pytest.fixture
def midnight(monkeypatch):
    class Later(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 1)

    return lambda: monkeypatch.setattr(run_module, "date", Later)


def test_a_run_that_was_stopped_before_it_wrote_anything_keeps_its_date(tmp_path, midnight):
    first = start_date(tmp_path / "run")
    midnight()
    assert start_date(tmp_path / "run") == first != start_date(tmp_path / "other")


@pytest.mark.parametrize("step", [1, 5])
def test_a_run_keeps_its_date_with_and_without_a_checkpoint(run, stop_at, midnight, step):
    first = stop_at(step, *SAVING).summary["date"]
    midnight()
    assert run(*SAVING, folder="stopped").summary["date"] == first != "2099-01-01"
    with pytest.raises(AlreadyFinished):
        run(*SAVING, folder="stopped")


def test_a_released_run_is_dated_by_its_folders_name_or_its_oldest_file(tmp_path):
    folder = shutil.copytree(V1 / "runs" / "dpo", tmp_path / "run")
    assert "date" not in json.loads((folder / "summary.json").read_text())
    os.utime(folder / "config.yaml", (moment := datetime(2025, 3, 4, 23, 59).timestamp(), moment))
    assert start_date(folder, *COMMANDS["dpo"]) == date(2025, 3, 4)
    named = folder.rename(tmp_path / "2025-03-03_23-50-00_dpo_0a1b2c")
    assert start_date(named, *COMMANDS["dpo"]) == date(2025, 3, 3)

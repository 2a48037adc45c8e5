import errno
import json
import os
import pickle
import signal
import subprocess
import time
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch.distributed.checkpoint import filesystem

from data.errors import UserError
from pipeline.process.launch import Interrupted, cause_of
from pipeline.runs.run import AlreadyFinished, open_run
from pipeline.runs.stored import read_config
from pipeline.tasks.export import export
from tests.support import REWARDS, Result, command, configure, environment, launch, pair_rows, snapshot, write_rows
from trainers.distributed.ranks import Ranks, join_ranks
from trainers.scoring.loaded import LoadedModel
from trainers.training.checkpoints import Checkpoint

HERE = Path(__file__).parent
SAVING = ("train.batch_size=4", "train.epochs=3", "train.save_every=3")
ITERATIVE = ("mode=iterative", "mode.prompts=6", "sampling.max_new_tokens=5", "train.batch_size=2", "reward=function")


def assert_identical(result, expected):
    torch.testing.assert_close(result.weights(), expected.weights(), rtol=0, atol=0)
    assert result.lines() == expected.lines()


def saved_steps(result):
    return sorted(path.name for path in (result.folder / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "kind", ["kto", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("iterative", "grpo"))]
)
@pytest.mark.slow
def test_a_run_killed_at_20_random_moments_ends_as_one_left_alone(kind, tmp_path, pairs):
    settings = ["model=tiny", "data=local", f"data.path={pairs}", f"data.eval_path={pairs}", "data.max_eval_examples=3"]
    settings += ["train.lr=1e-3", "train.save_every=2", "sampling.max_new_tokens=5"]
    if kind == "kto":
        settings += ["mode=kto", "train.max_steps=60", "train.eval_every=7", "train.warmup_steps=5"]
    elif kind == "grpo":  # with three updates, most checkpoints fall within a batch
        settings += ["mode=grpo", "reward=function", f"reward.function={REWARDS}:noisy", "train.batch_size=2"]
        settings += ["train.max_steps=60", "train.eval_every=7", "mode.updates=3", "mode.beta=0.1", "mode.samples=3"]
    else:
        settings += [*ITERATIVE, f"reward.function={REWARDS}:noisy", "mode.reference=previous"]
        settings += ["mode.rounds=10", "train.max_steps=6", "mode.mastered=0.6"]
    reports = [
        json.loads(
            launch(tmp_path, kills, "60", name, *settings, f"cache_dir={name}-cache", script=HERE / "killer.py").stdout
        )
        for kills, name in (("0", "alone"), ("20", "killed"))
    ]
    assert reports[1]["status"] == reports[1]["resampled"] == 0
    assert reports[1]["during_save"] >= 2
    killed, alone = Result(tmp_path / "killed"), Result(tmp_path / "alone")
    assert [line["step"] for line in killed.lines()] == list(range(61))
    assert_identical(killed, alone)
    assert killed.summary.get("rounds") == alone.summary.get("rounds")
    assert kind != "grpo" or killed.lines("samples.jsonl") == alone.lines("samples.jsonl")


@pytest.mark.parametrize("extra", [(), ("model.lora.rank=2",), ("mode=reward",)])
def test_resuming_in_the_second_epoch_gives_the_same_rows_and_weights(run, stop_at, extra):
    stopped = stop_at(8, *SAVING, *extra)
    assert (stopped.summary["status"], saved_steps(stopped)) == ("failed", ["step-3", "step-6"])
    assert_identical(run(*SAVING, *extra, folder="stopped"), run(*SAVING, *extra))
    assert saved_steps(stopped) == ["step-12", "step-9"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_and_then_leaves(run, stop_at, number):
    stopped = stop_at(2, *SAVING, number=number)
    assert (stopped.summary["status"], saved_steps(stopped)) == ("interrupted", ["step-2"])
    assert_identical(run(*SAVING, folder="stopped"), run(*SAVING))


@pytest.mark.slow
def test_sigterm_to_the_launcher_makes_two_sharded_ranks_save(tmp_path):
    arguments = ("model=tiny", "parallel=fsdp", "train.max_steps=1000", "run_dir=run", "cache_dir=cache")
    result = Result(tmp_path / "run")
    with subprocess.Popen(command(*arguments, ranks=2), cwd=tmp_path, env=environment()) as launcher:
        while launcher.poll() is None and len(result.curve()) < 2:
            time.sleep(0.1)
        launcher.terminate()
    assert result.summary["status"] == "interrupted"
    assert saved_steps(result) == [f"step-{len(result.curve())}"]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state.json", "manifest.json"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, stop_at, file, caplog, capsys):
    path = stop_at(8, *SAVING).folder / "checkpoints" / "step-6" / file
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert_identical(run(*SAVING, folder="stopped"), run(*SAVING))
    assert "step-6 is damaged" in caplog.text
    assert "checkpoints/step-3." in capsys.readouterr().out


def test_a_full_disk_loses_no_earlier_checkpoint(run, stop_at, monkeypatch):
    stopped = stop_at(5, *SAVING, "train.keep_checkpoints=1")

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*Earlier ones are intact"):
        patch.setattr(filesystem, "_write_item", full)
        run(*SAVING, "train.keep_checkpoints=1", folder="stopped")
    assert saved_steps(stopped) == ["step-3"]
    assert_identical(run(*SAVING, folder="stopped"), run(*SAVING))


def test_a_checkpoints_index_is_not_unpickled_freely(stop_at):
    folder = stop_at(5, *SAVING).folder / "checkpoints" / "step-3"
    (folder / ".metadata").write_bytes(pickle.dumps(OrderedDict()))
    with pytest.raises(UserError, match=r"collections\.OrderedDict, which is not loaded"):
        Checkpoint(folder).load(torch.nn.Linear(1, 1))


def test_a_changed_setting_or_dataset_is_refused_by_name(run, stop_at, pairs):
    before = snapshot((stopped := stop_at(5, *SAVING)).folder)
    with pytest.raises(UserError, match=r"mode\.beta was 0\.1, not 0\.2"):
        run(*SAVING, "mode.beta=0.2", folder="stopped")
    write_rows(pairs, pair_rows(16)[::-1])
    with pytest.raises(UserError, match=r"training data of data\.sources\.local .* changed"):
        run(*SAVING, folder="stopped")
    assert snapshot(stopped.folder) == before
    write_rows(pairs, pair_rows(16))
    continued = run(*SAVING, "train.micro_tokens=50", "train.layout=padded", folder="stopped")
    assert continued.curve() == pytest.approx(run(*SAVING).curve(), rel=1e-4)


def test_other_weights_at_the_models_path_are_refused(run, stop_at):
    model = run("mode=sft").folder / "model"
    stop_at(5, *SAVING, f"model.path={model}")
    (run().folder / "model" / "model.safetensors").replace(model / "model.safetensors")
    with pytest.raises(UserError, match=r"The model at model\.path=.* changed"):
        run(*SAVING, f"model.path={model}", folder="stopped")


def test_a_finished_run_is_left_alone(run):
    before = snapshot((finished := run(folder="done")).folder)
    with pytest.raises(AlreadyFinished):
        run(folder="done")
    with pytest.raises(UserError, match="other settings"):
        run("mode=sft", folder="done")
    assert snapshot(finished.folder) == before


def test_a_folder_with_other_results_or_another_run_in_it_is_refused(run, tmp_path):
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="holds a model that is not this run's"):
        run(folder="mine")
    with FileLock(tmp_path / "mine" / ".lock"), pytest.raises(UserError, match="Another run is using"):
        run(folder="mine")


def test_a_run_that_failed_before_any_result_can_be_corrected_in_place(run):
    with pytest.raises(UserError):
        run("train.batch_size=99", "train.drop_last=true", folder="again")
    assert run(folder="again").summary["status"] == "finished"


@pytest.mark.parametrize("extra", [(), ("model.lora.rank=2", "data.chat=true", "data.template=chatml")])
def test_an_exported_checkpoint_is_the_model_of_its_step(run, extra):
    constant = (*extra, "train.schedule=constant", "train.save_every=2")
    folder = run(*constant, "train.max_steps=4").folder
    for step in (2, 4):
        export(configure("task=export", f"checkpoint={folder}/checkpoints/step-{step}"), join_ranks())
        exported, expected = folder / "exports" / f"step-{step}" / "model", run(*constant, f"train.max_steps={step}")
        torch.testing.assert_close(load_file(exported / "model.safetensors"), expected.weights(), rtol=0, atol=1e-6)
        for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
            assert (exported / name).read_text() == (expected.folder / "model" / name).read_text()
    with pytest.raises(UserError, match="exists already"):
        export(configure("task=export", f"checkpoint={folder}/checkpoints/step-4"), join_ranks())


def test_running_out_of_memory_names_the_settings_that_help():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (raised.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")):
        assert "train.micro_tokens" in cause_of(error)
    assert cause_of(KeyError("a fault of the program")) is None


def test_a_signal_while_the_model_is_saved_lets_the_run_finish(run, monkeypatch, tmp_path):
    save = LoadedModel.save
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            LoadedModel, "save", lambda *given, **named: os.kill(os.getpid(), signal.SIGTERM) or save(*given, **named)
        )
        run(folder="late")
    assert Result(tmp_path / "late").summary["status"] == "finished"
    assert_identical(Result(tmp_path / "late"), run())


def test_a_changed_reward_model_is_refused(run, stop_at):
    first, second = (run("mode=reward", f"seed={seed}").folder / "model" for seed in (0, 1))
    settings = (*ITERATIVE, "reward=model", f"reward.path={first}")
    stop_at(5, *settings)
    (second / "model.safetensors").replace(first / "model.safetensors")
    with pytest.raises(UserError, match=r"The model at reward\.terms\.model\.path=.* changed"):
        run(*settings, folder="stopped")


def test_adapters_are_not_exported_onto_another_base(run):
    base = run("mode=sft").folder / "model"
    folder = run(f"model.path={base}", "model.lora.rank=2", "train.save_every=2").folder
    (run().folder / "model" / "model.safetensors").replace(base / "model.safetensors")
    with pytest.raises(UserError, match="no longer the model"):
        export(configure("task=export", f"checkpoint={folder}/checkpoints/step-2"), join_ranks())


def test_a_folder_that_another_rank_cannot_see_is_refused_untouched(stop_at, monkeypatch):
    before = snapshot(folder := stop_at(5, *SAVING).folder)
    monkeypatch.setattr(Ranks, "gather", lambda self, seen: [seen, False])
    with (
        pytest.raises(UserError, match="Rank 1 does not see"),
        open_run(read_config(folder / "config.yaml"), folder, join_ranks()) as run,
    ):
        run.start()
    assert snapshot(folder) == before

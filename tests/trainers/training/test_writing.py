"""Checkpoints that are written while the steps go on."""

import errno
import pickle
import signal
import threading
from pathlib import PureWindowsPath
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem

from data.errors import UserError
from pipeline.fit import _completing_checkpoints
from pipeline.process.launch import Interrupted
from tests.hooks import CALLBACK, Crash, after_steps, crash
from tests.support import Result, launch
from trainers.distributed.ranks import Ranks, join_ranks
from trainers.memory import devices
from trainers.training.checkpoints import Checkpoints
from trainers.training.writing import BackgroundWrite, DeferredWriter, has_room_for_copy

SAVING = ("mode=sft", "train.batch_size=2", "train.save_every=2", "train.keep_checkpoints=1", CALLBACK)


class SlowDisk:
    """Once `is_slow`, it holds each write of a background thread until someone waits for it."""

    def __init__(self, monkeypatch):
        self.is_slow, self.error, self.released = True, None, threading.Event()
        write, wait = filesystem._write_item, BackgroundWrite.wait

        def held(*given):
            if self.is_slow and threading.current_thread() is not threading.main_thread():
                assert self.released.wait(30)
                if self.error:
                    raise self.error
            return write(*given)

        def waited(background):
            self.released.set()
            try:
                wait(background)
            finally:
                self.released.clear()

        monkeypatch.setattr(filesystem, "_write_item", held)
        monkeypatch.setattr(BackgroundWrite, "wait", waited)


@pytest.fixture
def disk(monkeypatch):
    return SlowDisk(monkeypatch)


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def test_steps_go_on_during_a_write_and_the_older_checkpoint_stays_until_it_is_complete(run, disk, tmp_path):
    folder, seen = tmp_path / "run" / "checkpoints", []
    with after_steps(5, lambda model: seen.extend(listed(folder))), after_steps(5, crash), pytest.raises(Crash):
        run(*SAVING, folder="run")
    assert seen == [".saving", "step-2"]
    assert listed(folder) == ["step-4"]
    disk.is_slow = False  # step 5 changed the weights before step 4 was written
    torch.testing.assert_close(run(*SAVING, folder="run").weights(), run(*SAVING).weights(), rtol=0, atol=0)


@pytest.mark.parametrize("step", [2, 3])
def test_a_signal_waits_for_the_write_and_saves_its_own_step(stop_at, disk, step):
    stopped = stop_at(step, *SAVING[:-1], "train.keep_checkpoints=2", number=signal.SIGTERM)
    assert listed(stopped.folder / "checkpoints") == ["step-2", "step-3"][: step - 1]


def test_a_second_ctrl_c_gives_the_write_up(run, disk, tmp_path, monkeypatch):
    def twice(model):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    def cancelled(writer, name, value):
        vars(writer)[name] = value
        if name == "is_cancelled" and value:
            disk.released.set()

    monkeypatch.setattr(DeferredWriter, "__setattr__", cancelled)
    with after_steps(5, twice), pytest.raises(Interrupted):
        run(*SAVING, folder="run")
    assert listed(tmp_path / "run" / "checkpoints") == ["step-2"]


def test_a_second_ctrl_c_gives_up_a_write_that_the_first_one_waits_for():
    """The first comes outside the steps, as while a round samples."""
    calls = []

    def wait():
        signal.raise_signal(signal.SIGINT)
        calls.append("completed")

    writing = SimpleNamespace(wait=wait, cancel=lambda: calls.append("cancelled"))
    with pytest.raises(Interrupted), _completing_checkpoints(SimpleNamespace(writing=writing)):
        raise Interrupted(signal.SIGINT)
    assert calls == ["cancelled"]


@pytest.mark.parametrize("steps", [2, 8])
def test_a_failed_write_fails_the_run_even_after_its_last_step(run, disk, tmp_path, steps):
    def fail(model):
        disk.error = OSError(errno.ENOSPC, "No space left on device")
        if steps > 2:
            disk.released.set()
            next(thread for thread in threading.enumerate() if thread.name.startswith("checkpoint")).join()

    with after_steps(2, fail), pytest.raises(UserError, match=r"could not be written .* No space left"):
        run(*SAVING, f"train.max_steps={steps}", folder="run")
    result = Result(tmp_path / "run")
    assert (result.summary["status"], result.summary["steps"]) == ("failed", min(steps, 3))
    assert listed(result.folder / "checkpoints") == []


def test_a_failed_write_is_reported_beside_another_error(run, disk):
    disk.error = OSError(errno.EIO, "Input/output error")
    with after_steps(3, crash), pytest.raises(Crash, match=r"could not be written .* Input/output error"):
        run(*SAVING)


def test_a_write_keeps_its_place_when_the_working_directory_changes(disk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints = Checkpoints(tmp_path.relative_to(tmp_path), join_ranks(), keep=1)
    checkpoints.save("step-1", torch.nn.Linear(2, 2), None, {}, background := BackgroundWrite(join_ranks()))
    monkeypatch.chdir(tmp_path.parent)
    background.wait()
    assert listed(tmp_path) == ["step-1"]


def test_without_room_for_a_copy_the_save_blocks_and_torch_still_reads_it(disk, tmp_path, monkeypatch):
    memory, layer = psutil.virtual_memory(), torch.nn.Linear(8, 8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=500))
    Checkpoints(tmp_path, join_ranks(), keep=1).save("step-1", layer, None, {}, BackgroundWrite(join_ranks()))
    assert listed(tmp_path) == ["step-1"]
    assert len(list(tmp_path.glob("step-1/*.distcp"))) == 2  # torch holds all of a file's tensors in host memory
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded := {"model.weight": torch.zeros(8, 8)}, checkpoint_id=tmp_path / "step-1")
    assert torch.equal(loaded["model.weight"], layer.weight)


@pytest.mark.parametrize(("limit", "step_peak", "free"), [(1000, 0, 160 / 2), (100, 0, 50 - 2), (100, 20, 50 - 20)])
def test_the_copy_may_take_half_of_what_is_free_for_each_of_a_nodes_two_ranks(monkeypatch, limit, step_peak, free):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=200, available=160))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=2))
    monkeypatch.setattr(devices, "cgroup_limits", lambda: [limit])
    ranks, largest = Ranks(None, 0, 4, torch.device("cpu")), 4 * free / 2
    assert [has_room_for_copy(size, ranks, step_peak) for size in (largest, largest + 1)] == [True, False]


def test_a_checkpoint_that_was_written_on_windows_loads(tmp_path):
    checkpoints, (layer, other) = Checkpoints(tmp_path, join_ranks(), keep=1), (torch.nn.Linear(2, 2) for _ in range(2))
    checkpoints.save("step-1", layer, None, {})
    checkpoint, index = checkpoints.latest(), tmp_path / "step-1" / ".metadata"
    stored = pickle.loads(index.read_bytes())
    stored.storage_meta.checkpoint_id = PureWindowsPath(r"C:\runs\a\checkpoints\.saving")
    index.write_bytes(pickle.dumps(stored, protocol=2).replace(b"\nPureWindowsPath\n", b"\nWindowsPath\n"))
    checkpoint.load(other)
    assert torch.equal(other.weight, layer.weight)


FULL_ON_RANK_ONE = """
import errno, os
import train
from torch.distributed.checkpoint import filesystem

def write(*given, real=filesystem._write_item):
    if os.environ["RANK"] == "1" and os.path.exists("run/checkpoints/step-1"):
        raise OSError(errno.ENOSPC, "No space left on device")
    return real(*given)

filesystem._write_item = write
train.main()
"""


@pytest.mark.slow
def test_a_failed_write_on_one_rank_fails_both_and_keeps_the_earlier_checkpoint(tmp_path):
    (script := tmp_path / "full.py").write_text(FULL_ON_RANK_ONE)
    settings = ("model=tiny", "mode=sft", "train.save_every=1", "train.keep_checkpoints=1", "data.max_eval_examples=0")
    done = launch(tmp_path, *settings, "train.max_steps=4", "run_dir=run", ranks=2, check=False, script=script)
    assert all(f"[rank {rank}] Error: A checkpoint could not be written" in done.stderr for rank in range(2))
    assert (Result(tmp_path / "run").summary["status"], listed(tmp_path / "run/checkpoints")) == ("failed", ["step-1"])

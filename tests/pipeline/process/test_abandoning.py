"""A signal while a reward hangs, and a reward's error on one of several ranks."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from pipeline.process.abandoning import call_on_all_ranks
from pipeline.process.launch import Abandoned, defer_signals
from tests.pipeline.runs.test_restarts import assert_identical, saved_steps
from tests.support import Result, launch
from trainers.distributed.ranks import join_ranks

GRPO = ("mode=grpo", "mode.samples=2", "train.batch_size=2", "train.max_steps=3", "sampling.max_new_tokens=3")
REWARD = """
import asyncio, os, re, signal, subprocess, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def signal_soon():
    Path("signalled").touch()
    subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -TERM {{os.getpid()}}"])

def swallow():
    while True:
        try:
            time.sleep(60)
        except BaseException:
            pass

def score(prompts, replies, trainer_state):
    rank = os.environ.get("RANK")
    if trainer_state.global_step == 2 and not Path("fixed").exists():
        {}
    return [len(set(reply)) + at for at, reply in enumerate(replies)]
"""


def call(work):
    return call_on_all_ranks(join_ranks(), work, pytest.fail)


def stop_self():
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_ends_a_call_that_waits_again_as_it_cleans_up():
    released = Event()

    def work():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(released.wait, 30)
            stop_self()
            time.sleep(30)

    started = time.monotonic()
    with defer_signals(), pytest.raises(Abandoned, match="SIGTERM"):
        call(work)
    released.set()
    assert time.monotonic() - started < 10


def test_after_a_signal_no_call_begins():
    calls = []
    with defer_signals(), pytest.raises(Abandoned):
        stop_self()
        call(lambda: calls.append(None))
    assert not calls


def test_a_worker_that_the_call_forks_dies_of_sigterm_and_does_not_stop_the_run():
    def work():
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        worker.start()
        worker.terminate()
        worker.join()
        return worker.exitcode

    with defer_signals():
        assert call(work) == [-signal.SIGTERM]


@pytest.mark.slow
def test_a_run_whose_batch_was_abandoned_resumes_to_the_same_result(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARD.format("signal_soon(); time.sleep(30)"))
    settings = (*GRPO, "reward=function", "reward.function=mine.py:score")
    with pytest.raises(Abandoned):
        run(*settings, folder="stopped")
    assert saved_steps(Result(tmp_path / "stopped")) == ["step-2"]
    (tmp_path / "fixed").touch()
    assert_identical(run(*settings, folder="stopped"), run(*settings))


def stopped(folder, pairs, deed, ranks=1):
    """A run whose reward does the deed after step 2, which must then be saved."""
    (folder / "mine.py").write_text(REWARD.format(deed))
    data = ("model=tiny", f"data.path={pairs}", "data.eval_fraction=0", "run_dir=run")
    done = launch(folder, *GRPO, *data, "reward=function", "reward.function=mine.py:score", ranks=ranks, check=False)
    assert done.returncode and saved_steps(Result(folder / "run")) == ["step-2"], done.stderr[-3000:]
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    "hang",
    [
        "swallow()",
        "os.chdir('/'); os.system('sleep 90')",
        "re.match('(a+)+b', 'a' * 99)",
        "ThreadPoolExecutor().submit(time.sleep, 90).result()",
        "return asyncio.to_thread(time.sleep, 90)",
    ],
)
def test_sigterm_saves_the_last_step_and_ends_the_process_however_the_reward_hangs(hang, tmp_path, pairs):
    done = stopped(tmp_path, pairs, f"signal_soon(); {hang}")
    assert time.time() - (tmp_path / "signalled").stat().st_mtime < 10
    assert (done.returncode, Result(tmp_path / "run").summary["status"]) == (143, "interrupted")
    assert "Saved step 2" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deed", "said"),
    [
        ("signal_soon() if rank == '0' else time.sleep(90)", "Stopped by SIGTERM"),
        ("signal_soon(); swallow() if rank == '0' else time.sleep(90)", "Stopped by SIGTERM"),
        ("1 / 0 if rank == '1' else None", "function raised ZeroDivisionError"),
        ("1 / 0 if rank == '1' else time.sleep(90)", "function raised ZeroDivisionError"),
    ],
)
def test_two_ranks_save_together_whichever_hangs_fails_or_gets_the_signal(deed, said, tmp_path, pairs):
    assert said in stopped(tmp_path, pairs, deed, ranks=2).stderr

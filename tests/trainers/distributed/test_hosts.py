"""parallel=hsdp on two hosts with two ranks each, against one process, and what happens when a host is lost."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import ROOT, Result, launch, plainly, run_in_process
from tests.trainers.distributed.hosts import Hosts, Unavailable
from tests.trainers.distributed.test_ranks import Bench, assert_same_run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

JOBS = Path(__file__).parent / "jobs.py"
EACH_STEP = ["mode=sft", "train.save_every=1", "train.keep_checkpoints=3"]
LEAN = {"adamw_8bit": [], "adamw_bf16": ["train.precision=bf16"]}
# The second host stays in this callback, so that the first waits for it in a collective.
PAUSE = """
import os, pathlib, time
def pause(step, metrics, model):
    if str(step) == os.environ.get("PAUSE_AT") and os.environ["GROUP_RANK"] == "1":
        pathlib.Path(f"paused-{step}").touch()
        time.sleep(3600)
"""


@pytest.fixture(scope="module")
def hosts():
    with ExitStack() as stack:
        try:
            made = Hosts(stack)
        except (Unavailable, OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs unshare, nsenter, ip and the right to make network namespaces: {error}")
        yield made


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("hosts"))
    bench.jobs |= {name: [*EACH_STEP, f"train.optimizer={name}", *more] for name, more in LEAN.items()}
    return bench


def finish(launchers):
    for done in [launcher.wait(300) for launcher in launchers]:
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@pytest.fixture(scope="module")
def four(hosts, bench):
    names = ["few", "iterative", *LEAN]
    jobs = {str(bench.result(name, 4, "hsdp").folder): bench.overrides(name, 4, "hsdp") for name in names}
    (file := bench.folder / "jobs.json").write_text(json.dumps(jobs))
    with hosts.launched(bench.folder, JOBS, file) as launchers:
        finish(launchers)
    return bench


def test_the_curve_and_the_saved_model_are_one_processs_even_with_ranks_that_have_no_example(four):
    result, expected = four.result("few", 4, "hsdp"), four.result("few")
    assert_same_run(result, expected, 4)
    torch.testing.assert_close(result.weights(), expected.weights(), rtol=1e-4, atol=2e-5)


def test_the_hosts_sample_what_one_process_does(four):
    result, first = four.result("iterative", 4, "hsdp"), "rounds/1/samples.jsonl"
    assert [entry["round"] for entry in result.summary["rounds"]] == [0, 1, 2]
    assert result.lines(first) == four.result("iterative").lines(first)


@pytest.mark.parametrize("name", LEAN)
def test_the_lean_optimizers_follow_one_process(four, name):
    for curve in ("train/loss", "train/grad_norm"):
        assert four.result(name, 4, "hsdp").curve(curve) == pytest.approx(four.result(name).curve(curve), rel=0.02)


def after_one_step(whole, folder):
    shutil.copytree(whole.folder, folder, ignore=shutil.ignore_patterns("model", "final", "step-[23]"))
    (folder / "summary.json").write_text(json.dumps(whole.summary | {"status": "running"}))
    return folder


def test_a_checkpoint_of_two_hosts_resumes_in_one_process(four, tmp_path):
    whole = four.result("adamw_bf16", 4, "hsdp")
    again = run_in_process(after_one_step(whole, tmp_path / "run"), *four.overrides("adamw_bf16", 1, "ddp"))
    assert again.lines()[:2] == whole.lines()[:2]
    assert again.curve() == pytest.approx(whole.curve(), rel=0.02)


def test_8_bit_moments_of_two_hosts_resume_under_fsdp_on_one_hosts_ranks(four, tmp_path):
    whole = four.result("adamw_8bit", 4, "hsdp")
    jobs = {str(after_one_step(whole, tmp_path / "run")): four.overrides("adamw_8bit", 2, "fsdp")}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    assert "Resuming from" in launch(tmp_path, "jobs.json", ranks=2, script=JOBS).stdout
    assert_same_run(Result(tmp_path / "run"), whole, 2)


def test_when_a_host_is_killed_or_cut_off_the_other_stops_and_the_same_command_resumes(hosts, bench, tmp_path):
    (tmp_path / "pause.py").write_text(PAUSE)
    command = [ROOT / "train.py", *plainly(bench.overrides("saved", 4, "hsdp")), "callbacks=[pause.py:pause]"]
    command.append("run_dir=run")

    def until_paused(step, launchers):
        while not ((tmp_path / f"paused-{step}").exists() and (tmp_path / f"run/checkpoints/step-{step}").exists()):
            assert all(launcher.process.is_alive() for launcher in launchers), launchers[0].wait(60).stderr
            time.sleep(0.1)

    with hosts.launched(tmp_path, *command, PAUSE_AT="2", PREFTUNE_NODE_TIMEOUT="5") as launchers:
        until_paused(2, launchers)
        first = psutil.Process(launchers[0].process.pid)
        for process in (first, *first.children(recursive=True)):
            process.kill()
        other = launchers[1].wait(60)
    assert other.returncode == 1 and "node 0 has not answered for 5 seconds" in other.stderr

    with hosts.launched(tmp_path, *command, PAUSE_AT="4", PREFTUNE_NODE_TIMEOUT="5") as launchers:
        until_paused(4, launchers)
        hosts.ip(1, "link set cable down")
        try:
            ended = [launcher.wait(60) for launcher in launchers]
        finally:
            hosts.ip(1, "link set cable up")
    assert "checkpoints/step-2." in ended[0].stdout
    for done, lost in zip(ended, (1, 0), strict=True):
        assert done.returncode == 1 and f"node {lost} has not answered for 5 seconds" in done.stderr

    with hosts.launched(tmp_path, *command) as launchers:
        finish(launchers)
        assert "checkpoints/step-4." in launchers[0].wait(0).stdout
    result, expected = Result(tmp_path / "run"), bench.result("saved")
    assert_same_run(result, expected, 4)
    torch.testing.assert_close(result.weights(), expected.weights(), rtol=1e-4, atol=2e-5)

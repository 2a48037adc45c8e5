"""sampling.command: the run starts its server, reports its failures, and stops it however the run ends."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from data.errors import ServerLost, UserError
from pipeline.composing import config_or_stages
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.layers import merge_stored_run
from pipeline.rollouts import server as connecting
from pipeline.trackers.privacy import tracked_config
from tests.support import FORKS, Result, command, configure, environment, launch
from tests.trainers.sampling import relay
from tests.trainers.sampling.served import PROMPTS, SMALL, opened
from trainers.sampling.server_process import ServerProcess

GRPO = ("mode=grpo", *SMALL, "mode.samples=2", "train.batch_size=2", "train.max_steps=1", "train.precision=fp32")


def starting(*words):
    return "sampling.engine=vllm", "sampling.patience=20", f"sampling.command={json.dumps(shlex.join(words))}"


def relayed(server, *options):
    program = ("MINE=1", sys.executable, "-S", relay.__file__, server.url.rpartition(":")[2])
    return *starting(*program, "serve", *options), f"model.path={server.path}"


def starts(folder):
    return [json.loads(line) for line in (folder / "vllm.log").read_text().splitlines() if line.startswith("{")]


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def require_ended(start):
    eventually(lambda: all(map(has_ended, start["pids"])))


def test_the_run_starts_its_server_with_the_options_it_needs_and_stops_it(serve, tmp_path, monkeypatch):
    server, memory = serve(), tmp_path / "memory"
    monkeypatch.setattr(connecting, "SHARED_MEMORY", memory)
    monkeypatch.setenv("MASTER_PORT", "1")
    memory.mkdir()
    with (
        pytest.raises(ZeroDivisionError),
        opened(tmp_path, *relayed(server, "--dtype", "auto", "$(a b)")) as session,
    ):
        assert session.error(session.sample()) < 1e-4
        (start,), (private,) = starts(session.run.folder), memory.iterdir()
        assert not any(map(has_ended, start["pids"]))
        assert Path(server.read_from).parent == private and private.stat().st_mode & 0o777 == 0o700
        raise ZeroDivisionError
    require_ended(start)
    words = start["words"]
    assert words[:4] == ["serve", server.path, "--host", "127.0.0.1"] and words[-3:] == ["--dtype", "auto", "$(a b)"]
    assert {"MINE", "VLLM_SERVER_DEV_MODE"} <= set(start["variables"]) and "MASTER_PORT" not in start["variables"]
    assert not list(memory.iterdir())


def test_a_server_that_dies_is_not_waited_for_and_leaves_its_weights_folder_to_the_run(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(connecting, "SHARED_MEMORY", memory := tmp_path / "memory")
    memory.mkdir()
    with opened(tmp_path, *relayed(serve()), "sampling.patience=1000") as session:
        (start,), (private,) = starts(session.run.folder), memory.iterdir()
        supervisor = psutil.Process(start["pids"][0]).ppid()
        os.kill(start["pids"][0], signal.SIGKILL)
        eventually(lambda: has_ended(supervisor))
        assert private.is_dir()
        with pytest.raises(ServerLost, match=r"(?s)has ended.*vllm\.log ends.*with the code -9"):
            session.sample()
        require_ended(start)
    assert not list(memory.iterdir())


FAILS = "echo ValueError: the cause; seq 30; echo key $VLLM_API_KEY; exit 3"


@pytest.mark.parametrize(
    ("words", "patience", "said"),
    [
        (
            ("sh", "-c", FAILS, "serve"),
            20,
            r"has ended.*ValueError: the cause\n  \.\.\.\n  18\n.*key \[key\]\n.*the code 3",
        ),
        (("sh", "-c", "echo Loading; exec sleep 60", "serve"), 0.1, r"not ready after 0\.5 s.*Loading"),
        (("/no/vllm", "serve"), 20, "begins with /no/vllm, which is not a program"),
    ],
    ids=["ends", "hangs", "is missing"],
)
def test_a_server_that_does_not_start_is_reported(words, patience, said, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame")
    monkeypatch.setattr(connecting, "SHARED_MEMORY", memory := tmp_path / "memory")
    memory.mkdir()
    before = psutil.Process().children(recursive=True)
    with (
        pytest.raises(UserError, match=f"(?s){said}"),
        opened(tmp_path, "model=tiny", *starting(*words), f"sampling.patience={patience}"),
    ):
        pytest.fail("The policy has loaded.")
    assert psutil.Process().children(recursive=True) == before and not list(memory.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mode=grpo", "stages=[grpo]"])
def test_the_log_of_a_server_that_does_not_start_is_kept_without_a_run_dir(mode, pairs, tmp_path):
    server = starting(sys.executable, "-c", "exit('no card')", "serve")
    done = launch(tmp_path, mode, "model=tiny", "reward=brevity", f"data.path={pairs}", *server, check=False)
    (log,) = tmp_path.glob("outputs/**/vllm.log")
    assert done.returncode and "no card" in log.read_text()


@pytest.mark.parametrize("words", [("./start.sh",), ("vllm", "serve", "--port", "81"), ("vllm", "serve", "--port=81")])
def test_a_command_that_chooses_its_own_port_needs_the_address(words):
    with pytest.raises(UserError, match="chooses its own port"):
        configure(*GRPO, *starting(*words))
    assert configure(*GRPO, *starting(*words), "sampling.url=http://127.0.0.1:81").sampling.command


def test_a_server_finds_the_programs_of_its_environment_and_not_the_trainers_allocator(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    for name, text in {"vllm": "its-ninja", "its-ninja": 'echo "built [$PYTORCH_CUDA_ALLOC_CONF]"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o700)
    process = ServerProcess([str(tmp_path / "vllm")], {}, tmp_path / "vllm.log", None)
    eventually(lambda: process.has_ended)
    assert "built []" in process.last_output()


def test_a_server_that_is_already_at_the_address_is_not_taken_for_the_runs(serve, tmp_path):
    server = serve()
    with (
        pytest.raises(UserError, match="A server is already at"),
        opened(tmp_path, *relayed(server), f"sampling.url={server.url}", "sampling.patience=0.01"),
    ):
        pass
    assert not server.requests and not (tmp_path / "run" / "vllm.log").exists()


def test_a_server_ends_when_the_process_that_started_it_is_killed(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-S", relay.__file__, "1", "--port", "0"]
    code = f"""
from pathlib import Path
from trainers.sampling.server_process import ServerProcess
ServerProcess({words!r}, {{}}, Path("vllm.log"), Path("scratch"))
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment(), stdin=subprocess.PIPE
    ) as owner:
        eventually(lambda: (tmp_path / "vllm.log").exists() and starts(tmp_path))
        owner.kill()
    require_ended(*starts(tmp_path))
    assert not scratch.exists()


@pytest.mark.slow
def test_a_stored_command_is_never_run_or_put_on_the_card(run, serve, held_out):
    server = serve()
    trained = run(*GRPO, *relayed(server, "--private-word"), held_out, "sampling.colocate=true", rows=PROMPTS)
    measured = run("task=eval", f"model.path={trained.folder / 'model'}", held_out, rows=PROMPTS)
    assert "colocate: false" in (measured.folder / "config.yaml").read_text()
    with pytest.raises(UserError, match="needs the server's address"):
        config_or_stages((line := Command.of([f"continue_from={trained.folder}"])).compose(), line)
    assert [log.parent for log in trained.folder.parent.glob("*/vllm.log")] == [trained.folder]
    assert len(starts(trained.folder)) == 1 and "private-word" in (trained.folder / "config.yaml").read_text()
    assert "private-word" not in (trained.folder / "model" / "README.md").read_text()


@pytest.mark.parametrize("key", ["sampling.command", "stage.grpo.sampling.command"])
def test_a_key_is_refused_before_a_sweep_can_save_it(key):
    with pytest.raises(UserError, match=r"holds a key(?!.*sesame)"):
        for_hydra(["-m", "train.lr=0.1,0.2", f"{key}=vllm serve --api-key sesame"])


def test_a_command_is_read_as_typed_and_goes_to_no_tracker_or_later_run():
    typed = "CUDA_VISIBLE_DEVICES=1,2 ~/vllm serve --private-word '{\"a\": 1}'"
    config = configure(*for_hydra([*GRPO, "sampling.engine=vllm", f"sampling.command={typed}"]))
    assert config.sampling.command == typed
    merged = merge_stored_run(config, configure("task=eval")).sampling
    assert (merged.engine, merged.command) == ("vllm", None)
    config.stage = {"grpo": {"sampling.command": "private-word", "sampling": {"command": "private-word"}}}
    assert "private-word" not in repr(tracked_config(config))


@pytest.mark.slow
def test_a_signal_saves_the_step_and_stops_the_server_and_a_restart_needs_the_command(serve, pairs, tmp_path):
    result, server = Result(tmp_path / "run"), serve()
    settings = (*GRPO, "data=local", f"data.path={pairs}", "data.eval_fraction=0", f"run_dir={result.folder}")
    settings += ("train.max_steps=8", "sampling.colocate=true")
    line, env = command(*settings, *relayed(server)), environment(XDG_CACHE_HOME=str(tmp_path / "cache"))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with FORKS.start(line, tmp_path, env) as fork:
            requests = count()

            def send(route, body, pid=fork.process.pid, number=number, requests=requests):
                if body.get("n") == 2 and next(requests) == 2:  # in the attempt's second step
                    os.killpg(pid, number)  # as a terminal does

            server.before = send
            done = fork.wait(120)
        assert done.returncode and ("Saved step" in done.stdout) == (number != signal.SIGKILL), done.stderr
        require_ended(starts(result.folder)[-1])
        assert not Path(server.read_from).parent.exists()
        server.restart()
    bare = launch(tmp_path, *(item for item in settings if "colocate" not in item), check=False)
    assert "sampling.command='vllm serve'" in bare.stderr and len(starts(result.folder)) == 3
    launch(tmp_path, *settings, *relayed(server))
    assert result.summary["steps"] == 8


@pytest.mark.slow
def test_one_of_two_ranks_starts_the_server_and_it_sleeps_for_both(serve, pairs, tmp_path):
    result, server = Result(tmp_path / "run"), serve()
    data = ("data=local", f"data.path={pairs}", "data.eval_fraction=0", f"run_dir={result.folder}")
    settings = ("parallel=fsdp", "sampling.colocate=true", "train.max_steps=2", "train.lr=0.01", "train.log_every=1")
    launch(tmp_path, *GRPO, *data, *relayed(server), *settings, ranks=2)
    (start,) = starts(result.folder)
    require_ended(start)
    assert not [name for name in start["variables"] if name.endswith("RANK")]
    assert len(server.bodies("sleep")) == 3 and max(result.curve("train/sampling/sampling_logp_difference/max")) < 1e-4

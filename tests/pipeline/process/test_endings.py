"""How the command ends: never with 0 unless its work is done, and in time for a scheduler."""

import io
import shutil
import signal
import sys

import pytest
from hydra import compose, initialize_config_module

from pipeline.sweeps import SweepTable
from tests.hooks import CALLBACK, after_steps
from tests.pipeline.runs.test_inputs import alter
from tests.pipeline.whole_job import whole_job
from tests.released.test_stored import V1
from tests.support import Result, launch, write_rows

QUICK = ("model=tiny", "train.max_steps=1", "data.max_eval_examples=2", "train.show_replies=0")
LOSS = (
    "import sys\ncalls = []\ndef f(chosen, rejected, mode):\n    calls.append(1)\n    {}\n    return -chosen.policy\n"
)
REWARD = ("mode=iterative", "reward=function", "reward.function=mine.py:f", "sampling.max_new_tokens=2")


@pytest.mark.parametrize(
    ("code", "settings"),
    [
        ("import sys\nsys.exit()", ("mode=dpo", "mode.loss=mine.py:f")),
        (LOSS.format("sys.exit(0)"), ("mode=dpo", "mode.loss=mine.py:f")),
        (LOSS.format("len(calls) > 12 and sys.exit()"), ("mode=dpo", "mode.loss=mine.py:f", "train.max_steps=9")),
        ("import sys\ndef f(prompts, replies): sys.exit()", REWARD),
    ],
    ids=["import", "trial", "step", "reward"],
)
def test_an_exit_in_a_users_function_is_an_error(code, settings, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(SystemExit) as raised:
        whole_job(tmp_path, *settings)
    message = capsys.readouterr().err
    assert raised.value.code == 1
    assert "mine.py" in message and "exit" in message.lower() and "Traceback" not in message


def test_so_is_an_exit_that_would_skip_all_handlers(tmp_path):
    (tmp_path / "mine.py").write_text("from os import _exit\ndef f(chosen, rejected, mode): _exit(0)")
    done = launch(tmp_path, *QUICK, "mode.loss=mine.py:f", check=False)
    assert (done.returncode, "mine.py, line 2) called exit(0)" in done.stderr) == (1, True)


@pytest.mark.slow
def test_a_sweep_fails_for_a_damaged_job_and_for_jobs_of_two_models(tmp_path):
    model = shutil.copytree(V1 / "base", tmp_path / "base")
    sweep = ("-m", *QUICK, "task=eval", "model.path=base", "run_dir=sweep")
    launch(tmp_path, *sweep, "mode.beta=0.1,0.2")
    next(tmp_path.glob("sweep/*beta=0.2*/summary.json")).write_text("")
    alter(model)
    done = launch(tmp_path, *sweep, "mode.beta=0.3", check=False)
    assert done.returncode == 1
    assert "summary.json is not a run's summary: it is empty" in done.stderr
    assert "The model at model.path changed between the jobs" in done.stderr
    assert done.stdout.rpartition("Jobs in")[2].count("base (weights ") == 2


@pytest.mark.parametrize("numbers", [[signal.SIGUSR1], [signal.SIGUSR2], [signal.SIGTERM, signal.SIGUSR2]])
def test_a_schedulers_notice_saves_the_step_and_then_reaches_the_launchers_handler(numbers, tmp_path):
    requeued = []

    def signalled(model):
        for number in numbers:
            signal.raise_signal(number)

    def requeue(*_):
        requeued.append((Result(tmp_path / "run").summary["status"], (tmp_path / "run/checkpoints/step-1").exists()))

    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        with after_steps(1, signalled), pytest.raises(SystemExit):
            whole_job(tmp_path, "run_dir=run", CALLBACK)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert requeued == [("interrupted", True)]


NOTICE_ONCE = """
import pathlib, signal
calls = []
def loss(chosen, rejected, mode):
    calls.append(1)
    if len(calls) == 20 and not pathlib.Path("sent").exists():
        pathlib.Path("sent").touch()
        signal.raise_signal(signal.SIGUSR2)
    return rejected.log_ratio - chosen.log_ratio
"""


@pytest.mark.slow
def test_submitit_requeues_a_job_which_goes_on_from_its_checkpoint(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "my loss.py").write_text(NOTICE_ONCE)
    launch(tmp_path, "-m", "hydra/launcher=submitit_local", *QUICK, "train.max_steps=12", "mode.loss=my loss.py:loss")
    (summary,) = tmp_path.glob("outputs/*/*/summary.json")
    assert [line["step"] for line in Result(summary.parent).lines()] == list(range(13))
    assert any("Resuming from" in path.read_text() for path in tmp_path.glob("outputs/*/.submitit/*/*.out"))


@pytest.mark.parametrize(("given", "times"), [((), 20), (("hydra.launcher.max_num_timeout=0",), 0)])
def test_a_job_on_slurm_may_be_requeued_unless_that_is_refused(given, times, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("PREFTUNE_UNSWEPT_KEYS", "")
    with initialize_config_module("conf", version_base="1.3"):
        config = compose("config", ["hydra/launcher=submitit_slurm", *given], return_hydra_config=True)
    SweepTable().on_multirun_start(config)
    assert config.hydra.launcher.max_num_timeout == times


def test_an_ascii_terminal_gets_every_character_spelled_out(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Où?", "completion": " Là."}] * 2)
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    whole_job(tmp_path, "task=inspect", "data=local", f"data.path={rows}", "data.eval_fraction=0")
    assert b"[[L\\xe0." in screen.buffer.getvalue()

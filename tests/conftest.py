import gc
import os
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from pipeline.process.launch import Interrupted
from tests.hooks import CALLBACK, Crash, after_steps, crash
from tests.support import Result, pair_rows, run_in_process, write_rows
from trainers.runtime.memory import keep_freed_memory, prepare_process

# As a job does. Without them the tests with real models spend much of their time on page faults.
prepare_process()
keep_freed_memory()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("xdist"):  # as under `make gpu`
        config.addinivalue_line("markers", "xdist_group: tests that share a process when there are several")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """A run collects garbage several times, and would walk all that earlier tests have imported and cached."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data-home"))
    monkeypatch.delenv("PREFTUNE_DATA_ROOT", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded cases and public data samples."""
    if not (folder := os.environ.get("PREFTUNE_TEST_DATA")):
        pytest.skip("PREFTUNE_TEST_DATA does not name the folder of recorded cases and data samples")
    if not Path(folder).is_dir():
        pytest.fail(f"PREFTUNE_TEST_DATA={folder} is not a folder")
    return Path(folder).resolve()


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", pair_rows(16))


@pytest.fixture
def run(tmp_path, pairs):
    """Trains the tiny model on 16 pairs in this process, unless the overrides say otherwise."""
    numbers = count()

    def start(*overrides, folder=None, rows=None):
        number = next(numbers)
        path = pairs if rows is None else write_rows(tmp_path / f"rows-{number}.jsonl", rows)
        local = not any(item.startswith("data=") for item in overrides)
        data = ["data=local", f"data.path={path}", "data.eval_fraction=0"] if local else []
        usual = ["model=tiny", *data, "train.lr=1e-3", "train.precision=fp32", "train.show_replies=0"]
        usual += ["train.epochs=1"] if not any(item.startswith("continue_from") for item in overrides) else []
        usual += ["sampling.max_new_tokens=64"] * ("task=score" not in overrides) + ["train.measure_drift=false"]
        folder = tmp_path / (folder or f"run-{number}")
        return run_in_process(folder, *usual, f"cache_dir={tmp_path / 'cache'}", *overrides)

    return start


@pytest.fixture
def stop_at(run, tmp_path):
    """Runs in the folder "stopped" until its nth step, in which it gets the signal `number` or else crashes."""

    def start(count, *overrides, number=None, **options):
        stop = (
            after_steps(count, lambda _: os.kill(os.getpid(), number)) if number else after_steps(count - 1 or 1, crash)
        )
        with stop, pytest.raises(Interrupted if number else Crash):
            run(*overrides, CALLBACK, folder="stopped", **options)
        return Result(tmp_path / "stopped")

    return start

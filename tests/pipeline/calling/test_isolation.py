"""What a call does to the process that makes it."""

import gc
import logging
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from huggingface_hub.utils import are_progress_bars_disabled
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.version import getbase
from omegaconf import OmegaConf

import preftune
from data.errors import UserError
from tests.support import REWARDS, Result
from trainers.distributed.ranks import join_ranks


def state():
    logs = map(logging.getLogger, (None, "preftune", "transformers"))
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(log.level, log.propagate, list(log.handlers)) for log in logs],
        "process": (Path.cwd(), list(sys.argv), list(sys.path), dict(os.environ), os._exit, gc.get_threshold()),
        "output": (sys.stdout, sys.stdout.errors, list(warnings.filters)),
        "bars": (datasets.is_progress_bar_enabled(), transformers.logging.is_progress_bar_enabled()),
        "hub": are_progress_bars_disabled(),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")),
        "hydra": (HydraConfig.instance().cfg, dict(ConfigStore.instance().repo), getbase()),
        "accelerate": [dict(kind._shared_state) for kind in (AcceleratorState, GradientState, PartialState)],
    }


@pytest.fixture
def unusual_process(monkeypatch, request, tmp_path):
    """A caller in the middle of its own Hydra sweep, with its own Accelerator, and with gradients off."""
    for kind in (AcceleratorState, GradientState, PartialState):
        monkeypatch.setattr(kind, "_shared_state", {})
    Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    join_ranks.cache_clear()
    sweep = {"hydra": {"mode": "MULTIRUN", "runtime": {"output_dir": str(tmp_path / "theirs")}}}
    monkeypatch.setattr(HydraConfig.instance(), "cfg", OmegaConf.create(sweep))
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store(name="schema", node={"theirs": 1})
    monkeypatch.setattr(logging.getLogger("preftune"), "handlers", [])
    monkeypatch.delenv("LRU_CACHE_CAPACITY")
    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    thresholds = gc.get_threshold()
    request.addfinalizer(lambda: (gc.set_threshold(*thresholds), torch.set_default_dtype(torch.float32)))
    gc.set_threshold(70_000)
    torch.set_default_dtype(torch.float64)


def test_a_call_neither_depends_on_the_process_nor_changes_it(call, request):
    def train():
        return call("mode=grpo", "train.max_steps=1", reward=f"{REWARDS}:noisy", run_dir=f"run-{len(runs)}")

    runs = []
    with ThreadPoolExecutor(1) as thread:
        runs.append(thread.submit(train).result())
    request.getfixturevalue("unusual_process")
    with torch.no_grad(), torch.autocast("cpu"):
        before = state()
        runs.append(train())
        assert state() == before
        with pytest.raises(UserError, match="SystemExit"):
            call("mode=grpo", reward=lambda prompts, replies: sys.exit(0))
        assert state() == before
    assert runs[1].folder == Path.cwd() / "run-1"
    assert Result(runs[0].folder).lines() == Result(runs[1].folder).lines()
    torch.testing.assert_close(*(Result(run.folder).weights() for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_saves_the_run_and_a_repeated_call_continues(number, call, caplog):
    calls, handled = [], []

    def reward(prompts, replies):
        calls.append(None)
        if len(calls) == 1:
            os.kill(os.getpid(), number)
        return [len(reply) for reply in replies]

    previous = signal.signal(signal.SIGTERM, lambda *_: handled.append(preftune.load("a").summary["status"]))
    try:
        with pytest.raises(KeyboardInterrupt):
            call("mode=grpo", "train.epochs=1", reward=reward, run_dir="a")
    finally:
        signal.signal(signal.SIGTERM, previous)
    stopped = preftune.load("a")
    assert (stopped.summary["status"], stopped.model_path) == ("interrupted", None)
    assert handled == (["interrupted"] if number == signal.SIGTERM else [])
    assert call("mode=grpo", "train.epochs=1", reward=reward, run_dir="a").summary["steps"] == len(calls) - 1 == 2
    assert "changed" not in caplog.text  # though the function's own list has grown


@pytest.mark.slow
def test_no_weights_outlive_a_call_even_if_its_error_is_kept(call):
    def weights():
        gc.collect()
        return sum(type(value) is torch.nn.Parameter and not value.is_meta for value in gc.get_objects())

    before = weights()
    run = call("mode=kto", "model.lora.rank=2", "train.max_steps=1")
    assert run.adapter_path and weights() == before
    with pytest.raises(UserError, match="inside one of its own runs") as kept:
        call("mode=grpo", reward=lambda prompts, replies: call())
    assert kept.value and weights() == before

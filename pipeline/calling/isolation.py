"""Gives a job the global state that the command would have, and then restores the state of the caller's process."""

import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins

from data.errors import UserError
from data.reading.in_memory import forget_rows
from pipeline.config.conversion import schema_tree
from pipeline.process.console import caller_console
from trainers.runtime.memory import tuned_process

_job_lock = threading.RLock()
_running = threading.Lock()  # held during a call, to detect a nested one


@contextmanager
def isolated_job() -> Iterator[None]:
    """Run the block as the process's one job. A call from another thread waits for it."""
    with _job_lock, ExitStack() as stack:
        if _running.locked():
            raise UserError("preftune was called from inside one of its own runs. Call it before or after.")
        stack.enter_context(_running)
        stack.callback(forget_rows)
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        for block in (_isolated_hydra(), caller_console(), tuned_process()):
            stack.enter_context(block)
        yield


@contextmanager
def isolated_libraries() -> Iterator[None]:
    """Give the block the libraries' usual settings, and then restore the caller's settings and random state."""
    import datasets
    import huggingface_hub.utils as hub
    import numpy as np
    import torch
    import transformers
    from accelerate.state import AcceleratorState, GradientState, PartialState

    from trainers.runtime.plugins import forget_user_code

    with ExitStack() as stack:
        stack.callback(forget_user_code)  # a closure may hold a lot of memory
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        kind = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
        devices = range(torch.accelerator.device_count() if kind else 0)
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind or "cuda"))

        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if (device := torch.get_default_device()).type != "cpu":
            stack.callback(torch.set_default_device, device)
            torch.set_default_device(None)
        for block in (torch.inference_mode(False), torch.enable_grad(), torch.autocast(kind or "cpu", enabled=False)):
            stack.enter_context(block)
        for state in (AcceleratorState, GradientState, PartialState):  # every Accelerator of a process shares them
            stack.enter_context(patch.object(state, "_shared_state", {}))

        stack.enter_context(warnings.catch_warnings())
        stack.callback(transformers.logging.set_verbosity, logging.getLogger("transformers").level)
        if hub.are_progress_bars_disabled():  # transformers' switch turns these on too
            stack.callback(hub.disable_progress_bars)
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
        if datasets.is_progress_bar_enabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield


@contextmanager
def _isolated_hydra() -> Iterator[None]:
    """Hide the caller's Hydra application: its sweep is not this job's, and its stored config names may clash."""
    Plugins.instance()  # loading the plugins stores Hydra's own configs
    store = ConfigStore.instance()
    callers = store.repo
    with (
        patch.object(store, "repo", {"hydra": callers["hydra"]}),
        patch.object(HydraConfig.instance(), "cfg", None),
        patch.object(version.VersionBase.instance(), "version_base", None),
    ):
        version.setbase("1.3")
        store.store(name="schema", node=schema_tree())
        callers.setdefault("schema.yaml", store.repo["schema.yaml"])  # as importing the command does, and only once
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())

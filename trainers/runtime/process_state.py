"""Protects the process-wide settings that training depends on from changes by user code."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the working folder, the standard streams and PyTorch's global modes after the block."""
    import torch

    before = [(read, write, _read(read)) for read, write in _settings()]
    has_gradients = torch.is_grad_enabled()
    try:
        # Inference mode has no setter, but leaving this guard restores it. Entering the guard sets the gradient mode.
        with torch.inference_mode(torch.is_inference_mode_enabled()), torch.set_grad_enabled(has_gradients):
            yield
    finally:
        for read, write, value in before:
            if value is not None and _read(read) != value:
                write(value)


def _read(read: Callable[[], Any]) -> Any:
    with suppress(OSError, RuntimeError):  # the working folder was deleted, or TF32 was set through both of its APIs
        return read()
    return None


@cache
def _settings() -> list[Setting]:
    import torch

    settings: list[Setting] = [
        (os.getcwd, os.chdir),
        *((partial(getattr, sys, name), partial(setattr, sys, name)) for name in ("stdout", "stderr")),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else None, torch.cuda.set_device),
    ]
    for kind in ("cpu", "cuda"):
        settings.append((partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)))
    return settings

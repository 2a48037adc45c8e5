"""What a worker finds on the machine: the device, the versions, and a run's time and memory."""

import gc
import os
import platform
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import torch

_PACKAGES = ["torch", "triton", "transformers", "tokenizers", "huggingface-hub", "numpy", "accelerate", "peft"]
_PACKAGES += ["datasets", "trl", "liger-kernel", "bitsandbytes", "fla-core", "causal-conv1d"]


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    found: dict[str, Any] = {"device": "cpu", "cores": cores, "bf16": True, "versions": versions}
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        found |= {"device": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "memory_gb": gpu.total_memory / 1e9}
        found["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    return found


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """The block's seconds and its peak memory, which on a GPU is what PyTorch reserves beyond what earlier jobs left.

    On a CPU the peak is that of the whole process so far.
    """
    figures: dict[str, float] = {}
    on_gpu = torch.cuda.is_available()
    release()
    if on_gpu:
        figures["left_by_earlier_jobs_gb"] = torch.cuda.memory_reserved() / 1e9
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield figures
    figures["run_seconds"] = time.perf_counter() - started
    if on_gpu:
        figures["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9 - figures["left_by_earlier_jobs_gb"]
    else:
        figures["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    release()


def release() -> None:
    """Give the GPU's memory back, for the other worker."""
    gc.collect()
    torch.cuda.empty_cache()

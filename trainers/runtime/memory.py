"""How the process holds memory while a job runs, and gives it back between jobs. Importing this loads no torch."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from conf.schema import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc's settings cannot be read. These are the highest that it reaches by itself, as large blocks are freed.
_USUAL_MALLOC = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_STATUS_ALLOC_FAILED")


@cache
def prepare_process() -> None:
    """Tune a process that exists for its jobs. Call this before importing torch."""
    _tune()
    atexit.register(gc.freeze)  # or the collector would walk every object once more


@contextmanager
def process_tuned() -> Iterator[None]:
    """Tune a caller's process for the block, and then give back the job's memory. The caller restores os.environ."""
    thresholds = gc.get_threshold()
    _tune()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        _set_malloc(_USUAL_MALLOC)
        if "torch" in sys.modules:
            free_memory()


def _tune() -> None:
    """Tune the garbage collector and oneDNN's caches, and ask for huge pages."""
    gc.set_threshold(100_000)  # imports make millions of lasting objects, which it would walk again and again
    # oneDNN would keep a megabyte or so for each of the last 1,024 shapes, and a micro-batch's shapes seldom recur.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for large tensors


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system, and faulting it in again, on a CPU."""
    _set_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def is_lean(config: Config) -> bool:
    """Whether the run has settings that are chosen for their memory, so that on a CPU it gives time for memory too."""
    return config.train.optimizer != "adamw" or config.model.quantization != "none"


def return_freed_memory() -> None:
    """Make glibc hand back each tensor of over a megabyte. That costs page faults, and leaves no holes in the heap."""
    # The threshold is just above an optimizer's piece.
    _set_malloc({_M_MMAP_MAX: _USUAL_MALLOC[_M_MMAP_MAX], _M_MMAP_THRESHOLD: 2**20 + 2**16})


def _set_malloc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


def free_memory() -> None:
    import torch

    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only a CUDA GPU's own allocator says so by the error's type."""
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(sign in str(error) for sign in _OUT_OF_MEMORY)

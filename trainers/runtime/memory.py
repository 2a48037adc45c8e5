"""Tunes the process's memory allocation, and frees memory between jobs. Importing this module does not load torch."""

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

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4
# glibc's settings cannot be read back. The thresholds are the highest that its own dynamic adjustment reaches.
_DEFAULT_MALLOC = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_MXFAST: 128}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_STATUS_ALLOC_FAILED")


@cache
def prepare_process() -> None:
    """Tune a process that only runs jobs. Call this before importing torch."""
    _tune()
    atexit.register(gc.freeze)  # spares the garbage collector a last pass over every object


def freeze_imports() -> None:
    """In a process of `prepare_process`, spare every later collection the objects of the libraries."""
    if prepare_process.cache_info().currsize and not gc.get_freeze_count():
        gc.freeze()


@contextmanager
def tuned_process() -> Iterator[None]:
    """Tune a Python caller's process for the block, then free the job's memory. The caller restores os.environ."""
    thresholds = gc.get_threshold()
    _tune()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        _set_malloc(_DEFAULT_MALLOC)
        if "torch" in sys.modules:
            free_memory()
            expand_gpu_segments(False)


def _tune() -> None:
    """Tune the garbage collector and the caches of oneDNN and MPS, and ask for huge pages."""
    gc.set_threshold(100_000)  # imports create millions of long-lived objects, which every pass would scan
    # oneDNN would cache up to a megabyte for each of the last 1,024 shapes. These hold the padded shapes that recur.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    # MPS would free its cached buffers only at 1.4 times the recommended memory, by when a Mac swaps.
    if "PYTORCH_MPS_HIGH_WATERMARK_RATIO" not in os.environ:  # the low mark may not be above it
        os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "1.0")
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for large tensors


def expand_gpu_segments(on: bool = True) -> None:
    """Let CUDA's allocator grow its segments. Otherwise each larger micro-batch leaves the earlier blocks unusable."""
    import torch

    is_set = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if platform.system() == "Linux" and torch.cuda.is_initialized() and not is_set:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")


def keep_freed_memory() -> None:
    """Stop glibc from returning each large CPU tensor to the system, which causes page faults on the next one."""
    # Without fast bins, the gaps that align tensors merge with free neighbours, so the heap has fewer holes.
    _set_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0})


def is_low_memory(config: Config) -> bool:
    """Whether the run uses memory-saving settings. On a CPU, such a run also trades allocation speed for memory."""
    return config.train.optimizer != "adamw" or config.model.quantization != "none"


def return_freed_memory() -> None:
    """Make glibc return each freed tensor of over a megabyte. This costs page faults but avoids fragmentation."""
    # The threshold is just above the size of one optimizer chunk.
    _set_malloc({_M_MMAP_MAX: _DEFAULT_MALLOC[_M_MMAP_MAX], _M_MMAP_THRESHOLD: 2**20 + 2**16})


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
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a failed allocation. Only the CUDA allocator has an exception type for that."""
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(sign in str(error) for sign in _OUT_OF_MEMORY)

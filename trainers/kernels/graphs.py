"""CUDA graphs. The host takes longer to launch a small model's kernels than the GPU takes to run them.

A graph records the kernels of some work, with their addresses, and launches them all in one call. The work must have
fixed shapes, read its inputs from fixed tensors, and never wait for the GPU.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records some work without running it, and returns a function that runs it
_OWN_HOOKS = ("trainers.patches.trimming", "trainers.models.token_rows")  # their hooks only compute, in fixed shapes


def hook_tables(model: torch.nn.Module) -> list[dict[int, Any]]:
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [getattr(layer, kind) for layer in model.modules() for kind in kinds]


def has_other_hooks(tables: list[dict[int, Any]]) -> bool:
    """Whether any layer has a hook that is not preftune's own, as from a callback. A graph would not call it."""
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(getattr(hook, "__module__", None) not in _OWN_HOOKS for hook in hooks)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """Backward passes stay on this thread, so that they use the cuBLAS workspace that `dry_run` has allocated."""
    with torch.cuda.stream(_capture_stream(device)), torch.autograd.set_multithreading_enabled(False):
        yield


class GraphPool:
    """A `Capture` whose graphs share their memory, so each may overwrite what another has computed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # the memory is kept as long as one graph is

    def __call__(self, work: Work) -> Work:
        if self.device.type != "cuda":
            return work
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0] / 2:
            torch.cuda.empty_cache()  # the allocator cannot do so while it captures
        graph = torch.cuda.CUDAGraph()
        with _on_capture_stream(self.device):
            # The relaxed mode lets other threads, such as NCCL's watchdog, use the GPU meanwhile.
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        self._latest = graph
        return graph.replay


def dry_run(device: torch.device) -> Capture:
    """A `Capture` that records nothing. Its work raises if it waits for the GPU, which would break a real capture."""
    return lambda work: partial(_without_waiting, device, work) if device.type == "cuda" else work


def _without_waiting(device: torch.device, work: Work) -> None:
    torch.cuda.synchronize(device)
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(), _on_capture_stream(device):
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(device)

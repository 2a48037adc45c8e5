"""Compile each fused function for an H100, without one, and check how many kernels the count takes it for.

python -m benchmarks.counts.generated

It needs Triton, which PyTorch's CUDA build brings. Nothing is run, so it shows neither values nor speed.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from benchmarks.counts.cases import CASES, count
from benchmarks.counts.fake_gpu import H100, KERNELS, fake_gpu
from trainers.kernels.compiling import Kernel, Shaped


@contextmanager
def _for_an_h100(built: list[Any]) -> Iterator[None]:
    """A block in which Inductor builds its kernels for an H100, lists them, and loads none."""

    def build(kernel: Any, *args: Any, **options: Any) -> None:
        kernel._precompile_worker()
        built.append(kernel)

    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0}
    answers |= {"is_bf16_supported": True, "get_compute_capability": 90}
    with ExitStack() as stack:
        for name, answer in answers.items():
            for home in (torch.cuda, torch._dynamo.device_interface.CudaInterface):
                stack.enter_context(patch.object(home, name, return_value=answer, create=True))
        stack.enter_context(patch("torch._inductor.scheduler.has_triton", return_value=True))
        stack.enter_context(patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"))
        stack.enter_context(patch.object(CachingAutotuner, "precompile", build))
        stack.enter_context(config.patch(compile_threads=1, force_disable_caches=True, use_static_cuda_launcher=False))
        stack.enter_context(config.patch(joint_graph_constant_folding=False))  # it would run operations
        yield


def kernels_of(step: Callable[..., Any], signature: tuple[Any, ...]) -> int:
    """Compile a function as a run does, and count its kernels."""
    with _for_an_h100(built := list[Any]()):
        kernel = Kernel(step, signature)
    for rows in (2, 7, 4096, 32768):
        other = [p._replace(shape=(rows, *p.shape[1:])) if _has_rows(p, signature) else p for p in signature]
        assert kernel.suits(other), f"{rows} rows would compile anew"
    return len(built)


def _has_rows(part: Any, signature: tuple[Any, ...]) -> bool:
    return isinstance(part, Shaped) and part.shape[0] == signature[0].shape[0]


def main() -> None:
    with fake_gpu() as gpu:
        for name in ("qwen3-0.6b", "llama-8b-lora"):
            count(gpu, replace(CASES[name], sizes=(2, *CASES[name].sizes[1:])), fused=True)
    wrong = 0
    for step, signature in gpu.compiled.values():
        started = time.process_time()
        found, assumed = kernels_of(step, signature), KERNELS.get(step.__name__, 1)
        wrong += found != assumed
        print(
            f"{step.__name__} on {tuple(signature[0].shape)} {signature[0].dtype}: {found} kernels, "
            f"counted as {assumed}; {time.process_time() - started:.1f} s",
            flush=True,
        )
    sys.exit(f"{wrong} are counted wrongly." if wrong else None)


if __name__ == "__main__":
    main()

"""Compile each fused function for an H100, without one. Check its number of kernels, and that the head loads vectors.

python -m benchmarks.counts.generated

It needs Triton, which PyTorch's CUDA build brings. Nothing is run, so it shows neither values nor speed.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from benchmarks.counts.cards import H100
from benchmarks.counts.cases import CASES, count
from benchmarks.counts.fake_gpu import GPU, KERNELS, fake_gpu
from trainers.kernels import head
from trainers.kernels.compiling import Kernel, Shaped, Step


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


def ptx_of(step: Step, signature: tuple[Any, ...]) -> list[str]:
    """Compile a function as a run does, and give each kernel's PTX, in all the forms that it would tune."""
    with _for_an_h100(built := list[Any]()):
        kernel = Kernel(step, signature)
    for rows in (2, 7, 4096, 32768):
        other = [p._replace(shape=(rows, *p.shape[1:])) if _has_rows(p, signature) else p for p in signature]
        assert kernel.suits(other), f"{rows} rows would compile anew"
    return ["".join(result.kernel.asm["ptx"] for result in each.compile_results) for each in built]


def _has_rows(part: Any, signature: tuple[Any, ...]) -> bool:
    return isinstance(part, Shaped) and part.shape[0] == signature[0].shape[0]


def loads_vectors(ptx: Sequence[str]) -> bool:
    """Whether each kernel loads 16 bytes at a time, and none divides in 64 bits."""
    return all(re.search(r"ld\.global\S*\.v4\.", each) and not re.search(r"(div|rem)\.[su]64", each) for each in ptx)


def problems() -> Iterator[str]:
    with fake_gpu() as gpu:
        for name in ("qwen3-0.6b", "llama-8b-lora"):
            count(gpu, CASES[name].with_layers(2), fused=True)
    for step, signature in gpu.compiled:
        ptx, assumed = ptx_of(step, signature), KERNELS.get(step.__name__, 1)
        name = f"{step.__name__} on {tuple(signature[0].shape)} {signature[0].dtype}"
        print(f"{name}: {len(ptx)} kernels, {'with' if loads_vectors(ptx) else 'without'} vector loads", flush=True)
        if len(ptx) != assumed:
            yield f"{name} is counted as {assumed} kernels."
        if step.__module__ == head.__name__ and not loads_vectors(ptx):
            yield f"{name} does not load vectors."
    unaligned = Shaped((2000, head.GPU_TILE_WIDTH - 1), torch.float32, GPU)
    if loads_vectors(ptx_of(head.Kernels().logsumexp, (unaligned, head.LogitTransform()))):
        yield "The check finds vector loads even in a tile whose rows are not aligned."


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)

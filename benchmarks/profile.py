"""Where a training run's time goes: python -m benchmarks.profile OVERRIDES..., as for train.py.

It gives the seconds of each stage, and for the second optimizer step each kind of operation's share.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

# The first kind with a word in an operation's name takes it.
KINDS = {
    "attention": ("attention", "flash", "fmha"),
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "baddbmm", "mkldnn::", "gemm", "nvjet"),
    "optimizer": ("adam", "Optimizer"),
    "copies": ("copy_", "aten::cat", "fill_", "index", "Cat", "Fill", "gather", "EmbeddingBag", "Memcpy", "Memset"),
    "elementwise": ("aten::", "triton", "at::native"),
}


def timed(owner: Any, name: str, stage: str, seconds: dict[str, float]) -> Any:
    """A patch under which the time in one of the owner's functions is added to `seconds[stage]`."""
    function = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - started

    return patch.object(owner, name, wrapped)


def profiled(queue: Callable[..., Any], profiler: Any) -> Callable[..., Any]:
    def wrapped(trainer: Any, *args: Any) -> Any:
        if trainer.steps_done != 1:
            return queue(trainer, *args)
        with profiler:
            return queue(trainer, *args)

    return wrapped


def kernel_times(events: Any, on_gpu: bool) -> list[tuple[float, int, str]]:
    """The microseconds, calls and name of each of a GPU's kernels or a CPU's operations, from a profiler's averages."""
    return [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in events
        if event.device_type.name == ("CUDA" if on_gpu else "CPU") and not event.is_user_annotation
    ]


def time_by_kind(events: Any, on_gpu: bool) -> Counter[str]:
    kinds = Counter[str]()
    for microseconds, _, name in kernel_times(events, on_gpu):
        kind = next((kind for kind, words in KINDS.items() if any(word in name for word in words)), "other")
        kinds[kind] += round(microseconds)
    return kinds


def main() -> None:
    from trainers.runtime.memory import prepare_process

    started = time.perf_counter()
    prepare_process()
    import torch
    import transformers.modeling_utils  # noqa: F401

    import train
    from pipeline import fit
    from pipeline.algorithms import iterative, offline
    from pipeline.evaluation import examples
    from pipeline.rollouts import rollouts
    from pipeline.setup import models
    from trainers.training.sequence_trainer import SequenceTrainer
    from trainers.training.token_trainer import TokenTrainer

    seconds, profiler = {"imports": time.perf_counter() - started}, torch.profiler.profile()
    stages: dict[str, list[tuple[Any, str]]] = {
        "data": [(offline, "prepare_data"), (rollouts, "prepare_data")],
        "loading and proofs": [(models, "load_model")],
        "reference": [(examples, "score_reference"), (iterative, "score_reference")],
        "steps": [(fit.Loop, "_take_steps")],
        "sampling, in steps and evaluations": [(rollouts.Rollouts, "sample")],
        "saving": [(fit, "save_results")],
    }
    for stage, functions in stages.items():
        for owner, name in functions:
            timed(owner, name, stage, seconds).start()
    for kind in (SequenceTrainer, TokenTrainer):
        patch.object(kind, "queue", profiled(kind.queue, profiler)).start()
    train.main()
    print("\nSeconds: " + ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items()))
    if profiler.profiler is None:
        sys.exit("The run took no second step, so there is no profile of one. Give it more rows.")
    kinds = time_by_kind(profiler.key_averages(), torch.cuda.is_available())
    print("Step 2: " + ", ".join(f"{kind} {value / kinds.total():.0%}" for kind, value in kinds.most_common()))


if __name__ == "__main__":
    main()

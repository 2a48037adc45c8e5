"""The host's time for a micro-batch: a GPU's code at full depth, on CPU tensors too small to take any time."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.counts.cases import Case
from benchmarks.counts.forests import WHOLE, our_pass, stock_pass
from benchmarks.counts.steps import alone, speed_up
from conf.schema import Lora
from data.batching.batches import padded_batch
from data.examples import Example, Response
from trainers.kernels.attention import Spans
from trainers.kernels.graphs import Work
from trainers.kernels.head import GPU_TILE_WIDTH
from trainers.kernels.varlen import Layout
from trainers.models import adapters
from trainers.scoring.captured import CapturedBody
from trainers.scoring.executor import Executor

WIDTH = 8  # of every layer, and of a tile of the head


def _flash(query: Tensor, *_: Any, **options: Any) -> tuple[Tensor, ...]:
    return query.clone(), *(torch.empty(0) for _ in range(4))


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward.default(query, key, value, None, None, 0, 0, 0.0, True, False)[0]


# The GPU's kernels that a CPU lacks. They only make outputs of the right shape.
_KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": lambda upstream, *inputs, **options: tuple(map(torch.zeros_like, inputs[:3])),
    "mm.dtype": lambda left, right, dtype: torch.zeros(left.shape[0], right.shape[1], dtype=dtype),
    "addmm.dtype_out": lambda *inputs, out, **options: out.zero_(),
}


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """A block in which a CPU takes the code of an Ampere."""
    replaced = {
        "trainers.kernels.linear.is_ampere": lambda device: True,
        "trainers.kernels.varlen.is_ampere": lambda device: True,
        "trainers.kernels.linear.has_bf16": lambda: False,
        "trainers.kernels.head.tile_width": lambda rows, device: WIDTH,
        "trainers.scoring.executor.captured_body": lambda scorer: CapturedBody(scorer, _run_once),
    }
    with ExitStack() as stack:
        for name, replacement in replaced.items():
            stack.enter_context(patch(name, replacement))
        kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name, kernel in _KERNELS.items():
            kernels.impl(name, kernel, "CPU")
        yield


def _run_once(work: Work) -> Work:
    """Stands in for a capture. A replay costs the host nothing here, and one launch on a GPU."""
    work()
    return lambda: None


def narrow_model(case: Case) -> PreTrainedModel:
    """It has the case's layers, and as many tiles in its head."""
    layers, *_, vocabulary = case.sizes
    tiles = math.ceil(vocabulary / GPU_TILE_WIDTH)
    config = replace(case, sizes=(layers, WIDTH, WIDTH, 2, WIDTH, tiles * WIDTH), key_heads=1).config()
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if case.rank else torch.float32)
    return adapters.unwrap_peft(adapters.add_adapter(model, Lora(rank=WIDTH))) if case.rank else model


def _shortened(batch: Sequence[Example]) -> list[Example]:
    """As many pairs, of five tokens. Longer ones would add arithmetic, and so flatter the side with fewer tokens."""
    return [Example([0, at % WIDTH], [Response([1, 2]), Response([3])], [(0, 1)]) for at in range(len(batch))]


def host_times(case: Case, batches: Sequence[Sequence[Example]], repeats: int = 5) -> dict[str, float]:
    """Each side's seconds of processor time, to build a real batch and to run a shortened one."""
    stock = narrow_model(case).eval()
    sides: dict[str, tuple[PreTrainedModel, Callable[..., Any], Callable[[Any], None]]] = {
        "stock": (stock, partial(padded_batch, whole=True), partial(stock_pass, stock))
    }
    with as_on_a_gpu(), ExitStack() as stack:
        for name in ("without graphs", "with graphs"):
            executor = alone(speed_up(model := narrow_model(case), compare=False), WHOLE)
            executor.may_capture = name == "with graphs"
            stack.enter_context(executor.training())
            sides[name] = model, partial(_built, executor), partial(our_pass, executor)
        stack.enter_context(patch("torch.nn.functional.scaled_dot_product_attention", _attention))  # after the probes
        times = {name: [list[float]() for _ in batches] for name in sides}
        for _ in range(1 + repeats):  # the first round compiles and captures
            gc.collect()
            for name, (model, build, run) in sides.items():
                for batch, own in zip(batches, times[name], strict=True):
                    model.zero_grad()
                    own.append(_seconds(build, batch) + _seconds(run, build(_shortened(batch))))
    return {name: fmean(map(min, by_batch)) for name, by_batch in times.items()}


def _built(executor: Executor, examples: Sequence[Example]) -> Any:
    """Attention's layout is planned here too, as the pass plans it only for the shortened batch."""
    shard: Any = executor.shard(examples, training=True).built()
    Layout.of(Spans.of(shard.micro_batches[0].batch.forest, None, None, torch.device("cpu")))
    return shard


def _seconds(work: Callable[[Any], Any], given: Any) -> float:
    started = time.process_time()
    work(given)
    return time.process_time() - started

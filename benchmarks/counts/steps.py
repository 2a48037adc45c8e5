"""preftune's own loading and training step, on the fake GPU."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from benchmarks.counts.fake_gpu import GPU, FakeGpu, place
from benchmarks.counts.tally import Tally
from conf.schema import Config, Data, Lora, Mode, Train
from data.examples import Example, Response
from trainers.distributed.ranks import Ranks
from trainers.kernels import rotary
from trainers.losses.objectives import make_objective
from trainers.memory.estimate import MemorySetting
from trainers.models import adapters
from trainers.models.quantization import quantized_layers
from trainers.models.quantized_linear import Linear4Bit, Linear8Bit, QuantizedLinear
from trainers.patches.fast_path import FastPath, ModelSetup, install_fast_paths
from trainers.scoring.executor import Executor
from trainers.scoring.fast_paths import FAST_PATHS
from trainers.scoring.scorer import Scorer
from trainers.scoring.scorer_paths import ScorerSetup
from trainers.training.sequence_trainer import SequenceTrainer

_LONGEST = 1 << 20
_FUSING = ("LoRA without casts", "The fused {}", "The fused rotary embedding")


def empty_model(
    config: PreTrainedConfig,
    rank: int = 0,
    quantization: str = "none",
    *,
    reward: bool = False,
    trained: torch.dtype = torch.float32,
    frozen: torch.dtype = torch.bfloat16,
) -> PreTrainedModel:
    """A model without values, by default in the types of a bf16 run. A `rank` adds LoRA, on a base of any kind."""
    auto = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
    config.num_labels = 1
    with torch.device("meta"):
        model = auto.from_config(config, dtype=frozen if rank else trained)
        quantized = quantized_layers(model) if quantization != "none" else {}
        if rank:
            model = adapters.unwrap_peft(adapters.add_adapter(model, Lora(rank=rank)))
    for name, layer in quantized.items():
        model.get_submodule(name).base_layer = _quantized(layer, quantization)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(trained)
    return model


def _quantized(layer: Any, kind: str) -> QuantizedLinear:
    from bitsandbytes.functional import quantize_4bit

    matrix = torch.empty_like(layer.weight, device=GPU)
    loaded = SimpleNamespace(in_features=layer.in_features, out_features=layer.out_features, bias=layer.bias)
    loaded.source_cls = type(layer)
    if kind == "int8":
        loaded.weight = SimpleNamespace(data=matrix.to(torch.int8), SCB=matrix.amax(1))
        return Linear8Bit(loaded, matrix.dtype)
    codes, state = quantize_4bit(matrix, quant_type=kind, compress_statistics=True)
    loaded.weight = SimpleNamespace(data=codes, quant_state=state)
    return Linear4Bit(loaded, matrix.dtype)


class _Refusal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(record.getMessage())


def load(model: PreTrainedModel, **options: Any) -> Scorer:
    """Put an empty model on the fake GPU, and speed it up. The comparisons pass, as every read gives 0."""
    place(model)
    return speed_up(model, **options)


def speed_up(
    model: PreTrainedModel,
    *,
    fused: bool = True,
    layout: str = "packed",
    precision: torch.dtype = torch.bfloat16,
    compare: bool = True,
) -> Scorer:
    """Give a model the fast paths that a run on a GPU would. One that is not used is an error here."""

    def paths(*stages: str) -> list[FastPath]:
        chosen = (path for stage in stages for path in FAST_PATHS[stage] if fused or path.name not in _FUSING)
        return [path if compare else replace(path, compare=None) for path in chosen]

    with ExitStack() as stack:
        logging.getLogger("preftune").addHandler(refusal := _Refusal(logging.WARNING))
        stack.callback(logging.getLogger("preftune").removeHandler, refusal)
        if not fused:
            rotary.FUSED.clear()
        install_fast_paths(paths("layers"), ModelSetup(model, GPU, precision))
        scorer, config = Scorer(model, precision), Config(train=Train(layout=layout), data=Data(max_length=_LONGEST))
        install_fast_paths(paths("layout", "kernels"), ScorerSetup(scorer, config, on_gpu=True))
    return scorer


def alone(scorer: Scorer, micro_tokens: int) -> Executor:
    """The executor of a single process."""
    accelerator: Any = SimpleNamespace(backward=torch.Tensor.backward)
    return Executor(scorer, Ranks(accelerator, 0, 1, scorer.model.device), micro_tokens)


def pairs(count: int, prompt: int = 256, completion: int = 128) -> list[Example]:
    """Examples that share no tokens, each a prompt with two completions."""
    return [
        Example([at] * prompt, [Response([1] * completion), Response([2] * completion)], [(0, 1)])
        for at in range(count)
    ]


@dataclass
class StepCount:
    tally: Tally  # of preparing and queueing the step
    peak: int  # in bytes, with the weights and the optimizer's state
    reading: list[str]  # the waits of reading its results


def count_step(
    gpu: FakeGpu,
    scorer: Scorer,
    examples: Sequence[Example],
    setting: MemorySetting,
    mode: Mode,
    train: Train | None = None,
) -> StepCount:
    """Count a run's second step on those examples. The first makes the optimizer's state."""

    def reference(examples: Sequence[Example]) -> torch.Tensor:
        return torch.zeros(sum(len(example.responses) for example in examples))

    executor, objective = alone(scorer, setting.micro_tokens), make_objective(mode)
    executor.use(setting)
    trainer = SequenceTrainer(executor, objective, reference, train or Train())
    trainer.queue(trainer.prepare(objective.collate(list(examples[:1]), _LONGEST)), 1e-6)
    gpu.restart()
    queued = trainer.queue(trainer.prepare(objective.collate(list(examples), _LONGEST)), 1e-6)
    tally, peak = gpu.tally, gpu.memory.peak
    gpu.restart()
    trainer.read(queued)
    return StepCount(tally, peak, gpu.tally.waits)

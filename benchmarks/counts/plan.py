"""Compare the plan's estimate for a GPU with the peak of a DPO step on fake CUDA tensors.

python -m benchmarks.counts.plan [--cases NAME ...] [--layers N]
"""

import argparse
import gc
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig

from benchmarks.counts.fake_gpu import FakeGpu, fake_gpu
from benchmarks.counts.steps import count_step, empty_model, load, pairs
from conf.schema import Config, Lora, Model, Train
from trainers.memory.checkpointing import TILE_TOKENS, Checkpointing
from trainers.memory.devices import named_gpus
from trainers.memory.estimate import MemorySetting, Workload
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape
from trainers.models.precision import trained_dtype

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size", "tie_word_embeddings")
MODELS = {
    "qwen3-0.6b": ("qwen3", (1024, 3072, 16, 128, 151936, True)),
    "llama-1b": ("llama", (2048, 8192, 32, 64, 128256, True)),
    "llama-8b": ("llama", (4096, 14336, 32, 128, 128256, False)),
}


@dataclass(frozen=True)
class Case:
    model: str
    setting: MemorySetting
    pair: tuple[int, int] = (256, 128)  # the tokens of its prompt, and of each completion
    adapted: Model = field(default_factory=Model)
    optimizer: str = "adamw"


_LORA, _QLORA = (Model(lora=Lora(rank=16), quantization=kind) for kind in ("none", "nf4"))
CASES = {
    "adamw": Case("qwen3-0.6b", MemorySetting(8192)),
    "adamw_bf16": Case("llama-1b", MemorySetting(8192), optimizer="adamw_bf16"),
    "checkpointing": Case("llama-1b", MemorySetting(8192, Checkpointing(blocks=True))),
    "lora": Case("llama-8b", MemorySetting(4096), adapted=_LORA),
    "qlora-1024": Case("llama-8b", MemorySetting(2048, Checkpointing(blocks=True)), (1, 1023), _QLORA),
    "qlora-32768": Case(
        "llama-8b", MemorySetting(8192, Checkpointing(True, TILE_TOKENS, offload=True)), (1, 32767), _QLORA
    ),
}


def compare(gpu: FakeGpu, case: Case, layers: int) -> tuple[float, float, float]:
    """The estimate and the count in bytes, and how much of the estimate is weights, gradients and moments."""
    (family, sizes), (prompt, completion), setting = MODELS[case.model], case.pair, case.setting
    shape = dict(zip(_SIZES, sizes, strict=True)) | {"num_hidden_layers": layers, "num_key_value_heads": 8}
    # Two micro-batches, unless one pair is larger than that.
    count = max(1, 2 * setting.micro_tokens // (prompt + 2 * completion))
    config = Config(model=case.adapted, train=Train(batch_size=count, optimizer=case.optimizer))
    rank, quantization = config.model.lora.rank, config.model.quantization
    scorer = load(empty_model(AutoConfig.for_model(family, **shape), rank, quantization, trained=trained_dtype(config)))
    model = ModelShape.of(scorer.model, torch.bfloat16, "cuda")
    estimate = Workload(config, model, named_gpus(1, 80), Lengths.alike(prompt, completion, 2, count), 2).of_steps(
        setting
    )
    step = count_step(gpu, scorer, pairs(count, prompt, completion), setting, config.mode, config.train)
    # The other optimizers step only if the host reads a finite loss, which is never so here. They make no moments.
    unmade = 0 if case.optimizer == "adamw" else estimate.parts["optimizer"]
    return (
        estimate.tensors,
        step.peak + unmade,
        sum(estimate.parts[name] for name in ("weights", "gradients", "optimizer")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", type=int, default=4, help="in place of the model's own, as each takes seconds")
    options = parser.parse_args()
    print("| Case | Model | Weights, gradients, moments | Estimate | Count | Error |\n|---|---|---|---|---|---|")
    with fake_gpu() as gpu:
        for name in options.cases:
            gc.collect()
            estimate, count, state = (size / 1e9 for size in compare(gpu, CASES[name], options.layers))
            figures = f"{state:.2f} GB | {estimate:.2f} GB | {count:.2f} GB | {estimate / count - 1:+.0%}"
            print(f"| {name} | {CASES[name].model} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

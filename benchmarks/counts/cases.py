"""The models and micro-batches that are counted."""

import gc
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from benchmarks.counts.fake_gpu import FakeGpu
from benchmarks.counts.steps import StepCount, count_step, empty_model, load, pairs
from conf.schema import Mode
from trainers.memory.estimate import MemorySetting

MICRO_BATCHES = 2  # so that adding to gradients is counted
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size")


@dataclass(frozen=True)
class Case:
    family: str
    sizes: tuple[int, ...]
    tied: bool
    tokens: int  # in a micro-batch
    rank: int = 0


CASES = {
    "qwen3-0.6b": Case("qwen3", (28, 1024, 3072, 16, 128, 151936), True, 8192),
    "llama-1b": Case("llama", (16, 2048, 8192, 32, 64, 128256), True, 8192),
    "llama-8b-lora": Case("llama", (32, 4096, 14336, 32, 128, 128256), False, 4096, rank=16),
}


def count(gpu: FakeGpu, case: Case, *, fused: bool) -> StepCount:
    gc.collect()  # the model before this one
    sizes: dict[str, Any] = dict(zip(_SIZES, case.sizes, strict=True))
    config = AutoConfig.for_model(case.family, **sizes, num_key_value_heads=8, tie_word_embeddings=case.tied)
    scorer = load(empty_model(config, case.rank), fused=fused)
    return count_step(
        gpu, scorer, pairs(MICRO_BATCHES * case.tokens // 512), MemorySetting(case.tokens), Mode(name="dpo")
    )

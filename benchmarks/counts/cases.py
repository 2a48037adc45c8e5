"""The models and micro-batches that are counted."""

import gc
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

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
    tokens: int = 8192  # in a micro-batch
    rank: int = 0
    key_heads: int = 8
    settings: dict[str, Any] = field(default_factory=dict)

    def config(self) -> PreTrainedConfig:
        settings = dict(zip(_SIZES, self.sizes, strict=True)) | self.settings
        return AutoConfig.for_model(
            self.family, **settings, num_key_value_heads=self.key_heads, tie_word_embeddings=self.tied
        )

    def with_layers(self, layers: int | None) -> "Case":
        return replace(self, sizes=(layers or self.sizes[0], *self.sizes[1:]))


CASES = {
    "qwen3-0.6b": Case("qwen3", (28, 1024, 3072, 16, 128, 151936), True),
    "llama-1b": Case("llama", (16, 2048, 8192, 32, 64, 128256), True),
    "llama-8b-lora": Case("llama", (32, 4096, 14336, 32, 128, 128256), False, 4096, rank=16),
    "qwen3.5-0.8b": Case(
        "qwen3_5_text", (24, 1024, 3584, 8, 256, 248320), True, key_heads=2, settings={"linear_num_value_heads": 16}
    ),
    "gemma2-2b": Case("gemma2", (26, 2304, 9216, 8, 256, 256000), True, key_heads=4),
}


def count(gpu: FakeGpu, case: Case, *, fused: bool) -> StepCount:
    gc.collect()  # the model before this one
    scorer = load(empty_model(case.config(), case.rank), fused=fused)
    return count_step(
        gpu, scorer, pairs(MICRO_BATCHES * case.tokens // 512), MemorySetting(case.tokens), Mode(name="dpo")
    )

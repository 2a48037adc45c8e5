from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from conf.schema import Config
from tests.support import configure
from trainers.memory.choice import choose, decide, memory_settings
from trainers.memory.devices import named_gpus
from trainers.memory.estimate import MemorySetting, Workload
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape


@pytest.mark.parametrize(
    ("peaks", "chosen"),
    [
        ([95, 90, 85, 50], 90),  # a tenth is left
        ([99, 95, 94, 89], 94),  # half of the 11 that the smallest leaves, though that one leaves a tenth
        ([99, 96, 93, 92], 96),
        ([105, 101, 100], 100),
        ([150, 121, 120], 121),  # none fits, and the last two are alike
    ],
)
def test_the_fastest_split_that_leaves_enough_of_100_is_chosen(peaks, chosen):
    workload = SimpleNamespace(config=Config(), device=SimpleNamespace(kind="cuda", memory=100, host=None))
    peak = dict(zip(memory_settings(workload.config, "cuda"), peaks, strict=False))
    split = choose(workload, lambda split: SimpleNamespace(peak=peak.get(split, peaks[-1])))
    assert peak[split] == chosen


@cache
def shape_of(family):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    sizes |= {"full_attn_idxs": [2, 5]} if family == "lfm2" else {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, vocab_size=150_000))
    return ModelShape.of(model, torch.bfloat16, "cuda")


def workload_of(*settings, family="llama", gpus=1, gb=80, **fields):
    lengths = Lengths.alike(256, 256, 2, 64)
    return Workload(configure(*settings), shape_of(family), named_gpus(gpus, gb), lengths, 8, **fields)


@pytest.mark.parametrize(
    ("settings", "fields", "captures"),
    [
        ([], {}, True),
        (["train.micro_tokens=8192", "train.gradient_checkpointing=false"], {"gb": 22}, False),
        (["parallel=ddp"], {"gpus": 2}, True),
        (["parallel=fsdp"], {"gpus": 2}, False),
        ([], {"family": "lfm2"}, True),
        ([], {"family": "mamba"}, False),
        ([], {"capturable": False}, False),
        ([], {"family": "mamba", "capturable": True, "gb": 800}, True),
        (["train.gradient_checkpointing=true"], {}, False),
        (["mode=grpo", "reward=brevity"], {}, True),
        (["mode=grpo", "reward=brevity"], {"reward": 50e9}, False),
    ],
)
def test_cuda_graphs_are_used_on_gpus_that_have_room_for_them(settings, fields, captures):
    assert decide(workload_of(*settings, **fields)).graphs == captures


def test_ddp_holds_a_second_copy_of_the_gradients_only_without_graphs():
    workload, trained = workload_of("parallel=ddp", gpus=2), shape_of("llama").trained_bytes
    found = [workload.of_steps(MemorySetting(8192), graphs).parts["gradients"] for graphs in (True, False)]
    assert found == [trained, 2 * trained]


def test_in_fp16_lora_is_not_merged_for_sampling_and_the_cache_gets_that_memory():
    bf16, fp16 = (decide(workload_of("model.lora.rank=8", in_fp16=each)).sampling for each in (False, True))
    assert (bf16.copies_weights, fp16.copies_weights) == (True, False)
    # A block has 13 matrices' worth of 1,024 x 1,024 weights, and caches 2 x 1,024 numbers for a token.
    assert fp16.tokens - bf16.tokens == pytest.approx(13 * 1024 * 1024 / 2048, abs=1)

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from conf.schema import Config
from tests.support import configure
from trainers.memory.choice import choose, memory_settings
from trainers.memory.devices import named_gpus
from trainers.memory.estimate import Workload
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


@pytest.mark.parametrize(
    ("settings", "gpus", "gb", "reward_gb", "captures"),
    [
        ([], 1, 80, 0, True),
        (["train.micro_tokens=8192", "train.gradient_checkpointing=false"], 1, 22, 0, False),
        ([], 2, 80, 0, False),
        (["train.gradient_checkpointing=true"], 1, 80, 0, False),
        (["mode=grpo", "reward=brevity"], 1, 80, 0, True),
        (["mode=grpo", "reward=brevity"], 1, 80, 50, False),
    ],
)
def test_cuda_graphs_are_used_on_one_gpu_that_has_room_for_them(settings, gpus, gb, reward_gb, captures):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes, vocab_size=150_000))
    shape, lengths = ModelShape.of(model, torch.bfloat16, "cuda"), Lengths.alike(256, 256, 2, 64)
    workload = Workload(configure(*settings), shape, named_gpus(gpus, gb), lengths, 8, reward=reward_gb * 1e9)
    assert workload.captures(choose(workload, workload.of_steps)) == captures

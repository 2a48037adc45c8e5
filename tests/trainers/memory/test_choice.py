from types import SimpleNamespace

import pytest

from conf.schema import Config
from tests.trainers.memory.workloads import shape_of, workload_of
from trainers.memory.choice import choose, decide, memory_settings
from trainers.memory.estimate import OVERHEAD, MemorySetting
from trainers.memory.lengths import Lengths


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
    ("settings", "fields", "captures"),
    [
        ([], {}, True),
        (["train.micro_tokens=8192", "train.gradient_checkpointing=false"], {"gb": 22}, False),
        (["parallel=ddp"], {"gpus": 2}, True),
        (["parallel=fsdp"], {"gpus": 2}, False),
        (["train.batch_size=64", "train.micro_tokens=16384"], {"gb": 200}, True),
        (["train.batch_size=64", "train.micro_tokens=16384"], {"gb": 200, "gpus": 2}, False),
        ([], {"family": "lfm2"}, True),
        ([], {"family": "mamba"}, False),
        ([], {"is_ampere": False}, False),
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


@pytest.mark.parametrize(
    ("parallel", "gpus", "shards", "nccl_gb"),
    [("ddp", 16, 1, 1), ("fsdp", 16, 16, 1), ("hsdp", 4, 4, 1), ("hsdp", 16, 8, 2), ("hsdp", 12, 6, 2)],
)
def test_hsdp_shards_within_a_node_and_several_gpus_hold_nccls_buffers(parallel, gpus, shards, nccl_gb):
    parts = workload_of(f"parallel={parallel}", gpus=gpus).of_steps(MemorySetting(1024)).parts
    assert parts["weights"] == shape_of("llama").weight_bytes / shards
    temporary = sum(parts.get(name, 0) for name in ("copies", "activations", "output head"))
    assert parts[OVERHEAD] == pytest.approx(0.8e9 + nccl_gb * 1e9 + temporary / 10)


def test_before_ampere_attention_saves_keys_and_values_for_every_head():
    old, new = (workload_of(family="qwen3", is_ampere=each).of_steps(MemorySetting(768)) for each in (False, True))
    # In each of 28 blocks, for 1,024 gathered tokens: 8 more heads of 128 numbers, as keys and as values.
    assert old.parts["activations"] - new.parts["activations"] == pytest.approx(28 * 1024 * 8 * 128 * 2 * 2)


@pytest.mark.parametrize(
    ("mode", "reward_gb", "keeps"), [("grpo", 14, True), ("grpo", 55, False), ("iterative", 14, False)]
)
def test_a_reward_model_that_scores_every_step_stays_if_it_fits_and_then_counts_in_every_phase(mode, reward_gb, keeps):
    workload = workload_of(f"mode={mode}", "reward=brevity", reward=reward_gb * 1e9)
    decisions = decide(workload)
    counted = {name for name, parts in workload.estimate(decisions).phases.items() if "reward model" in parts}
    assert decisions.keeps_reward == keeps and decisions.steps == MemorySetting(8192)
    assert counted == ({"loading", "scoring", "steps", "rewards"} if keeps else {"rewards"})


def test_a_reward_model_leaves_if_the_samplers_cache_may_need_its_memory():
    lengths, served = Lengths.alike(16, 16, 8, 8), ("sampling.engine=vllm", "sampling.url=http://127.0.0.1:1")
    usual = ("mode=grpo", "reward=brevity", "sampling.max_new_tokens=4096", "data.max_length=8192")
    found = [decide(workload_of(*usual, *more, lengths=lengths, reward=40e9)).keeps_reward for more in ((), served)]
    assert found == [False, True]

from dataclasses import replace

import pytest

from benchmarks.flops import useful_flops
from data.examples import Example, Response
from tests.trainers.memory.workloads import empty_model, shape_of, workload_of
from trainers.memory.choice import decide
from trainers.memory.estimate import SamplingBatch
from trainers.memory.gpus import GPUS
from trainers.memory.lengths import Lengths
from trainers.training.timing import estimate_time

H100 = GPUS["h100"]
GRPO = ("mode=grpo", "reward=brevity", "sampling.max_new_tokens=256")


def timing(*settings, gpu=H100, examples=None, **fields):
    workload = workload_of(*settings, **fields)
    return estimate_time(workload, decide(workload), gpu, examples)


def sampling(*settings, prompts=8):
    lengths, batches = Lengths.alike(98, 256, 8, 16), [SamplingBatch(prompts, 8, 98)]
    return timing(*GRPO, *settings, family="qwen3", lengths=lengths, sampling_batches=batches)


def test_the_products_are_the_arithmetic_that_the_benchmarks_count():
    examples = [Example([at] * 16, [Response([1] * 8), Response([2] * 8)]) for at in range(8)]
    found = timing(lengths=Lengths.alike(16, 8, 2, 8), capturable=False).step["products"]
    assert found == pytest.approx(useful_flops(empty_model("llama"), examples) / (0.75 * 989e12), rel=0.01)


def test_a_token_is_multiplied_by_the_experts_that_it_reaches():
    dense, mixture = (timing(family=name, gb=800, capturable=False).step["products"] for name in ("mistral", "mixtral"))
    # Two of eight experts, each like the dense layer: one more of 3 x 1,024 x 3,072 in 28 blocks, for 8 x 768 tokens.
    assert mixture - dense == pytest.approx(6 * 28 * 3 * 1024 * 3072 * 8 * 768 / (0.75 * 989e12), rel=0.01)


def test_it_is_near_what_an_h100_took_for_qwen3():
    """The figures of benchmarks/README.md, to which the constants were fitted."""
    pairs = {"family": "qwen3", "lengths": Lengths.alike(72, 34, 2, 8)}
    assert timing(**pairs).step_seconds == pytest.approx(0.029, rel=0.25)
    assert 0.163 < timing(**pairs, capturable=False).step_seconds < 0.219
    assert sampling().step["sampling"] == pytest.approx(1.6, rel=0.25)


def test_checkpointing_adds_a_forward_pass_and_lora_saves_the_weights_gradients():
    blocks = 2 * 8 * 768 * 28 * 13 * 1024**2 / (0.75 * 989e12)  # one pass through their matrices
    head = 2 * 8 * 512 * 151_936 * 1024 / (0.75 * 989e12)
    plain, recomputed, adapted = (
        timing(*settings, capturable=False).step["products"]
        for settings in ([], ["train.gradient_checkpointing=true"], ["model.lora.rank=8"])
    )
    attention = 2 * 8 * 768 * 512 * 28 * 1024 / (0.4 * 989e12)
    assert (recomputed - plain, plain - adapted) == pytest.approx((blocks + attention, blocks + head))


@pytest.mark.parametrize(
    ("parallel", "gpus", "within_node", "across_nodes"),
    [
        ("ddp", 8, 2 * 4 * 7 / 8, 0),
        ("fsdp", 8, (2 + 2 + 4) * 7 / 8, 0),
        ("fsdp", 16, 0, (2 + 2 + 4) * 15 / 16),
        ("hsdp", 16, (2 + 2 + 4) * 7 / 8, 2 * 4 / 8 * 1 / 2),
    ],
)
def test_ranks_exchange_so_many_bytes_for_a_weight(parallel, gpus, within_node, across_nodes):
    expected = shape_of("llama").weights * (within_node / 450e9 + across_nodes / 50e9)
    assert timing(f"parallel={parallel}", gpus=gpus).step["communication"] == pytest.approx(expected)


def test_ranks_divide_a_step_but_not_an_example():
    one, four, eight, many = (timing(gpus=count).step["products"] for count in (1, 4, 8, 64))
    assert (one / four, eight / many) == pytest.approx((4, 1))


def test_sampling_is_shared_by_a_batchs_updates_and_takes_longer_in_a_small_cache():
    usual = sampling().step["sampling"]
    assert sampling("mode.updates=4").step["sampling"] == pytest.approx(usual / 4)
    assert 3.5 < sampling("sampling.batch_tokens=4300").step["sampling"] / usual < 4  # two prompts at once


def test_a_run_adds_a_reference_pass_only_if_its_loss_has_one():
    dpo, simpo = timing(), timing("mode.loss=simpo")
    assert dpo.run_seconds - simpo.run_seconds == pytest.approx(dpo.once["reference"])
    assert simpo.run_seconds == pytest.approx(8 * simpo.step_seconds + simpo.once["capturing"])


def test_the_reference_scores_an_example_in_its_first_epoch_only():
    one, four = (timing("train.micro_tokens=6144", examples=count).once["reference"] for count in (64, 16))
    assert one == pytest.approx(4 * four)


def test_a_gpu_with_half_the_rates_takes_twice_as_long():
    slow = replace(H100, tflops=H100.tflops / 2, bandwidth=H100.bandwidth / 2)
    assert timing(gpu=slow).step_seconds == pytest.approx(2 * timing().step_seconds)

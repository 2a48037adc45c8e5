"""Wrong devices and waits of the host, on fake CUDA tensors. Those need a process of their own, which serves all."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, environment

pytestmark = pytest.mark.xdist_group("fake_gpu")

USUAL = ["sft", "dpo", "kto", "reward", "lora", "nf4", "sampling"]
FURTHER = ["int8", "sampling with nf4", "checkpointed", "adamw_8bit", "adamw_bf16", "padded", "gpt2", "gemma2"]
FURTHER += ["hybrid", "moe", "convolutions", "sampling a hybrid", "grpo", "grpo with the exact kl"]
CASES = [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in FURTHER)]
# With the places where the host must wait: fp16's loss scaling, a pass of sampling, and the loop over the experts.
ON_CARDS = {
    "lora@T4": {"loss_scaling.py"},
    "sampling@T4": {"decoding.py"},
    "grpo@T4": {"loss_scaling.py"},
    "full moe@T4": {"loss_scaling.py", "grouped_mm"},
    "full moe@A100": {"grouped_mm"},
    "full moe@H100": set(),
}
QUICK = ["by hand", *USUAL, "mistakes", "lora@T4"]
SLOW = [*FURTHER, "by segments", "planted on cards", *(name for name in ON_CARDS if name not in QUICK)]
PLANTED = "a read in <lambda> of on_fake_gpu.py"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    results = {}

    def of(case):
        if case not in results:
            file, cases = tmp_path_factory.mktemp("fake") / "seen.json", SLOW if case in SLOW else QUICK
            line = [sys.executable, "-m", "tests.benchmarks.on_fake_gpu", file, *cases]
            done = subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True)
            results.update(dict.fromkeys([*cases, case], done.stderr[-6000:]))
            results.update({} if done.returncode else json.loads(file.read_text()))
        assert not isinstance(results[case], str), results[case]
        return results[case]

    return of


def needed_waits(case):
    if "sampling" in case:  # for the tokens of each of its three passes
        reads = {"a read in advance of decoding.py": 3}
        # transformers moves a counter to the GPU as it makes a recurrent layer's cache, here for each of two prompts.
        return reads | ({"a blocking copy in lazy_initialization of cache_utils.py": 2} if "hybrid" in case else {})
    if "adamw" in case:  # their kernels cannot skip a step that is not finite
        return {"a read in update of optimizer.py": 1}
    if case == "padded":  # transformers asks whether there is any padding, twice in each micro-batch
        return {"a read in _ignore_causal_mask_sdpa of masking_utils.py": 4}
    return {}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_all_stays_on_the_gpu_and_the_host_waits_only_where_it_must(case, seen):
    assert seen(case)["clean"]["waits"] == needed_waits(case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_planted_wrong_device_and_a_planted_read_are_found(case, seen):
    assert "device" in seen(case)["wrong device"]["error"].lower()
    assert seen(case)["host read"]["waits"].keys() == {PLANTED, *needed_waits(case)}


@pytest.mark.parametrize("case", ["dpo", "reward", "lora", "nf4", "sampling"])
@pytest.mark.slow
def test_the_gpus_own_kernels_are_what_runs(case, seen):
    operations = seen(case)["clean"]["operations"]
    assert {"compiled _norm", "compiled _gate", "compiled _rotated", "_flash_attention_forward"} <= operations.keys()
    assert ("dequantize_4bit" in operations) == (case == "nf4")
    assert not {"silu", "pow", "_fused_rms_norm"} & operations.keys()


@pytest.mark.slow
def test_each_card_refuses_and_waits_as_pytorch_does(seen):
    assert set(seen("mistakes")) == {
        *(f"T4 refuses {name}" for name in ("out_dtype", "bf16", "flash in fp16", "grouped in bf16")),
        *(f"{card} refuses flash in fp32" for card in ("H100", "A100", "T4")),
        *(f"{card} waits for grouped in fp32" for card in ("H100", "A100", "T4")),
        "A100 waits for grouped in bf16",
    }


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in ON_CARDS])
@pytest.mark.slow
def test_a_card_is_given_only_what_it_supports_and_waits_only_where_it_must(case, seen):
    clean = seen(case)["clean"]
    assert ("_flash_attention_forward" in clean["operations"]) != case.endswith("T4")
    assert {wait.split()[-1] for wait in clean["waits"]} == ON_CARDS[case]


@pytest.mark.slow
def test_flash_attention_on_a_t4_and_experts_in_fp32_are_found(seen):
    assert seen("planted on cards") == ["FlashAttention needs 16 bits, on an Ampere or later.", "a read in grouped_mm"]


@pytest.mark.slow
def test_soft_caps_and_the_delta_rule_take_no_operations_for_each_segment(seen):
    added = {family: many - few for family, (few, many) in seen("by segments").items()}
    assert max(added["gemma2"], added["qwen3_5_text"]) < 14 < added["gemma2 without FlexAttention"]  # for 14 more pairs


@pytest.mark.slow
def test_the_count_of_a_few_operations_is_the_one_worked_out_by_hand(seen):
    wide, thin, square = 4 * 100 * 200, 4 * 200 * 8, 4 * 100 * 100
    assert seen("by hand") == {
        "operations": {"mm": 2, "relu": 1, "_to_copy": 1, "index": 1},
        "traffic": {"relu": 2 * square, "_to_copy": 1.5 * wide, "thin products": wide + thin + 3200, "index": 3200},
        "flops": 2 * 100 * 200 * (100 + 8),
        "waits": ["a blocking copy in by_hand of on_fake_gpu.py"],
        "peak": wide + thin + 2 * square,
    }


@pytest.mark.slow
def test_the_command_gives_the_hosts_time_and_the_operations_of_real_forests(shared):
    options = ["--tables", "host", "forests", "--models", "qwen3-0.6b", "--layers", "2", "--tokenizer", "tiny"]
    line = [sys.executable, "-m", "benchmarks.counts", *options]
    printed = subprocess.check_output(line, cwd=ROOT, env=environment(PREFTUNE_TEST_DATA=str(shared)), text=True)
    times, operations = (row for row in printed.splitlines() if row.startswith("| qwen3"))
    assert "8 real pairs" in printed and len(re.findall(r"\d ms", times)) == 3
    stock, *ours = map(int, re.findall(r" (\d+)", operations.replace(",", "")))
    assert 0 < max(ours) < stock

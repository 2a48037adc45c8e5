"""Wrong devices and waits of the host, on fake CUDA tensors. Those need a process of their own, which serves all."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, environment

pytestmark = pytest.mark.xdist_group("fake_gpu")

USUAL = ["sft", "dpo", "kto", "reward", "lora", "nf4", "sampling"]
FURTHER = ["int8", "sampling with nf4", "checkpointed", "adamw_8bit", "adamw_bf16", "padded", "gpt2", "gemma2"]
FURTHER += ["hybrid", "moe", "convolutions", "sampling a hybrid", "grpo", "grpo with the exact kl"]
CASES = [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in FURTHER)]
PLANTED = "a read in <lambda> of on_fake_gpu.py"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    results = {}

    def of(case):
        if case not in results:
            file, cases = tmp_path_factory.mktemp("fake") / "seen.json", FURTHER if case in FURTHER else USUAL
            line = [sys.executable, "-m", "tests.benchmarks.on_fake_gpu", file, *cases]
            done = subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True)
            results.update(dict.fromkeys([*cases, case], done.stderr[-6000:]))
            results.update({} if done.returncode else json.loads(file.read_text()))
        assert isinstance(results[case], dict), results[case]
        return results[case]

    return of


def needed_waits(case):
    if "sampling" in case:  # for the tokens of each of its three passes
        reads = {"a read in run of decoding.py": 3}
        # transformers moves a counter to the GPU as it makes a recurrent layer's cache, here for each of two prompts.
        return reads | ({"a blocking copy in lazy_initialization of cache_utils.py": 2} if "hybrid" in case else {})
    if "adamw" in case:  # their kernels cannot skip a step that is not finite
        return {"a read in update of optimizer.py": 1}
    if case == "padded":  # transformers asks whether there is any padding, twice in each micro-batch
        return {"a read in _ignore_causal_mask_sdpa of masking_utils.py": 4}
    return {}


@pytest.mark.parametrize("case", CASES)
def test_all_stays_on_the_gpu_and_the_host_waits_only_where_it_must(case, seen):
    assert seen(case)["clean"]["waits"] == needed_waits(case)


@pytest.mark.parametrize("case", CASES)
def test_a_planted_wrong_device_and_a_planted_read_are_found(case, seen):
    assert "device" in seen(case)["wrong device"]["error"].lower()
    assert seen(case)["host read"]["waits"].keys() == {PLANTED, *needed_waits(case)}


@pytest.mark.parametrize("case", ["dpo", "reward", "lora", "nf4", "sampling"])
def test_the_gpus_own_kernels_are_what_runs(case, seen):
    operations = seen(case)["clean"]["operations"]
    assert {"compiled _norm", "compiled _gate", "compiled _rotated", "_flash_attention_forward"} <= operations.keys()
    assert ("dequantize_4bit" in operations) == (case == "nf4")
    assert not {"silu", "pow", "_fused_rms_norm"} & operations.keys()


def test_the_count_of_a_few_operations_is_the_one_worked_out_by_hand(seen):
    wide, thin, square = 4 * 100 * 200, 4 * 200 * 8, 4 * 100 * 100
    assert seen("by hand") == {
        "operations": {"mm": 2, "relu": 1, "_to_copy": 1, "index": 1},
        "traffic": {"relu": 2 * square, "_to_copy": 1.5 * wide, "thin products": wide + thin + 3200, "index": 3200},
        "flops": 2 * 100 * 200 * (100 + 8),
        "waits": ["a blocking copy in by_hand of on_fake_gpu.py"],
        "peak": wide + thin + 2 * square,
    }

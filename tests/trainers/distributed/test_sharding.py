"""What a GPU's ranks would do in bf16, on gloo."""

import json
from pathlib import Path

import pytest

from tests.support import launch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharding")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, ranks=2, script=Path(__file__).parent / "on_two_ranks.py")
    return json.loads((folder / "results.json").read_text())


def test_the_backward_pass_gathers_each_block_while_the_one_after_it_computes_and_no_norm_again(results):
    assert results["order"] == ["gather 2", "gather 1", "compute 2", "gather 0", "compute 1", "compute 0"]


@pytest.mark.parametrize("case", ["fp32 ddp", "fp32 fsdp", "bf16 fsdp", "lora ddp", "lora fsdp"])
def test_fused_layers_on_two_ranks_give_one_processs_gradients(results, case):
    error, fused_gates = results[case]
    assert error < 0.02  # FSDP rounds each micro-batch's gradients to bf16
    assert fused_gates >= 4  # two layers, in several micro-batches


def test_a_sharded_policy_samples_from_one_bf16_copy_of_its_matrices_as_an_unsharded_one_does(results):
    sharded, unsharded = results["sampling"]["fsdp"], results["sampling"]["ddp"]
    assert sharded["bf16"] == sharded["matrices"] != []
    assert unsharded["keeps_weights"] and not sharded["keeps_weights"]
    assert sharded["samples"] == unsharded["samples"]

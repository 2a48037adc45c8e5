"""Merging by block, and quantized experts, on a GPU."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.gpu.support import needs_gpu
from tests.tiny import saved
from tests.trainers.architectures import build
from tests.trainers.models.test_blockwise import LORA, assert_same, counting, exported
from tests.trainers.models.test_published import assert_scores_as_trained, held_out, tensors
from trainers.memory.shapes import ModelShape
from trainers.models import blockwise

pytestmark = needs_gpu


def test_a_model_on_the_gpu_is_merged_by_block_within_the_stated_host_memory(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(blockwise, "MAX_WHOLE_WEIGHTS", 0)
    source = saved(
        model := build("llama", num_hidden_layers=12, intermediate_size=2048).bfloat16(), tmp_path / "source"
    )
    peaks = counting(monkeypatch, "save")
    result = run(f"model.path={source}", *LORA, "train.precision=bf16", "model.lora.stop_tokens=false")
    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = PeftModel.from_pretrained(plain, result.folder / "adapter", torch_device="cpu").merge_and_unload()
    assert_same(tensors(result.folder / "model"), expected.state_dict())
    assert (
        peaks[0]
        <= ModelShape.of(model, torch.float32, "cpu").merge_bytes(4, from_gpu=True)
        < 2 * model.num_parameters()
    )
    assert "could not be compared" not in caplog.text


@pytest.mark.parametrize(("kind", "precision"), [("nf4", "bf16"), ("int8", "fp16")])
def test_quantized_experts_train_in_16_bits_and_are_exported_by_block(
    kind, precision, run, pairs, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(blockwise, "MAX_WHOLE_WEIGHTS", 0)
    source = saved(build("qwen3_moe"), tmp_path / "source")
    usual = (f"model.path={source}", f"model.quantization={kind}", *LORA, *held_out(pairs))
    exact, rough = run(*usual), run(*usual, f"train.precision={precision}", "model.save_merged=false")
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(exact.folder / "model"), exact)
    assert rough.curve("train/grad_norm") == pytest.approx(exact.curve("train/grad_norm"), rel=0.15)
    assert tensors(exported(rough)).keys() == tensors(source).keys()
    assert "could not be compared" not in caplog.text

"""Stacked experts in 4 or 8 bits, against plain models of the weights that bitsandbytes expands."""

import json
import signal
from functools import partial

import pytest
import torch
from peft import PeftModel

from pipeline.runs.run import AlreadyFinished
from pipeline.runs.summary import Summary
from tests.support import configure
from tests.tiny import saved
from tests.trainers.architectures import build
from tests.trainers.models.test_blockwise import LiveBytes
from tests.trainers.models.test_published import assert_scores_as_trained, held_out, tensors
from tests.trainers.models.test_quantization import LORA, STEPS, rounded
from trainers.memory.shapes import ModelShape
from trainers.models import quantized_experts
from trainers.models.adapters import unwrap_peft
from trainers.models.builder import ModelBuilder
from trainers.models.quantization import bytes_per_weight, quantized_layers
from trainers.models.roles import policy_files
from trainers.models.vocabulary import load_vocabulary

slow = pytest.mark.slow


def expanded(family, kind, *, experts=True):
    model = build(family)
    for layer in quantized_layers(model).values():
        layer.weight.data = rounded(layer.weight.data, kind)
    for name, weight in model.named_parameters():
        if experts and weight.ndim == 3 and ".experts." in name:
            weight.data = rounded(weight.data.flatten(0, 1), kind).view(weight.shape)
    return model


@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        ("qwen3_moe", "nf4", ""),
        pytest.param("mixtral", "int8", "train.gradient_checkpointing=true train.micro_tokens=1", marks=slow),
        pytest.param("gpt_oss", "nf4", "model.lora.targets=[q_proj] mode.router_weight=0.01", marks=slow),
        pytest.param("llama4_text", "int8", "", marks=slow),
    ],
)
def test_a_run_trains_and_saves_as_on_the_dequantized_experts(family, kind, more, run, pairs, tmp_path):
    source, plain = saved(model := build(family), tmp_path / "source"), expanded(family, kind)
    usual = (LORA, *STEPS, "train.max_steps=2", "train.warmup_steps=0", *held_out(pairs), *more.split())
    result = run(f"model.path={source}", f"model.quantization={kind}", *usual)
    expected = run(f"model.path={saved(plain, tmp_path / 'expanded')}", *usual)
    assert result.summary["layout"] == "packed" and result.summary["adapted"] == expected.summary["adapted"]
    for name in ("train/loss", "train/grad_norm", "train/logps/chosen"):
        assert result.curve(name) == pytest.approx(expected.curve(name), rel=1e-4)
    assert_scores_as_trained(type(model).from_pretrained(result.folder / "model"), result)
    assert_scores_as_trained(PeftModel.from_pretrained(plain, result.folder / "adapter"), result)
    assert tensors(result.folder / "model").keys() == tensors(source).keys()


@pytest.mark.parametrize("kind", ["nf4", pytest.param("int8", marks=slow)])
def test_experts_take_the_planned_bytes_from_loading_on_and_none_is_kept_for_the_backward_pass(kind, tmp_path):
    plain = build("qwen3_moe", hidden_size=64, moe_intermediate_size=64, num_experts=16, num_hidden_layers=8)
    source, stacked = saved(plain.bfloat16(), tmp_path / "source"), 8 * 16 * 3 * 64 * 64
    config = configure(f"model.path={source}", f"model.quantization={kind}", LORA, "model.lora.stop_tokens=false")
    builder = ModelBuilder(config, policy_files(config), load_vocabulary(config), config.model.lora, torch.float32)
    with LiveBytes() as count:
        model = unwrap_peft(builder.build())
    held = sum(buffer.nbytes for name, buffer in model.named_buffers() if "experts" in name)
    assert held == pytest.approx(stacked * (bytes_per_weight(kind) + (kind == "int8") * 4 / 64), rel=0.03)
    assert count.peak < 4 * stacked
    planned, real = ModelShape.unloaded(builder, "cpu"), ModelShape.of(model, torch.float32, "cpu")
    assert planned.frozen_bytes == pytest.approx(real.frozen_bytes, rel=0.06) and planned.blocks == real.blocks
    assert planned.weights == real.weights == plain.num_parameters() and planned.trained == real.trained
    assert (real.blocks[0].merged, real.blocks[0].expanded) == (0, 3 * stacked // 8)
    with LiveBytes() as count:
        loss = model(torch.tensor([[5, 6, 7]])).logits.sum()
        assert sum(count.live.values()) < 4 * stacked / 8 < count.peak
    loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "experts" in name and "_B" in name)


def test_a_stack_too_large_for_one_call_of_the_library_is_held_in_pieces(monkeypatch):
    monkeypatch.setattr(quantized_experts, "_PIECE", 2 * 8 * 16)
    stack = torch.randn(5, 8, 16, generator=torch.Generator().manual_seed(0))
    held = quantized_experts.QuantizedStack(stack, "int8")
    assert len(held.pieces) == 3
    torch.testing.assert_close(held.dequantized(), rounded(stack.flatten(0, 1), "int8").view(5, 8, 16))


@slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_run_resumes_and_its_adapter_loads_on_the_experts_that_it_began_with(
    version, run, stop_at, pairs, tmp_path, monkeypatch
):
    source = saved(build("qwen3_moe"), tmp_path / "source")
    usual = (LORA, *STEPS, *held_out(pairs))
    quantized = (f"model.path={source}", "model.quantization=nf4", *usual)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.runs.attempts.Summary", partial(Summary, build_version=version))
        stop_at(2, *quantized, number=signal.SIGTERM)
    result = run(*quantized, folder="stopped")
    plain = saved(expanded("qwen3_moe", "nf4", experts=version == 3), tmp_path / "expanded")
    name = "train/logps/chosen"
    assert result.curve(name) == pytest.approx(run(f"model.path={plain}", *usual).curve(name), rel=1e-4)
    adapter = result.folder / "adapter"
    assert json.loads((adapter / "base_quantization.json").read_text())["format_version"] == version - 1
    again = run("task=eval", f"model.path={adapter}", *held_out(pairs)).summary["eval"]
    assert again["logps/chosen"] == pytest.approx(result.summary["eval"]["logps/chosen"], rel=1e-5)


@slow
@pytest.mark.parametrize(("family", "precision", "within"), [("llama", "fp32", 1e-4), ("qwen3_moe", "bf16", 0.02)])
def test_a_reward_models_adapter_rewards_on_its_quantized_base(family, precision, within, run, tmp_path):
    source, usual = saved(build(family).bfloat16(), tmp_path / "source"), f"train.precision={precision}"
    folder = run("mode=reward", f"model.path={source}", "model.quantization=nf4", LORA, *STEPS, usual).folder
    rounds = ("mode=iterative", "mode.rounds=1", "mode.prompts=2", "train.batch_size=2", "sampling.max_new_tokens=4")

    def rewards(name):
        result = run(*rounds, usual, "reward=model", f"reward.path={folder / name}")
        return [sample["reward"] for sample in result.lines("rounds/1/samples.jsonl")]

    assert rewards("adapter") == pytest.approx(rewards("model"), abs=within)


@slow
def test_only_a_released_run_keeps_its_reward_on_the_unquantized_base(run, stop_at, tmp_path, monkeypatch):
    source = run("mode=reward", *STEPS).folder / "model"
    adapter = run("mode=reward", f"model.path={source}", "model.quantization=nf4", LORA, *STEPS).folder / "adapter"
    online = ("mode=grpo", "train.max_steps=3", "train.batch_size=2", "mode.samples=2", "sampling.max_new_tokens=4")
    online += ("reward=model", f"reward.path={adapter}")
    record, key = adapter / "base_quantization.json", "reward.terms.model.path"
    hidden = record.rename(tmp_path / record.name)  # the releases did not read it
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.runs.attempts.Summary", partial(Summary, build_version=2))
        patch.setattr("pipeline.runs.run.DEFAULTS_VERSION", 1)
        whole = run(*online)
        stop_at(2, *online, number=signal.SIGTERM)
    hidden.rename(record)
    new, resumed = run(*online), run(*online, folder="stopped")
    assert resumed.curve("train/reward") == whole.curve("train/reward") != new.curve("train/reward")
    with pytest.raises(AlreadyFinished):  # and not refused, although the reward's files have changed
        run(*online, folder=whole.folder.name)
    fork = run(f"continue_from={whole.folder}")
    assert fork.summary["inputs"][key] == new.summary["inputs"][key] != whole.summary["inputs"][key]

"""fp16, which a CPU runs too."""

import pytest
import torch

from conf.schema import Config, Train
from data.errors import UserError
from tests.tiny import saved
from tests.trainers.architectures import build
from trainers.models import precision as precisions
from trainers.scoring import loaded
from trainers.scoring.probe import probe_batch
from trainers.scoring.scorer import Scorer
from trainers.training import loop, loss_scaling

FP16 = ("train.precision=fp16", "train.batch_size=4", "train.lr=1e-4")


def test_a_step_that_overflows_is_repeated_with_a_lower_scale_which_later_grows():
    layer, tried = torch.nn.Linear(1, 1, bias=False), []
    optimizer = torch.optim.AdamW(layer.parameters())

    def backward(scale):
        tried.append(scale)
        (layer.weight.half().float() * 10 * scale).sum().backward()
        return torch.zeros(1)

    for step, scales in ((0, [65536, 16384, 4096]), (1, [4096]), (100, [8192, 2048]), (200, [4096])):
        tried.clear(), layer.zero_grad()
        _, norm = loss_scaling.with_loss_scaling(backward, layer, optimizer, step)
        assert (tried, norm, layer.weight.grad) == (scales, 10, 10)


@pytest.mark.parametrize(
    "more", [["mode=dpo"], ["mode=sft", "model.lora.rank=4"], ["mode=dpo", "mode.beta=1e-6"]], ids=str
)
def test_a_run_follows_the_one_in_fp32_even_where_its_gradients_are_too_small_for_fp16(more, run):
    ours, plain = run(*FP16, *more), run(*FP16, *more, "train.precision=fp32")
    for name in ("train/loss", "train/grad_norm"):
        assert ours.curve(name) == pytest.approx(plain.curve(name), rel=0.01)


def test_a_restart_has_the_scale_and_the_weights_of_an_unbroken_run(run, stop_at, monkeypatch):
    def noted(backward, model, optimizer, step):
        return loss_scaling.with_loss_scaling(
            lambda scale: tried.append((step, scale)) or backward(scale), model, optimizer, step
        )

    usual, tried = (*FP16, "mode.beta=5", "train.save_every=2"), []
    monkeypatch.setattr(loop, "with_loss_scaling", noted)
    whole, expected = run(*usual), [each for each in tried if each[0] >= 2]
    stop_at(3, *usual)
    tried.clear()
    torch.testing.assert_close(run(*usual, folder="stopped").weights(), whole.weights(), rtol=0, atol=0)
    assert tried == expected and tried[0][1] < 65536


def test_auto_takes_fp32_for_a_model_that_overflows(run, tmp_path, monkeypatch, caplog):
    model = build("gpt_neox")
    model.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.data *= 1e6
    monkeypatch.setattr(loaded, "compute_precision", lambda *_: torch.float16)  # as on a T4
    result = run(f"model.path={saved(model, tmp_path / 'large')}", "train.precision=auto", "train.max_steps=1")
    assert result.summary["inputs"]["train.precision"] == "fp32" and "overflows, so it runs in fp32" in caplog.text


def test_a_base_in_fp16_is_scored_in_fp32_for_the_check_of_the_saved_model():
    narrow, wide = (build("llama").half().requires_grad_(False).to(dtype) for dtype in (torch.float16, torch.float32))
    scores = [(scorer := Scorer(model))(probe_batch(scorer)) for model in (narrow, wide)]
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize(
    ("settings", "is_checked", "expected"),
    [
        ({}, True, torch.float16),
        ({}, False, torch.float32),
        ({"precision": "fp16"}, False, torch.float32),
        ({"optimizer": "adamw_bf16"}, True, torch.float32),
    ],
)
def test_an_older_gpu_takes_fp16_only_for_a_model_that_is_checked(settings, is_checked, expected, monkeypatch):
    monkeypatch.setattr(precisions, "is_ampere", lambda device: False)
    files, gpu = object() if is_checked else None, torch.device("cuda")
    assert precisions.compute_precision(Config(train=Train(**settings)), gpu, files) == expected
    with pytest.raises(UserError, match=r"no bf16.*train\.precision=auto"):
        precisions.compute_precision(Config(train=Train(precision="bf16")), gpu, files)


def test_bf16_weights_are_refused(run):
    with pytest.raises(UserError, match="adamw_8bit"):
        run(*FP16, "train.optimizer=adamw_bf16")

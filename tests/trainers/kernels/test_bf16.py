"""The CPU's bf16 path and its attention, beside plain passes in fp32."""

import pytest
import torch

from conf.schema import Config, Lora, Model, Train
from data.batching.batches import packed_batch, padded_batch
from data.examples import Example, Response
from tests.tiny import saved
from tests.trainers.architectures import build
from trainers.kernels import linear
from trainers.kernels.attention import AttentionSpec, SegmentAttention, by_token
from trainers.kernels.casts import cast_weight, keeping_casts
from trainers.models import precision as precisions
from trainers.models.files import ModelFiles
from trainers.patches.fast_path import random_tensors, trial_forest, with_gradients
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

CPU = torch.device("cpu")
EXAMPLES = [Example(list(range(5, 40)), [Response(list(range(50, 80))), Response(list(range(90, 99)))])]


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (3, None), (130, None), (None, 40)])
@pytest.mark.parametrize(("key_heads", "value_size"), [(4, 8), (2, 6)])
def test_the_chunked_backward_pass_of_attention_is_that_of_autograd(window, chunk, key_heads, value_size):
    attention, spec = SegmentAttention(forest := trial_forest(200)), AttentionSpec(0.3, window, chunk)
    shapes = [(1, heads, forest.size, size) for heads, size in ((4, 8), (key_heads, 8), (key_heads, value_size))]
    results = with_gradients(
        lambda *parts: attention(*parts, spec),
        lambda *parts: attention.by_span(list(map(by_token, parts)), spec),
        random_tensors(CPU, *shapes),
    )
    for ours, plain in results:
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_product_of_bf16_factors_keeps_small_differences_between_large_results(has_bf16, monkeypatch):
    monkeypatch.setattr(linear, "has_bf16", lambda: has_bf16)
    left, right = (part.bfloat16() for part in random_tensors(CPU, (32, 64), (64, 128)))
    left[:, 0], right[0] = 32, 32
    assert (linear.product_in_fp32(left, right) - left.double() @ right.double()).abs().max() < 0.02


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_5_text"])
def test_a_padded_row_in_bf16_is_as_near_to_fp32_as_autocast_is(family, has_bf16, monkeypatch, caplog):
    def scores_and_gradient(scorer, batch):
        with keeping_casts():
            for _ in range(2):
                (scores := scorer(batch)).sum().backward()
        return scores, torch.cat([weight.grad.flatten() for weight in scorer.parameters()])

    expected, exact = scores_and_gradient(Scorer(build(family)), padded_batch(EXAMPLES))
    _, autocast = scores_and_gradient(Scorer(build(family), torch.bfloat16), padded_batch(EXAMPLES))
    monkeypatch.setattr(linear, "has_bf16", lambda: has_bf16)
    speed_up_layers(model := build(family), CPU, torch.bfloat16)
    choose_packing(fast := Scorer(model, torch.bfloat16), "packed", 128)
    scores, ours = scores_and_gradient(fast, batch := packed_batch(EXAMPLES, multiple=32))
    assert (batch.input_ids.numel(), len(batch.needed)) == (96, 64) and "is not used" not in caplog.text
    torch.testing.assert_close(scores, expected, rtol=0.01, atol=0)
    assert (ours - exact).norm() < 1.5 * (autocast - exact).norm()


def test_a_weight_is_cast_once_for_a_step_and_again_for_the_next():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with keeping_casts():
        assert cast_weight(weight, torch.bfloat16) is cast_weight(weight, torch.bfloat16)
    weight.data += 1
    with keeping_casts():
        assert (cast_weight(weight, torch.bfloat16) == 2).all()


@pytest.mark.parametrize(
    ("family", "width", "has_bf16", "wanted", "expected"),
    [
        ("llama", 256, True, "auto", torch.bfloat16),
        ("llama", 256, True, "fp32", torch.float32),
        ("llama", 256, False, "auto", torch.float32),
        ("llama", 32, True, "auto", torch.float32),
        ("mixtral", 256, True, "auto", torch.float32),
    ],
)
def test_auto_takes_bf16_on_a_cpu_only_where_it_gains(family, width, has_bf16, wanted, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "has_bf16", lambda: has_bf16)
    files = ModelFiles(str(saved(build(family, hidden_size=width), tmp_path / "model")), "model.path")
    assert precisions.compute_precision(Config(train=Train(precision=wanted)), CPU, files) == expected


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_auto_never_rounds_a_base_for_lora_on_a_cpu(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "has_bf16", lambda: True)
    files = ModelFiles(str(saved(build("llama", hidden_size=256).to(stored), tmp_path / "model")), "model.path")
    assert precisions.compute_precision(Config(model=Model(lora=Lora(rank=2))), CPU, files) == stored

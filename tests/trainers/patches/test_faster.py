import pytest
import torch
from transformers.pytorch_utils import Conv1D

from data.batching.batches import make_batch
from tests.trainers.architectures import build
from tests.trainers.scoring.test_fast_paths import CPU
from tests.trainers.scoring.test_scoring import assert_equals_plain_pass, examples, gradients, plain_scores
from trainers.models.structure import blocks
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer


@pytest.mark.parametrize(("family", "replaced"), [("gpt2", 2), ("llama", 7), ("qwen3", 11), ("gemma2", 0)])
def test_faster_layers_change_no_score_or_gradient(family, replaced, caplog):
    assert_equals_plain_pass(model := build(family), "packed", "packed", lambda model: speed_up_layers(model, CPU))
    others = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Linear | Conv1D)]
    assert sum("forward" in vars(layer) for layer in others) == replaced + 1  # and the embedding
    assert "is not used" not in caplog.text


def test_faster_layers_of_a_delta_net_change_no_score_or_gradient(caplog):
    """Its gradients are sums of large terms that cancel, so each tensor is compared as a whole."""
    expected = plain_scores(model := build("qwen3_5_text"), examples())
    expected_gradients = gradients(model, expected)
    speed_up_layers(model, CPU)
    choose_packing(scorer := Scorer(model), "packed", 64)
    scores = scorer(make_batch(examples(), packed=True))
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    for found, wanted in zip(gradients(model, scores), expected_gradients, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()
    norms = [layer for layer in model.modules() if "RMSNorm" in type(layer).__name__]
    assert {type(layer).__name__ for layer in norms} == {"Qwen3_5RMSNorm", "Qwen3_5RMSNormGated"}
    assert all("forward" in vars(layer) for layer in norms)
    assert "is not used" not in caplog.text


def test_a_feed_forward_layer_keeps_two_wide_tensors_in_place_of_four():
    def kept(layer):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape), lambda _: None):
            layer(torch.ones(7, 32, requires_grad=True))
        return shapes.count((7, layer.intermediate_size))

    speed_up_layers(model := build("llama"), CPU)
    assert (kept(build("llama").model.layers[0].mlp), kept(model.model.layers[0].mlp)) == (4, 2)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_second_backward_pass_adds_to_the_matrices_gradients_in_place(family):
    speed_up_layers(model := build(family), CPU)
    plain, handed = build(family), []
    for weight in (weight for block in blocks(model) for weight in block.parameters() if weight.ndim == 2):
        weight.register_hook(lambda gradient: handed.append(gradient is not None))
    for ids in ([5, 6, 7], [8, 9]):
        handed.clear()
        for each in (model, plain):
            each(torch.tensor([ids])).logits.sin().sum().backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (model, plain)), rtol=1e-4, atol=1e-4)
    assert not any(handed)

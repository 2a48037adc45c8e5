"""bf16 weights in fp32, against a plain pass of an fp32 model that holds the same values."""

import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conf.schema import Sampling
from data.batching.batches import make_batch, packed_batch
from data.errors import UserError
from data.examples import Example, Response
from tests.trainers.architectures import MULTIMODAL, PACKABLE, UNPACKABLE, VOCABULARY, build
from tests.trainers.kernels.test_embeddings import NewTensors
from tests.trainers.scoring.test_fast_paths import CPU, packed
from tests.trainers.scoring.test_scoring import examples, gradients, plain_scores
from trainers.kernels import head
from trainers.kernels.embeddings import allocate_gradient_buffers
from trainers.memory.checkpointing import Checkpointing, checkpoint_blocks
from trainers.models.files import ModelFiles
from trainers.runtime.rounding import accumulate_without_bias
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

ROUNDING = 2**-8  # the most by which bf16 changes a value, relative to it


def twins(family):
    narrow = build(family)
    for weight in narrow.parameters():
        weight.data = weight.data.bfloat16()
    return narrow, deepcopy(narrow).float()


def joined(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def assert_equals_fp32(family, prepare=lambda model: None):
    narrow, wide = twins(family)
    expected = plain_scores(wide, examples())
    speed_up_layers(narrow, CPU)
    choose_packing(scorer := Scorer(narrow), "auto", 64)
    assert scorer.logits and scorer.packed == (family not in UNPACKABLE)
    prepare(narrow)
    scores = scorer(make_batch(examples(), scorer.packed))
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    found, exact = joined(gradients(narrow, scores)), joined(gradients(wide, expected))
    assert (found - exact).norm() < ROUNDING * exact.norm()
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("family", [*PACKABLE, *UNPACKABLE, *MULTIMODAL])
def test_scores_are_those_of_fp32_and_gradients_are_rounded_once(family):
    assert_equals_fp32(family)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_they_are_so_with_checkpointing_and_tiles(family):
    def prepare(model):
        checkpoint_blocks(model).setting = Checkpointing(blocks=True, tile=5, offload=True)

    assert_equals_fp32(family, prepare)


class Copies(TorchDispatchMode):
    """Follows the fp32 copies of bf16 tensors, and counts the most elements that they hold at once."""

    def __init__(self):
        self.made, self.most = [], 0

    def alive(self):
        return sum(size for storage, size in self.made if storage() is not None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and args[0].dtype == torch.bfloat16:
            self.made.append((weakref.ref(result.untyped_storage()), result.numel()))
            self.most = max(self.most, self.alive())
        return result


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_moe"])
def test_no_copy_of_a_matrix_waits_for_the_backward_pass(family):
    scorer = packed(twins(family)[0])
    with Copies() as copies:
        scores = scorer(packed_batch([Example([3], [Response([4])])]))
    assert scores.requires_grad and copies.alive() <= 32  # the one row that was looked up
    assert 0 < copies.most <= 32 * (VOCABULARY + 8)  # one tile of the head, which is larger than a block


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_proof_finds_a_difference_that_bf16_would_hide(precision):
    scorer = Scorer(twins("llama")[0], precision)
    scorer.model.model.norm.register_forward_hook(lambda *call: call[2] * (1.01 if scorer.packed else 1))
    with pytest.raises(UserError, match=r"packed and padded scores differ by 0\.\d\d%"):
        choose_packing(scorer, "packed", 64)


@pytest.mark.parametrize("family", ["gpt2", "llama"])  # tied, and untied
def test_a_gradient_over_many_micro_batches_is_right_to_rounding_and_without_bias(family, monkeypatch):
    """The first micro-batch outweighs each of the others 1,024 times, so plain bf16 would lose them all."""
    monkeypatch.setattr(head, "CPU_TILE", 1)
    np.random.seed(0)
    (narrow, wide), rows, count = twins(family), [Example([4, 5, 4], [Response([4, 9])])], 64
    first = joined(torch.autograd.grad(plain_scores(wide, rows).sum(), list(wide.parameters())))
    scorer = packed(narrow)
    allocate_gradient_buffers(narrow)
    for weight in narrow.parameters():
        accumulate_without_bias(weight)
    with NewTensors() as made:
        scorer(packed_batch(rows)).sum().backward()
    assert made.count == 0
    for _ in range(count):
        (scorer(packed_batch(rows)).sum() / 1024).backward()
    found, exact = joined(weight.grad for weight in narrow.parameters()), first * (1 + count / 1024)
    assert (found - exact).norm() < count**0.5 * ROUNDING * exact.norm()
    sizes = [weight.numel() for weight in narrow.parameters()]
    for own, expected in zip(found.split(sizes), exact.split(sizes), strict=True):
        kept = own.abs().sum() / expected.abs().sum()
        assert kept == pytest.approx(1, abs=0.015)  # it would be 0.94


@pytest.mark.parametrize("family", ["gemma2", "mamba", "bloom"])  # a scaled embedding, casts to a weight's type, padded
def test_loaded_in_bf16_it_scores_and_samples_as_loaded_in_fp32(family, tmp_path):
    twins(family)[1].save_pretrained(tmp_path)

    def results(dtype):
        choose_packing(scorer := Scorer(ModelFiles(str(tmp_path), "model.path").weights(dtype)), "auto", 64)
        sampler = SamplingEngine(scorer, Sampling(max_new_tokens=6), [2], VOCABULARY)
        return scorer(make_batch(examples(), scorer.packed)), sampler.sample([[5, 6, 7], [9]], 2, [[0], [1]])

    (scores, samples), (expected, expected_samples) = results(torch.bfloat16), results(torch.float32)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    assert [[s.ids for s in own] for own in samples] == [[s.ids for s in own] for own in expected_samples]

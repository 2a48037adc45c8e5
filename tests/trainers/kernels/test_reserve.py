"""The memory that a step reserves for its gradients."""

import pytest
import torch
from torch import nn

from data.batching.batches import packed_batch
from tests.trainers.architectures import build
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import examples, plain_scores
from trainers.distributed.ranks import join_ranks
from trainers.kernels import linear, reserve
from trainers.memory.checkpointing import Checkpointing
from trainers.memory.estimate import MemorySetting
from trainers.scoring.executor import Executor


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_are_written_into_memory_from_before_the_first_pass(family, onednn, monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(linear, "MIN_FOR_ONEDNN", 1)
    model, rows, addresses = build(family), examples(), []
    expected = torch.autograd.grad(plain_scores(model, rows).sum(), list(model.parameters()))
    executor = Executor(scorer := packed(model), join_ranks(), 1)
    scorer.register_forward_pre_hook(
        lambda *_: addresses.append({w: g.data_ptr() for w, g in reserve._reserved.items()})
    )
    executor.backward(executor.shard(rows, training=True), lambda micro, scores: scores.sum())
    first, *later = addresses
    assert first and later and not any(later)
    assert {weight: weight.grad.data_ptr() for weight in first} == first
    torch.testing.assert_close([w.grad for w in model.parameters()], list(expected), rtol=1e-4, atol=1e-4)


def test_a_layer_that_no_token_reaches_gets_no_gradient_and_keeps_no_memory():
    scorer = packed(build("llama"))
    scorer.body.unused = unused = nn.Linear(4, 4)
    with reserve.reserved_gradients(scorer.body):
        scorer(packed_batch(examples())).sum().backward()
        assert list(reserve._reserved) == [unused.weight]
    assert unused.weight.grad is None and reserve.take_reserved(unused.weight) is None


@pytest.mark.parametrize("setting", [MemorySetting(10_000), MemorySetting(1, Checkpointing(blocks=True))])
def test_a_lone_pass_and_checkpointing_reserve_nothing(setting):
    executor, sizes = Executor(scorer := packed(build("llama")), join_ranks(), setting.micro_tokens), []
    executor.use(setting)
    scorer.register_forward_pre_hook(lambda *_: sizes.append(len(reserve._reserved)))
    executor.backward(executor.shard(examples(), training=True), lambda micro, scores: scores.sum())
    assert set(sizes) == {0}

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from data.batching.batches import packed_batch
from data.examples import Example, Response
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import examples, plain_scores
from trainers.kernels import head
from trainers.kernels.embeddings import allocate_gradient_buffers


class NewTensors(TorchDispatchMode):
    """Counts the fresh tensors with a row for each word of the vocabulary."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        fresh = all(value.alias_info is None for value in function._schema.returns)
        self.count += fresh and torch.is_tensor(result) and result.shape == (VOCABULARY, 32)
        return result


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])  # tied; untied with a padding row; scaled
def test_gradient_buffers_sum_the_micro_batches_without_a_new_tensor(family, monkeypatch):
    monkeypatch.setattr(head, "CPU_TILE", 1)
    model, rows = build(family), [*examples(), Example([4, 0, 4], [Response([0, 9])])]
    expected = torch.autograd.grad(plain_scores(model, rows).sum(), list(model.parameters()))
    scorer, allocated = packed(model), []
    for prepare in (lambda model: None, allocate_gradient_buffers):
        model.zero_grad()
        prepare(model)
        with NewTensors() as made:
            for example in rows:
                scorer(packed_batch([example])).sum().backward()
        allocated.append(made.count)
        torch.testing.assert_close([w.grad for w in model.parameters()], list(expected), rtol=1e-4, atol=1e-4)
    assert allocated[0] >= 2 and allocated[1] == 0

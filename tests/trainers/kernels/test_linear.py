import pytest
import torch

from data.batching.batches import packed_batch, padded_batch
from data.examples import Example, Response
from tests.trainers.architectures import build
from trainers.kernels import linear
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

EXAMPLES = [Example([5, 6, 7], [Response([8, 9, 10]), Response([11, 12])])]


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_either_matrix_library_gives_the_plain_gradients_of_two_micro_batches(family, onednn, monkeypatch):
    monkeypatch.setattr(linear, "MIN_FOR_ONEDNN", 1)
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: onednn)
    plain, fast = Scorer(build(family)), Scorer(build(family))
    speed_up_layers(fast.model, torch.device("cpu"))
    choose_packing(fast, "packed", 64)
    with torch.profiler.profile() as profile:
        for _ in range(2):
            fast(packed_batch(EXAMPLES)).sum().backward()
    (2 * plain(padded_batch(EXAMPLES))).sum().backward()
    assert any(event.key.startswith("mkldnn::") for event in profile.key_averages()) == onednn
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_mac_rows_of_many_lengths_get_few_sizes(dtype):
    multiple = linear.row_multiple(torch.device("mps"), dtype)
    rows = [[Example([5] * length, [Response([8, 9])])] for length in range(1, 500, 7)]
    assert len({packed_batch(row, multiple=multiple).forest.size for row in rows}) <= 8

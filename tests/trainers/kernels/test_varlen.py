import pytest
import torch

from data.batching.forest import build_forest
from tests.trainers.scoring.test_fast_paths import CPU, kernel_as_documented
from trainers.kernels import varlen
from trainers.kernels.attention import AttentionSpec, SegmentAttention, Spans

# The row is 1 2 3 4 | 5 6 | 7.
FOREST = build_forest([[1, 2, 3, 4], [1, 2, 3, 5, 6], [7]])[0]


@pytest.mark.parametrize(
    ("window", "chunk", "queries", "keys"),
    [
        (None, None, [4, 2, 1], [[0, 1, 2, 3], [0, 1, 2, 4, 5], [6]]),
        (2, None, [4, 2, 1], [[0, 1, 2, 3], [2, 4, 5], [6]]),
        (None, 2, [2, 2, 1, 1, 1], [[0, 1], [2, 3], [2, 4], [5], [6]]),
    ],
)
def test_a_segments_keys_are_its_ancestors_within_reach_and_then_its_own(window, chunk, queries, keys):
    spans = Spans.of(FOREST, window, chunk, CPU)
    assert (spans.query_counts, [part.tolist() for part in spans.keys.split(spans.key_counts)]) == (queries, keys)


def test_the_real_kernel_takes_these_arguments():
    query, key, value = (torch.empty(1, heads, 7, 8, device="meta", requires_grad=True) for heads in (4, 2, 2))
    output = varlen.VarlenAttention(FOREST)(query, key, value, AttentionSpec(0.3, window=5))
    output.sum().backward()
    assert (output.shape, key.grad.shape) == ((1, 7, 4, 8), key.shape)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [(AttentionSpec(0.3, chunk=2), torch.bfloat16), (AttentionSpec(0.3, sinks=torch.arange(4.0)), torch.float32)],
    ids=["chunks go through the kernel", "sinks go past it"],
)
def test_each_layer_takes_the_kernel_if_it_suits(spec, dtype, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", kernel_as_documented)
    inputs = torch.randn(3, 1, 4, 7, 8, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    output, expected = (kind(FOREST)(*inputs, spec) for kind in (varlen.VarlenAttention, SegmentAttention))
    torch.testing.assert_close(output, expected.to(dtype))

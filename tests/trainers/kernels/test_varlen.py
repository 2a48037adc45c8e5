import pytest
import torch

from data.batching.forest import build_forest
from tests.trainers.fast_paths import stand_in_for_attention
from tests.trainers.scoring.test_fast_paths import CPU
from trainers.kernels import flex, varlen
from trainers.kernels.attention import AttentionSpec, SegmentAttention, Spans
from trainers.patches.fast_path import trial_forest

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


@pytest.mark.parametrize("is_ampere", [True, False])
def test_the_real_kernels_take_these_arguments(is_ampere, monkeypatch):
    monkeypatch.setattr(varlen, "is_ampere", lambda device: is_ampere)
    monkeypatch.setattr(varlen, "compute_dtype", lambda like: like.dtype)  # the meta device has no autocast
    shapes = [(1, heads, 7, 8) for heads in (4, 2, 2)]
    query, key, value = (torch.empty(shape, device="meta", dtype=torch.float16, requires_grad=True) for shape in shapes)
    output = varlen.VarlenAttention(FOREST)(query, key, value, AttentionSpec(0.3, window=5))
    assert output.shape == (1, 7, 4, 8)
    if is_ampere:  # PyTorch's meta function for the other kernel's backward pass is broken
        assert torch.autograd.grad(output.sum(), key)[0].shape == key.shape


@pytest.mark.parametrize(
    ("spec", "dtype", "takes_it"),
    [
        (AttentionSpec(0.3, chunk=2), torch.bfloat16, True),
        (AttentionSpec(0.3, window=2), torch.bfloat16, True),
        (AttentionSpec(0.3, window=5), torch.float32, True),
        (AttentionSpec(0.3, window=2), torch.float32, False),  # the efficient kernel's gradient would ignore it
        (AttentionSpec(0.3, sinks=torch.arange(4.0)), torch.float32, False),
    ],
)
def test_each_layer_takes_a_kernel_if_one_suits(spec, dtype, takes_it, monkeypatch):
    stand_in_for_attention(monkeypatch)
    calls, attend_in = [], varlen.attend_in
    monkeypatch.setattr(varlen, "attend_in", lambda *args: calls.append(1) or attend_in(*args))
    inputs = torch.randn(3, 1, 4, 7, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = SegmentAttention(FOREST)(*inputs.float(), spec)
    torch.testing.assert_close(varlen.VarlenAttention(FOREST)(*inputs, spec), expected.to(dtype))
    assert bool(calls) == takes_it


def test_a_key_that_many_spans_share_gets_the_sum_of_their_gradients_rounded_once():
    forest = build_forest([[1, 2 + at] for at in range(600)])[0]
    keys = torch.zeros(forest.size, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    varlen._Gather.apply(keys, varlen.Layout.of(Spans.of(forest, None, None, CPU))).sum().backward()
    assert keys.grad[:, 0, 0].tolist() == [600] + [1] * 600  # a running sum in bf16 would stop at 256


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (3, None), (200, None), (None, 40)])
def test_flexattentions_mask_shows_the_ancestors_within_reach_and_its_blocks_hide_none(window, chunk):
    forest = trial_forest(300)
    mask, expected = flex.block_mask(forest, window, chunk, CPU), torch.eye(896, dtype=torch.bool)
    for segment in forest.segments:
        for depth, place in enumerate(segment.path):
            first = max(0, depth - window + 1 if window else 0, depth // chunk * chunk if chunk else 0)
            expected[place, segment.path[first:depth]] = True
    places, blocks = torch.arange(896), mask.to_dense()[0, 0].bool()
    assert torch.equal(mask.mask_mod(0, 0, places[:, None], places), expected)
    needed = expected.view(7, 128, 7, 128).any(3).any(1)
    assert (blocks >= needed).all() and blocks.sum() < 7 * 8 // 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("spec", [AttentionSpec(0.3, 3, softcap=0.5), AttentionSpec(0.3, sinks=torch.arange(4.0))])
def test_flexattention_gives_the_values_of_a_soft_cap_and_of_sinks(spec, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, **options: step)
    monkeypatch.setattr(flex, "_kernel", flex._kernel.__wrapped__)
    inputs = [torch.randn(1, heads, 7, 16, generator=torch.Generator().manual_seed(heads)) for heads in (4, 2, 2)]
    output, expected = (kind(FOREST)(*inputs, spec) for kind in (varlen.FlexAttention, SegmentAttention))
    torch.testing.assert_close(output, expected)

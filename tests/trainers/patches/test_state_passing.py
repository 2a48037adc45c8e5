"""The delta rule and the convolution on a forest, in a CPU's form and in a GPU's, against a token at a time."""

import pytest
import torch
from torch.nn.functional import normalize, silu

from data.batching.forest import build_forest
from tests.trainers.fast_paths import fresh_compiler, stand_in_for_mixers
from trainers.kernels import batched_delta, delta
from trainers.kernels.packing import Packing
from trainers.patches import state_passing

PROMPT = [0] * 130
FOREST = build_forest([PROMPT + [1] * 20, [*PROMPT, 1, 2], PROMPT + [2] * 70, [0, 3], [0, 3, 4], [0, 4, 4], [5] * 3])[0]
PARENTS = [place - 1 if place > s.start else s.parent for s in FOREST.segments for place in range(s.start, s.last + 1)]


@pytest.fixture(params=["cpu", "gpu", "gpu, fused"])
def packing(request, monkeypatch):
    if request.param != "cpu":
        stand_in_for_mixers(monkeypatch)
        fresh_compiler(monkeypatch, runs_as_traced=True)
    return Packing(FOREST, torch.from_numpy(FOREST.positions), attention=None, fuses_mixers="fused" in request.param)


def assert_same_with_gradients(fast, plain, shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output, expected = fast(*inputs), plain(*(part.double() for part in inputs)).float()
    upstream = torch.randn(expected.shape)
    ours, theirs = ([result, *torch.autograd.grad(result, inputs, upstream)] for result in (output, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("decay", [0.01, 8.0])
def test_the_delta_rule_starts_each_token_from_its_parents_state(packing, decay):
    def gates(a, b):
        return -decay * a.sigmoid(), b.sigmoid()

    def plain(q, k, v, a, b):
        q, k, (g, beta), states, outputs = normalize(q, dim=2) / 8**0.5, normalize(k, dim=2), gates(a, b), {}, []
        for place, parent in enumerate(PARENTS):
            state = states.get(parent, q.new_zeros(2, 8, 6)) * g[place, :, None, None].exp()
            error = v[place] - torch.einsum("hk,hkv->hv", k[place], state)
            states[place] = state + torch.einsum("h,hk,hv->hkv", beta[place], k[place], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[place], states[place]))
        return torch.stack(outputs)

    def fast(q, k, v, a, b):
        inputs = [q, k, v, *gates(a, b)]
        return state_passing.packed_delta_rule(packing, None, *(part[None] for part in inputs), True)[0][0]

    assert_same_with_gradients(fast, plain, [(FOREST.size, 2, *size) for size in ([8], [8], [6], [], [])])


def test_in_fp16_the_delta_rule_takes_large_inputs():
    torch.manual_seed(0)
    inputs = [
        *(100 * torch.randn(3, FOREST.size, 2, 128)).half(),
        -torch.rand(FOREST.size, 2),
        torch.rand(FOREST.size, 2),
    ]
    ours = batched_delta.delta_rule(*inputs, batched_delta.ChunkPlan.of(FOREST, torch.device("cpu")))
    exact = delta.delta_rule(*(part.float() for part in inputs), chunks=delta.chunks_of(FOREST, torch.device("cpu")))
    assert (ours - exact).norm() < 2e-3 * exact.norm()


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_convolution_reads_its_last_inputs_from_the_ancestors(packing, dilation):
    def plain(tokens, weight, bias):
        outputs = []
        for place in range(FOREST.size):
            line = [place]
            while PARENTS[line[-1]] is not None:
                line.append(PARENTS[line[-1]])
            outputs.append(bias + sum(tokens[at] * weight[:, 3 - back] for back, at in enumerate(line[::dilation][:4])))
        return silu(torch.stack(outputs))

    def fast(tokens, weight, bias):
        return state_passing.packed_convolution(packing, None, tokens.T[None], weight, bias, "silu", dilation=dilation)[
            0
        ].T

    assert_same_with_gradients(fast, plain, [(FOREST.size, 5), (5, 4), (5,)])

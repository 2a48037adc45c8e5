import pytest
import torch

from trainers.kernels import head


@pytest.mark.parametrize("has_bf16", [False, True])
def test_in_bf16_the_heads_gradient_is_rounded_once_however_many_tiles_there_are(has_bf16, monkeypatch):
    monkeypatch.setattr("trainers.kernels.linear.has_bf16", lambda: has_bf16)
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(32, 8192, bias=False), torch.randn(16, 32), torch.arange(16) * 500

    def gradient(tile):
        monkeypatch.setattr(head, "CPU_TILE", tile)
        leaf = hidden.bfloat16().requires_grad_()
        head.token_log_probs(leaf, layer, targets, head.LogitTransform(), head.Kernels()).sum().backward()
        return leaf.grad

    assert (gradient(1) != gradient(1 << 20)).float().mean() < 0.02


@pytest.mark.parametrize("kept", [0, 1 << 28])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("with_kl", [False, True])
def test_entropy_and_kl_by_tiles_are_those_of_the_whole_distributions(with_kl, softcap, kept, monkeypatch):
    monkeypatch.setattr(head, "CPU_TILE", 1)
    monkeypatch.setitem(head.KEPT, "cpu", kept)
    torch.manual_seed(0)
    ours, theirs, targets = torch.nn.Linear(8, 1300), torch.nn.Linear(6, 1300), torch.tensor([0, 511, 512, 1299])
    hidden, other_hidden, upstream = (3 * torch.randn(4, 8)).requires_grad_(), 3 * torch.randn(4, 6), torch.randn(3, 4)
    upstream[1] = 0

    def plain(layer, states):
        logits = 1.5 * layer(states).double()
        return ((softcap * torch.tanh(logits / softcap) if softcap else logits) / 0.7).log_softmax(1)

    p, q = plain(ours, hidden), plain(theirs, other_hidden).detach()
    expected = torch.stack([p[range(4), targets], -(p.exp() * p).sum(1), (p.exp() * (p - q)).sum(1) * with_kl]).float()
    transform = head.LogitTransform(1.5, softcap).at(0.7)
    other = head.OtherHead(other_hidden, theirs.weight, theirs.bias, transform) if with_kl else None
    found = head.token_log_probs_entropy_kl(hidden, ours, targets, transform, head.Kernels(), other)
    torch.testing.assert_close(found, expected)
    leaves = [hidden, *ours.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(side, leaves, upstream) for side in (found, expected)))


def test_a_gpus_tiles_have_two_widths_and_stay_within_half_a_gigabyte_up_to_65536_rows():
    widths = {rows: head.tile_width(rows, "gpu") for rows in range(128, 65537, 128)}
    assert len(set(widths.values())) == 2 and max(4 * rows * width for rows, width in widths.items()) == 1 << 29

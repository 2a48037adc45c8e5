from types import SimpleNamespace

import pytest
import torch
from torch import nn

from trainers.patches.fast_path import FastPath, LayerPatch, install_fast_paths, set_attribute

SETUP = SimpleNamespace(precision=torch.float32)


def scaling(factors, compared, **options):
    """Patch an identity layer to multiply by each factor. A factor is also the patch's kind."""
    patches = [LayerPatch(nn.Identity(), lambda x, by=by: by * x, f"times {by}", by, SETUP) for by in factors]

    def compare(patch):
        compared.append(patch.kind)
        return [(patch.layer(torch.ones(1)), torch.ones(1))]

    def install(patch):
        return set_attribute(patch.layer, "forward", patch.forward)

    install_fast_paths([FastPath("The {}", lambda setup: patches, install, compare, **options)], SETUP)
    return ["forward" in vars(patch.layer) for patch in patches]


def test_each_kind_is_compared_once_and_only_right_patches_stay(caplog):
    assert scaling([1, 2, None, 1, 2, None], compared := []) == [True, False, False] * 2
    assert compared == [1, 2, None]
    assert "The times 2 is not used: it differs" in caplog.text and "None is not used: TypeError" in caplog.text


def test_a_quiet_path_is_undone_without_a_warning(caplog):
    assert scaling([2], [], quiet=True) == [False] and not caplog.text


@pytest.mark.parametrize("applies", [False, True])
def test_a_path_without_a_comparison_is_installed_if_it_applies(applies):
    installed = []
    install_fast_paths([FastPath("It", lambda setup: applies, installed.append)], SETUP)
    assert installed == [SETUP] * applies

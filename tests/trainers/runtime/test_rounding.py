import gc
import math
import weakref

import numpy as np
import pytest
import torch

from trainers.runtime import rounding
from trainers.runtime.rounding import REMAINDERS, accumulate_without_bias, stochastic_round_into

STEP = 2**-7  # from one bf16 value to the next, between 1 and 2


def rounded(values):
    stochastic_round_into(narrow := torch.empty_like(values, dtype=torch.bfloat16), values.clone())
    return narrow.float()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 1 / REMAINDERS, 0.25, 1 - 1 / REMAINDERS])
def test_a_value_is_rounded_up_exactly_as_often_as_its_remainder_says(share, sign):
    found = sign * rounded(torch.full((5 * REMAINDERS,), sign * (1 + share * STEP)))
    assert ((found == 1 + STEP).sum(), (found == 1).sum()) == (5 * REMAINDERS * share, 5 * REMAINDERS * (1 - share))


def test_zero_stays_and_so_does_what_is_not_finite():
    every_bit = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)  # two forms of NaN
    values = torch.cat([torch.tensor([0, math.inf, -math.inf, math.nan]), every_bit]).repeat(100)
    torch.testing.assert_close(rounded(values), values, rtol=0, atol=0, equal_nan=True)


def test_each_element_of_a_gradient_keeps_terms_that_plain_bf16_drops(monkeypatch):
    monkeypatch.setitem(rounding.PIECE, "cpu", 300)
    np.random.seed(0)
    plain, weight = (torch.nn.Parameter(torch.ones(1000, dtype=torch.bfloat16)) for _ in range(2))
    accumulate_without_bias(weight)
    for term in [1] + [STEP / 4] * 400:
        ((plain.float() + weight.float()) * term).sum().backward()
    assert plain.grad.unique().tolist() == [1]
    # Each element has gone up a step by 400 independent chances of a quarter.
    steps = (weight.grad.float() - 1) / STEP
    assert steps.mean() == pytest.approx(100, abs=1)
    assert steps.std() == pytest.approx(math.sqrt(400 * 0.25 * 0.75), rel=0.1)


def test_the_hook_does_not_keep_its_weight_alive():
    accumulate_without_bias(weight := torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)))
    for _ in range(2):
        weight.sum().backward()
    held = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert held() is None

import pytest


@pytest.mark.parametrize(("good", "weights"), [(1, (5 * 3, 2)), (3, (5, 2 * 3))])
def test_balancing_multiplies_the_weight_that_the_rarer_class_was_given(good, weights, run):
    rows = [{"prompt": f"{at}?", "completion": "ok", "label": at < good} for at in range(4)]
    given = ("mode.desirable_weight=5", "mode.undesirable_weight=2")
    result = run("mode=kto", "mode.balance=true", "train.batch_size=4", *given, rows=rows)
    # The policy is still its reference, so each example's loss is a half.
    assert result.curve() == pytest.approx([0.5 * (good * weights[0] + (4 - good) * weights[1]) / 4], abs=1e-5)

import json

import pytest

from tests.released import pins

PINNED = json.loads(pins.PINS.read_text())


@pytest.mark.parametrize("name", pins.CASES)
def test_a_mode_keeps_its_curve_and_its_weights(name, tmp_path):
    results = pins.train(name, tmp_path)
    for found, pinned in zip(results, PINNED[name], strict=True):
        expected = [pytest.approx(line, rel=1e-3, abs=1e-4) for line in pins.without_ties(pinned["metrics"])]
        assert pins.without_ties(found["metrics"]) == expected
        assert found["projections"] == pytest.approx(pinned["projections"], abs=1e-2)
    if pins.arithmetic() == PINNED["arithmetic"]:
        assert results == PINNED[name]

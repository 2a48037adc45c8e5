from types import SimpleNamespace

import pytest

from conf.schema import Config
from trainers.memory.choice import choose, memory_settings


@pytest.mark.parametrize(
    ("peaks", "chosen"),
    [
        ([95, 90, 85, 50], 90),  # a tenth is left
        ([99, 95, 94, 89], 94),  # half of the 11 that the smallest leaves, though that one leaves a tenth
        ([99, 96, 93, 92], 96),
        ([105, 101, 100], 100),
        ([150, 121, 120], 121),  # none fits, and the last two are alike
    ],
)
def test_the_fastest_split_that_leaves_enough_of_100_is_chosen(peaks, chosen):
    workload = SimpleNamespace(config=Config(), device=SimpleNamespace(kind="cuda", memory=100, host=None))
    peak = dict(zip(memory_settings(workload.config, "cuda"), peaks, strict=False))
    split = choose(workload, lambda split: SimpleNamespace(peak=peak.get(split, peaks[-1])))
    assert peak[split] == chosen

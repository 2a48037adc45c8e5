import pytest

from pipeline.evaluation.metrics import sample_metrics
from tests.episodes import episode


def scored(*rewards):
    """Two samples for each prompt."""
    return [episode(index=at // 2, reward=reward) for at, reward in enumerate(rewards)]


def test_a_standard_error_is_that_of_the_prompts_means():
    ours = scored(0, 2, 3, 3, 6, 10)
    metrics = sample_metrics(ours, ours, [1, 1, 0, 4, 3, 3])
    # The means 1, 3 and 8 have a variance of 13, and the means 1, 2 and 3 one of 1.
    expected = {"reward": 4, "reward_stderr": (13 / 3) ** 0.5, "kl": 2, "kl_stderr": (1 / 3) ** 0.5}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)

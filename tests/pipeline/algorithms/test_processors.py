"""The lines of a round's pairs.jsonl."""

from pipeline.algorithms.processors import Reduction
from pipeline.rollouts.episodes import Rollout


def test_a_line_does_not_repeat_the_opening_marker_that_its_prompt_ends_in():
    samples = [Rollout(0, "Q<think>", f"<think>Hm</think>{n}", [0], [n], True, n) for n in (1, 2)]
    (reduction := Reduction()).add_pairs(samples, [(1, 0)])
    reduction.add_single(samples[0])
    pair, single = reduction.lines
    assert (pair["chosen"], pair["rejected"], single["completion"]) == ("Hm</think>2", "Hm</think>1", "Hm</think>1")

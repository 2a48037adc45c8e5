"""The lines of a round's pairs.jsonl."""

from pipeline.algorithms.processors import RoundExamples
from tests.episodes import episode


def test_a_line_does_not_repeat_the_opening_marker_that_its_prompt_ends_in():
    samples = [episode(f"<think>Hm</think>{n}", "Q<think>", ids=[n], reward=n) for n in (1, 2)]
    (made := RoundExamples()).add_pairs(samples, [(1, 0)])
    made.add_single(samples[0])
    pair, single = made.lines
    assert (pair["chosen"], pair["rejected"], single["completion"]) == ("Hm</think>2", "Hm</think>1", "Hm</think>1")

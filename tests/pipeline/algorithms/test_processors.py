"""The lines of a round's pairs.jsonl."""

from data.episodes import Trace
from data.layouts.turns import turn
from data.tokens.completion_text import Reasoning
from pipeline.algorithms.processors import RoundExamples
from tests.episodes import episode


def test_a_line_does_not_repeat_the_opening_marker_that_its_prompt_ends_in():
    samples = [episode(f"<think>Hm</think>{n}", "Q<think>", ids=[n], reward=n) for n in (1, 2)]
    (made := RoundExamples()).add_pairs(samples, [(1, 0)])
    made.add_single(samples[0])
    pair, single = made.lines
    assert (pair["chosen"], pair["rejected"], single["completion"]) == ("Hm</think>2", "Hm</think>1", "Hm</think>1")


def test_a_line_knows_the_models_own_marker_and_ends_with_an_agents_last_turn():
    made, messages = (
        RoundExamples(Reasoning("<hm>", "</hm>")),
        [turn(role, "a") for role in ("user", "assistant", "tool")],
    )
    made.add_single(episode("<hm>So</hm>1", "Q<hm>"))
    made.add_single(episode(trace=Trace("Q", messages, 1)))
    assert [line["completion"] for line in made.lines] == ["So</hm>1", messages[1:2]]

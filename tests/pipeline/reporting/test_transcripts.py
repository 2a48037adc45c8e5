"""The examples that a run prints when it ends."""

import pytest

from conf.schema import Config, Mode, Sampling
from data.episodes import Trace
from data.layouts.turns import turn
from pipeline.reporting.results import show_summary
from pipeline.reporting.transcripts import completion_to_show
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Summary
from tests.episodes import episode


def test_an_agents_completion_shows_its_calls_and_their_results():
    call = turn("assistant", "") | {"tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    trace = Trace("Q", [turn("user", "Q"), call, turn("tool", "2"), turn("assistant", "Two")], 1)
    assert completion_to_show(episode("Two", trace=trace)) == 'assistant: calls add({"a": 1})\ntool: 2\nassistant: Two'


@pytest.mark.parametrize(("mode", "temperature", "count"), [("grpo", 1.0, 2), ("grpo", 0.0, 0), ("dpo", 1.0, 0)])
def test_sampled_completions_are_headed_as_such(mode, temperature, count, tmp_path, capsys):
    config = Config(mode=Mode(mode), sampling=Sampling(temperature=temperature))
    show_summary(StoredRun(tmp_path, config, Summary(replies=[{"prompt": "Q", "reference": "a", "policy": "b"}])))
    assert capsys.readouterr().out.count("(one random sample):") == count

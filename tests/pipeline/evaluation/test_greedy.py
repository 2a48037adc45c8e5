from dataclasses import replace
from types import SimpleNamespace

import pytest

from data.examples import Example
from pipeline.evaluation.greedy import greedy_completions
from tests.episodes import turn_of
from tests.support import configure
from tests.tiny import TOKENIZER
from trainers.distributed.ranks import join_ranks
from trainers.models.roles import policy_files
from trainers.models.vocabulary import load_vocabulary
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.loaded import LoadedModel


@pytest.mark.parametrize(("typed", "length"), [((), 128), (("sampling.max_new_tokens",), 600)])
def test_shown_completions_are_short_unless_the_user_sets_the_limit(typed, length, monkeypatch):
    letter = TOKENIZER.encode("a", add_special_tokens=False)
    monkeypatch.setattr(
        SamplingEngine, "sample", lambda self, *_: [[turn_of(letter * self.settings.max_new_tokens, False, letter)]]
    )
    config = replace(
        configure("model=tiny", "sampling.max_new_tokens=600", "data.max_length=1000"), overridden=frozenset(typed)
    )
    policy = LoadedModel(config, policy_files(config), load_vocabulary(config), join_ranks())
    assert greedy_completions(SimpleNamespace(config=config), policy, [Example(letter, [])]) == [("a", "a" * length)]

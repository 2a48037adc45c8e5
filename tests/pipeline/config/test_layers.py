"""A stored run lies between the default presets and whatever a command gives."""

from dataclasses import replace
from operator import attrgetter

import pytest

from pipeline.config.layers import merge_stored_run
from tests.support import configure


def resumed(first, second):
    return merge_stored_run(replace(configure(*first.split()), auto=frozenset()), configure(*second.split()))


@pytest.mark.parametrize(
    ("first", "second", "key", "expected"),
    [
        ("mode=grpo train.save_every=7", "mode=grpo", "train.save_every", 7),
        ("mode=grpo", "seed=0", "mode.samples", 8),
        ("train.lr=0.5", "train.lr=auto", "train.lr", 0.5),
        ("train.batch_size=3", "train.batch_size=8", "train.batch_size", 8),
        ("train.batch_size=3", "experiment=dpo_paper", "train.batch_size", 64),
        ("mode.beta=0.3", "experiment=dpo_paper", "mode.beta", 0.1),
        ("run_dir=a", "seed=0", "run_dir", None),
        ("callbacks=[a.py:f]", "seed=0", "callbacks", ["a.py:f"]),
        ("callbacks=[a.py:f]", "callbacks=[]", "callbacks", []),
        ("callbacks=[a.py:f]", "callbacks=null", "callbacks", None),
    ],
)
def test_a_stored_value_beats_the_defaults_and_yields_to_what_is_given(first, second, key, expected):
    assert attrgetter(key)(resumed(first, second)) == expected


@pytest.mark.parametrize(
    ("second", "names"),
    [
        ("seed=0", ["shp"]),
        ("data=demo", ["demo"]),
        ("experiment=dpo_paper", ["hh"]),
        ("+data.sources.more.path=a", ["shp", "more"]),
    ],
)
def test_a_choice_of_presets_replaces_the_stored_sources_and_an_added_one_joins_them(second, names):
    assert list(resumed("data=shp", second).data.sources) == names


def test_a_source_that_is_chosen_again_keeps_its_stored_settings():
    assert resumed("data=hh data.sources.hh.subset=x", "data=hh").data.sources["hh"].subset == "x"

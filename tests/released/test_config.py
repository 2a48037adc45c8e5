"""The config keys and the presets of commit 3673f1c keep their names and their meaning."""

import json
from pathlib import Path

import pytest

from conf import schema
from pipeline.config.settings import settings
from tests.support import configure

RELEASED = json.loads((Path(__file__).with_name("v1") / "config.json").read_text())
CHANGED = {"train.gradient_checkpointing": "auto", "data.overlong": "auto", "data.max_dropped": 0.05}
CHANGED["sampling.batch_tokens"] = None


def test_every_key_keeps_its_default_and_its_choices():
    config = schema.Config(data=schema.Data({"NAME": schema.Source()}), reward=schema.Reward({"NAME": schema.Term()}))
    keys = {name: (value, item.metadata.get("choices", ())) for name, value, item in settings(config)}
    for name, released in RELEASED["keys"].items():
        default, choices = keys[name]
        assert default == CHANGED.get(name, released["default"]), name
        assert set(choices) >= set(released["choices"] or ()), name


@pytest.mark.parametrize("overrides", RELEASED["presets"])
def test_every_preset_sets_what_it_set(overrides):
    composed = {name: value for name, value, _ in settings(configure(*overrides.split()))}
    released = RELEASED["presets"][overrides]
    chosen = configure(*overrides.split()).auto  # a mode's rate now follows the model and the data
    assert composed.items() >= {name: value for name, value in released.items() if name not in chosen}.items()
    assert chosen.isdisjoint(released) or not overrides.startswith("experiment=") or "train.lr" not in chosen

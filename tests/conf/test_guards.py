"""Every config key has a test that fails when the key is ignored."""

import subprocess
import sys
from importlib import import_module

import pytest

from conf import schema
from pipeline.config.settings import settings
from tests.conf.guards import GUARDS, files_with
from tests.support import ROOT, environment


def test_every_key_of_the_schema_is_in_the_table_of_guards():
    config = schema.Config(
        stage={"NAME": 0},
        mode=schema.Mode(options={"NAME": 0.0}),
        data=schema.Data({"NAME": schema.Source()}, template_options={"NAME": 0}, processor_options={"NAME": 0}),
        reward=schema.Reward({"NAME": schema.Term()}),
    )
    assert {name for name, _, _ in settings(config)} == GUARDS.keys(), "See tests/conf/guards.yaml."


def test_every_guard_is_one_test_that_runs_everywhere():
    for key, guard in GUARDS.items():
        files = files_with(guard)
        assert len(files) == 1, f"{key}: {guard} is in {len(files)} files."
        name, _, case = guard.removesuffix("]").partition("[")
        marks = getattr(getattr(import_module(".".join(files[0].with_suffix("").parts)), name), "pytestmark", [])
        assert {mark.name for mark in marks}.isdisjoint({"skip", "skipif", "xfail", "hub", "slow"}), key
        assert not case or any(case in mark.args[1] for mark in marks if mark.name == "parametrize"), key


@pytest.mark.slow
def test_every_guard_fails_when_its_key_is_ignored():
    line = [sys.executable, "-m", "tests.conf.ignoring"]
    done = subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert f"{len(GUARDS)} of {len(GUARDS)} keys" in done.stdout

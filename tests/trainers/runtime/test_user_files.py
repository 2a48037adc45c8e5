"""A user's file is loaded once for a run, and finds the modules beside it."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import data
from trainers.runtime.plugins import import_function
from trainers.runtime.user_files import forget_files

COUNTER = "calls = []\ndef add(): calls.append(1)\ndef count(): return len(calls)\n"


@pytest.fixture
def load(tmp_path):
    """Writes files, by their names without .py, and gives a function that imports from them."""

    def write(**files):
        for name, code in files.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
            path.write_text(code)
        return lambda name: import_function(f"{tmp_path}/{name}", "reward.function")

    yield write
    forget_files()


def test_the_functions_of_a_file_share_its_state_until_the_next_run(load, tmp_path):
    named = load(counter=COUNTER, other="from counter import add")
    named("other.py:add")()
    named("counter.py:add")()
    assert named("counter.py:count")() == 2
    forget_files()
    assert str(tmp_path) not in sys.path
    named("other.py:add")()
    assert named("counter.py:count")() == 1


def test_a_process_pool_of_new_interpreters_finds_the_functions(load):
    named = load(pooled="def double(x): return 2 * x\ndef other(): pass")
    double, _ = named("pooled.py:double"), named("pooled.py:other")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(double, 4).result() == 8


def test_each_file_gets_the_modules_beside_it_whatever_else_has_their_names(load):
    code = "import data, marks\ndef score():\n    import late\n    return data.N, marks.N, late.N"
    files = {f"{folder}/{name}": f"N = {folder!r}" for folder in "ab" for name in ("data", "marks")}
    named = load(**files, **{"a/json": code, "b/json": code, "a/late": "N = 0"})
    assert [named(f"{folder}/json.py:score")() for folder in "ab"] == [("a", "a", 0), ("b", "b", 0)]
    assert sys.modules["data"] is data and hasattr(sys.modules["json"], "loads")


def test_what_a_file_sets_as_it_is_imported_does_not_last(load):
    before = Path.cwd()
    load(setter="import os, torch\nos.chdir('/')\ntorch.set_grad_enabled(False)\ndef f(): pass")("setter.py:f")
    assert (Path.cwd(), torch.is_grad_enabled()) == (before, True)

"""A user's file is loaded once for a run, and finds the modules beside it."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import data
from data.errors import UserError
from trainers.runtime.plugins import import_function
from trainers.runtime.user_files import unload_user_files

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
    unload_user_files()


def test_the_functions_of_a_file_share_its_state_until_the_next_run(load, tmp_path):
    named = load(counter=COUNTER, other="from counter import add")
    named("other.py:add")()
    named("counter.py:add")()
    assert named("counter.py:count")() == 2
    unload_user_files()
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


def test_a_folder_without_an_init_file_is_found_though_preftune_has_its_name(load):
    named = load(**{"data/gold": "X = 7", "mine": "from data.gold import X\ndef f(): return X"})
    assert named("mine.py:f")() == 7
    assert sys.modules["data"] is data and "data.gold" not in sys.modules


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n    from data import check",
        "from concurrent.futures import ProcessPoolExecutor\nfrom data import check\ndef f(): pass",
    ],
)
def test_a_name_of_preftunes_is_refused_where_it_would_be_looked_up_after_loading(load, code):
    with pytest.raises(UserError, match=r"mine\.py imports `data` .* Rename your `data`"):
        load(data="def check(): pass", mine=code)("mine.py:f")
    assert sys.modules["data"] is data
    load(my_data="def check(): pass", mine=code.replace("data", "my_data"))("mine.py:f")()


def test_what_a_file_sets_as_it_is_imported_does_not_last(load):
    before = Path.cwd()
    load(setter="import os, torch\nos.chdir('/')\ntorch.set_grad_enabled(False)\ndef f(): pass")("setter.py:f")
    assert (Path.cwd(), torch.is_grad_enabled()) == (before, True)

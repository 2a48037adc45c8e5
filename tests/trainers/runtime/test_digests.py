import os
import sys

import pytest

from trainers.runtime.digests import FUNCTION_PREFIX, function_digest
from trainers.runtime.plugins import import_function

CELL = """
import functools, re
import numpy as np
LIMIT, WORDS, PATTERN, WEIGHTS, split = 10, {"yes", "no"}, re.compile("a+"), np.array([0.25]), "unrelated"

@functools.cache
def helper(text, cut=20):
    return len(text.split()[:cut]) + 30 + (helper(text[1:]) if text else 0)

class Scorer:
    bonus = 40
    def __init__(self, scale):
        self.scale = scale
    def __call__(self, replies, shift):
        return [self.scale * helper(reply) + LIMIT + (reply in WORDS) - WEIGHTS[0] for reply in PATTERN.split(replies)]

def wrap(inner, last):
    return lambda replies: inner(replies) * last

reward = wrap(functools.partial(Scorer(50), shift=60), 70)
"""


def digest(cell, file="cell-1"):
    names = {"__name__": "__main__"}
    exec(compile(cell, file, "exec"), names)
    return function_digest(names["reward"])


def test_running_a_cell_again_elsewhere_or_changing_what_is_not_read_is_no_edit():
    assert digest(CELL) == digest("# a comment\n\n" + CELL.replace("unrelated", "other"), "cell-2")


@pytest.mark.parametrize("old", ["10", "20", "30", "40", "50", "60", "70", "25", "yes", "a+"])
def test_a_change_to_any_value_that_a_function_reaches_is_an_edit(old):
    assert digest(CELL.replace(old, "99")) != digest(CELL)


def test_a_changed_operation_is_an_edit():
    assert digest(CELL.replace("* last", "/ last")) != digest(CELL)


def test_a_file_is_read_anew_after_an_edit_that_keeps_its_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for value in (1, 2):
        (tmp_path / "mine.py").write_text(f"def score(): return {value}")
        os.utime(tmp_path / "mine.py", (0, 0))
        assert import_function(f"{tmp_path / 'mine.py'}:score", "reward.function")() == value


def test_an_edit_to_a_module_that_a_function_calls_into_is_an_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for factor in (2, 2, 30):
        (tmp_path / "my_scales.py").write_text(f"def scale(): return {factor}")
        digests.append(digest("import my_scales\ndef reward(): return [my_scales.scale() for _ in 'ab']"))
        del sys.modules["my_scales"]
    assert digests[0] == digests[1] != digests[2]
    assert digests[0].startswith(FUNCTION_PREFIX)


def test_a_value_that_is_set_on_the_users_module_counts(tmp_path, monkeypatch):
    (tmp_path / "my_limits.py").write_text("LIMIT = 1")
    monkeypatch.syspath_prepend(tmp_path)
    exec("import my_limits\ndef f(texts): return [len(text) < my_limits.LIMIT for text in texts]", cell := {})
    before = function_digest(cell["f"])
    sys.modules.pop("my_limits").LIMIT = 99
    assert function_digest(cell["f"]) != before

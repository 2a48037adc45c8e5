import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from data.errors import UserError
from data.tokens.completion_text import Reasoning
from tests.trainers.rewards.samples import make_episode
from trainers.rewards import equality
from trainers.rewards.answers import KnownAnswer
from trainers.rewards.equality import MathEquality


@pytest.mark.slow
def test_the_worker_takes_numbers_serves_a_thread_and_outlives_signals_and_endless_arithmetic(monkeypatch, caplog):
    monkeypatch.setattr(equality, "CPU_SECONDS", 1.0)
    term = KnownAnswer("gold", MathEquality(), Reasoning())
    cases = [("0.00001", 1e-5), ("It is 72.", 72.0), ("71", 72), ("0", 0), ("No", "No idea at all")]
    with ThreadPoolExecutor(1) as pool:
        values = pool.submit(term, [make_episode(text, gold=gold) for text, gold in cases]).result()
    assert values == [1, 1, 0, 1, 0]
    first = term.is_equal._worker
    os.kill(first.pid, signal.SIGTERM)
    assert (term([make_episode("3.0", gold=3)]), term.is_equal._worker) == ([1], first)
    assert term([make_episode(r"\boxed{9^{9^{9^{9}}}}", gold=3), make_episode("3.0", gold=3)]) == [0, 1]
    assert first.returncode == -signal.SIGPROF and "gets 0 if it takes over 1 s" in caplog.text
    second = term.is_equal._worker
    del term
    assert second.returncode is not None


def test_a_missing_library_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(equality, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install math-verify"):
        MathEquality()

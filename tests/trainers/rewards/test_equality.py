import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from data.errors import UserError
from tests.trainers.rewards.samples import reply
from trainers.rewards import equality
from trainers.rewards.equality import MathEquality, stated
from trainers.rewards.equality_worker import is_equal
from trainers.rewards.terms import Skipped

WORKED = "She sold 48/2 = <<48/2=24>>24 clips, so the answer is not 24, and $5 or $6 is no price.\n#### 72"


@pytest.mark.parametrize(
    ("text", "answer", "equal"),
    [
        ("48 and 24 make 72.", WORKED, True),
        ("It is 24", WORKED, False),
        ("It is 72", WORKED, True),
        ("The answer could be 3.\n#### 72", WORKED, True),
        ("#### Step 1\nAdd them up to get $72.", WORKED, True),
        ("In all, 1200 dollars", "Six boxes.\n#### 1,200", True),
        ("It falls to -3 degrees", "#### -3", True),
        ("It falls to 3 degrees", "#### -3", False),
        (r"So \boxed{0.5}, by step 3", r"\frac{1}{2}", True),
        (r"So $\frac{\sqrt{8}}{2}$", r"\sqrt{2}", True),
        (r"\boxed{2}", r"2\pi", False),
        (r"2\pi", "2", False),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
        (r"\boxed{1}", "xy + 1", False),
        ("5", r"Adding gives $\boxed{5}$ in 2 steps.", True),
        ("18", "18 dollars", True),
        ("$18", "18", True),
        ("A: 18", "18", True),
        ("Work.\n#### **18**", "18", True),
        ("Work.\n#### __18__ ####", "18", True),
        ("Work.\n#### 2*3*4", "24", True),
        ("Work.\n#### 18%", "18", True),
        ("Work.\n#### 18€", "18", True),
        ("It is 25%", "25%", True),
        ("It is 26%", "25%", False),
        (r"\boxed{25%}", "25%", True),
        (r"So \boxed{12.5\%}", r"12.5\%", True),
        (r"So \boxed{12.5\%}", r"13\%", False),
        (r"It is $18\%$.", "18", True),
        ("The answer is 18.\n\n#### Check\nAll good.", "18", True),
        ("#### 18\nQuestion: Tom has 3 apples", "18", True),
        (r"So \boxed{5}. Wait, no. It is \boxed{7}", "7", True),
        (r"So \boxed{5}. Wait, no. It is \boxed{7}", "5", False),
        (r"\boxed{1}, or rather \boxed {\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", True),
        ("", "0", False),
        ("Paris", "Paris", None),
        ("1", r"\frac{1}{", None),
    ],
)
def test_answers_are_compared_as_mathematics(text, answer, equal):
    assert is_equal(stated(text), stated(answer)) is equal


@pytest.mark.slow
def test_the_worker_takes_numbers_serves_a_thread_and_outlives_signals_and_endless_arithmetic(monkeypatch, caplog):
    monkeypatch.setattr(equality, "CPU_SECONDS", 1.0)
    term = MathEquality("gold")
    cases = [("0.00001", 1e-5), ("It is 72.", 72.0), ("71", 72), ("0", 0), ("No", "No idea at all")]
    with ThreadPoolExecutor(1) as pool:
        values = pool.submit(term, [reply(text, gold=gold) for text, gold in cases]).result()
    assert values == [1, 1, 0, 1, Skipped("the row's answer cannot be parsed")]
    first = term._worker
    os.kill(first.pid, signal.SIGTERM)
    assert (term([reply("3", gold=3)]), term._worker) == ([1], first)
    assert term([reply(r"\boxed{9^{9^{9^{9}}}}", gold=3), reply("3", gold=3)]) == [0, 1]
    assert first.returncode == -signal.SIGPROF and "gets 0 if it takes over 1 s" in caplog.text
    second = term._worker
    del term
    assert second.returncode is not None


def test_a_missing_library_or_answer_is_refused_with_the_remedy(monkeypatch):
    with pytest.raises(UserError, match="has no 'answer', only"):
        MathEquality("answer")([reply("3", gold=3)])
    monkeypatch.setattr(equality, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install math-verify"):
        MathEquality("answer")

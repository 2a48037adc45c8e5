import math
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from data.examples import Example, Response
from tests.data.samples import END, assistant, pair, user
from tests.data.waiting import held_until_announced
from trainers.distributed.ranks import join_ranks
from trainers.scoring import reference
from trainers.scoring.reference import score_reference, sequence_key


def test_completions_of_the_same_tokens_that_train_different_ones_each_have_their_own_score(run):
    turns, spelled = [assistant("a"), user("b"), assistant("c")], [assistant(f"a{END}<|user|>b{END}<|assistant|>c")]
    rows = [pair([user("Q")], chosen, [assistant("no")]) for chosen in (turns, spelled)]
    result = run("data.control_tokens=keep", "train.batch_size=2", rows=rows)
    assert result.curve() == pytest.approx([math.log(2)], abs=1e-5)


def test_a_job_whose_scores_are_cached_does_not_wait_for_the_lock(run, tmp_path):
    run()
    (lock,) = tmp_path.glob("cache/reference-v1/*/lock")
    with held_until_announced(lock) as waits:
        assert run().summary["reference"] == {"scored": 0, "cached": 32}
    assert not waits


def test_a_job_that_lacks_scores_says_what_it_waits_for_and_then_finds_the_others(run, tmp_path):
    run()
    (file,) = tmp_path.glob("cache/reference-v1/*/*.scores")
    aside = file.rename(tmp_path / "aside")
    with held_until_announced(file.with_name("lock"), lambda: aside.rename(file)) as waits:
        assert run().summary["reference"] == {"scored": 0, "cached": 32}
    assert len(waits) == 1
    assert "computing this reference's scores" in waits[0]


def test_of_a_large_cache_only_the_runs_own_scores_are_held(tmp_path):
    examples = [Example([1, at], [Response([2]), Response([3])]) for at in range(300)]
    ours = {sequence_key(e.prompt, r): float(at) for at, e in enumerate(examples) for r in e.responses}
    entries, random = list(ours.items()), np.random.default_rng(0)
    for start in range(0, 600, 30):
        reference._write(tmp_path, dict(entries[start : start + 30]) | {random.bytes(16): -1.0 for _ in range(4000)})
    executor = SimpleNamespace(ranks=join_ranks())
    tracemalloc.start()
    found = score_reference(executor, lambda: examples, tmp_path, lambda amount: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.scores == ours
    assert peak < sum(path.stat().st_size for path in tmp_path.iterdir())

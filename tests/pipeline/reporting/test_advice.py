"""Runs on fixed data that really go wrong, and the same runs with each set of keys that their diagnosis advises."""

import random

import pytest

from tests.pipeline.reporting.conftest import remedies
from tests.support import pair_rows, phrase, write_rows


def flipped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


@pytest.fixture
def noisy(tmp_path):
    """Held-out pairs of which a quarter are the wrong way round, so that a model can become too sure."""
    rows = [row if at % 4 else flipped(row) for at, row in enumerate(pair_rows(8))]
    return f"data.eval_path={write_rows(tmp_path / 'noisy.jsonl', rows)}"


def labelled(desirable, undesirable):
    rows = pair_rows(desirable + undesirable)
    return [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if at < desirable else "rejected"],
            "label": at < desirable,
        }
        for at, row in enumerate(rows)
    ]


@pytest.mark.parametrize("every", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_keeping_the_best_gives_a_model_better_than_the_first_and_the_last(every, follow, run, noisy):
    settings = (noisy, f"train.eval_every={every}", "train.max_steps=12", "train.batch_size=4", "mode.beta=0.3")
    wrong, fixed = follow("The held-out loss is rising", *settings, ends=False)
    best = fixed.folder / "best"
    measured = run("task=eval", noisy, "mode.beta=0.3", f"model.path={best}", "model.reference=tiny")
    losses = wrong.curve("eval/loss")
    assert measured.summary["eval"]["loss"] < min(losses[0], losses[-1]) - 0.03
    assert fixed.summary["steps"] < 12
    assert f"use {best}," in remedies(fixed)["The held-out loss is rising"]


@pytest.mark.slow
def test_a_run_that_never_beat_its_start_does_at_a_lower_rate(follow, noisy):
    settings = (
        noisy,
        "train.eval_every=4",
        "train.max_steps=12",
        "train.batch_size=4",
        "mode.beta=0.3",
        "train.lr=1e-2",
    )
    wrong, fixed = follow("The held-out loss is rising", *settings, ends=False)
    first, *later = wrong.curve("eval/loss")
    assert fixed.summary["best"]["value"] < first - 0.03 and first < min(later)


def test_a_higher_limit_keeps_the_completions_whole(follow):
    rows = [{"prompt": f"{at}?", "completion": "c" * 40} for at in range(8)]
    _, fixed = follow("Most completions are truncated", "mode=sft", "data.max_length=32", "data.chat=false", rows=rows)
    assert fixed.summary["data"]["train"]["cut_replies"] == 0


@pytest.mark.parametrize("weight", [1, 3])
def test_balancing_evens_the_classes_whatever_weights_were_set(weight, follow):
    settings = ("mode=kto", "mode.balance=false", f"mode.desirable_weight={weight}")
    _, fixed = follow("The KTO classes are unbalanced", *settings, rows=labelled(6, 2))
    assert fixed.summary["labels"] == {
        "desirable": 6,
        "undesirable": 2,
        "desirable_weight": 1,
        "undesirable_weight": 3,
    }


def test_desirable_examples_alone_train_as_sft(follow):
    settings = ("mode=kto", "data.chat=false", "train.max_steps=2")
    _, fixed = follow("The KTO classes are unbalanced", *settings, rows=labelled(8, 0))
    first, last = fixed.curve()
    assert fixed.summary["mode"] == "sft" and last < first


@pytest.fixture
def fluent(run):
    """A model that has learned both completions of every pair, and so has probability to lose."""
    rows = [
        {"prompt": row["prompt"], "completion": row[side]} for row in pair_rows(16) for side in ("chosen", "rejected")
    ]
    result = run("mode=sft", "data.chat=false", "train.lr=1e-2", "train.max_steps=60", rows=rows)
    return f"model.path={result.folder / 'model'}"


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rate"), [("dpo", 2e-3), ("kto", 3e-2)])
def test_the_chosen_completions_are_held_up(mode, rate, follow, fluent):
    rows = [row | {"rejected": row["chosen"][:-1] + "!"} for row in pair_rows(16)]
    settings = (
        f"mode={mode}",
        fluent,
        "data.chat=false",
        "train.max_steps=20",
        f"train.lr={rate}",
        "data.eval_fraction=0.2",
    )
    wrong, *fixed = follow("The chosen completions are falling with the rejected", *settings, rows=rows, ends=False)
    for result in fixed:
        assert result.summary["eval"]["logps/chosen"] > wrong.summary["eval"]["logps/chosen"]


def of_lengths(count, longer_wins, seed):
    """Pairs in which the completion that begins with Yes wins. It is the longer one in a share of them."""
    draw, rows = random.Random(seed), []
    for at in range(count):
        words = (draw.randint(6, 9), draw.randint(1, 2))[:: 1 if at < longer_wins * count else -1]
        chosen, rejected = (phrase(draw.randrange(99), length) for length in words)
        rows.append({"prompt": f"{seed} {at}?", "chosen": f" Yes {chosen}", "rejected": f" No {rejected}"})
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mode=dpo", "mode.loss=hinge", "mode=reward"])
def test_a_model_that_learned_length_learns_what_is_preferred(mode, follow, tmp_path):
    held_out = write_rows(tmp_path / "test.jsonl", of_lengths(40, 0.5, 1))
    fill = {"NAME": "more", "FILE": write_rows(tmp_path / "more.jsonl", of_lengths(64, 0, 2))}
    settings = (mode, f"data.eval_path={held_out}")
    wrong, fixed = follow("The model is learning length", *settings, rows=of_lengths(64, 1, 0), fill=fill)
    assert fixed.summary["by_length"]["shorter"]["accuracy"] > wrong.summary["by_length"]["shorter"]["accuracy"] + 0.4


@pytest.mark.slow
def test_ktos_estimate_of_the_kl_is_held_down(follow):
    settings = ("mode=kto", "data.chat=false", "train.max_steps=20", "train.lr=1e-3", "mode.balance=false")
    wrong, fixed = follow("The KL is running away", *settings, rows=labelled(12, 4))
    assert fixed.curve("train/kl")[-1] < wrong.curve("train/kl")[-1] / 2

"""What `task=eval` measures, and what it takes from a run."""

from pathlib import Path

import pytest

import preftune
from data.errors import UserError
from pipeline.evaluation.evaluator import Evaluator
from tests.support import Result, pair_rows, write_rows

ROWS = pair_rows(70)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "train.jsonl", ROWS[:30])
    write_rows(tmp_path / "test.jsonl", ROWS[30:])


def job(folder, *overrides):
    return preftune.train("cache_dir=cache", "train.show_replies=0", *overrides, run_dir=folder).summary


def trained(*overrides):
    return job("run", "model=tiny", "data.path=train.jsonl", "train.lr=1e-2", "train.max_steps=2", *overrides)


def evaluated(*overrides, folder="eval"):
    return job(folder, "task=eval", "model.path=run", *overrides)


def test_all_rows_of_a_named_file_are_measured_unless_a_share_is_given():
    usual = ("task=eval", "model=tiny", "data.path=test.jsonl")
    assert job("all", *usual)["data"]["eval"]["examples"] == 40
    assert 0 < job("some", *usual, "data.eval_fraction=0.3")["data"]["eval"]["examples"] < 25


def test_all_prompts_are_answered_with_a_reward(tmp_path):
    write_rows(tmp_path / "many.jsonl", [{"prompt": f"{at}?"} for at in range(260)])
    job("eval", "task=eval", "model=tiny", "data.eval_path=many.jsonl", "reward=brevity", "sampling.max_new_tokens=1")
    assert len(Result(tmp_path / "eval").lines("replies.jsonl")) == 260


@pytest.mark.parametrize(
    "settings",
    [
        "mode.beta=0.4 data.chat=false data.max_length=40",
        pytest.param("mode.loss=simpo", marks=pytest.mark.slow),
        "mode=sft",
        "mode=reward",
        "mode=kto mode.desirable_weight=3",
        pytest.param("model.lora.rank=2 model.quantization=int8", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_evaluation_of_a_run_repeats_its_metrics(settings):
    own = trained("data.eval_path=test.jsonl", *settings.split())
    assert own["eval"]["loss"] != pytest.approx(own["eval_before"]["loss"], rel=1e-3)
    assert evaluated("data.path=test.jsonl")["eval"] == pytest.approx(own["eval"], rel=1e-4, abs=1e-4)


def test_rows_that_the_run_trained_on_are_not_measured_and_a_given_key_wins():
    own = trained()
    assert 0 < own["data"]["eval"]["examples"] < 10
    for folder, data in (("named", ["data.path=./train.jsonl"]), ("unnamed", [])):
        assert evaluated(*data, folder=folder)["eval"] == pytest.approx(own["eval"], rel=1e-4, abs=1e-4)
    doubled = evaluated("mode.beta=0.2")["eval"]
    assert doubled["rewards/margins"] == pytest.approx(2 * own["eval"]["rewards/margins"], rel=1e-3)
    assert evaluated("mode.beta=0.2")["eval"] == doubled  # it is finished


@pytest.mark.slow
def test_the_runs_rows_are_known_by_their_place_and_content_from_any_folder(tmp_path, monkeypatch):
    own = trained()["data"]["eval"]["examples"]
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    write_rows(Path("train.jsonl"), ROWS[30:])
    write_rows(Path("copy.jsonl"), ROWS[:30])
    cases = {"data.path=train.jsonl": 40, "data.path=../train.jsonl": own, "data.path=copy.jsonl": own, "seed=0": own}
    for at, (data, count) in enumerate(cases.items()):
        assert job(f"eval-{at}", "task=eval", "model.path=../run", data)["data"]["eval"]["examples"] == count, data


def test_other_rows_are_read_by_the_runs_columns_where_they_have_them(tmp_path):
    own = trained("data.columns.chosen=rejected", "data.columns.rejected=chosen", "data.eval_path=test.jsonl")
    assert evaluated("data.path=test.jsonl")["eval"] == pytest.approx(own["eval"], rel=1e-4, abs=1e-4)


def test_a_run_that_held_nothing_out_needs_other_rows():
    trained("data.eval_fraction=0")
    with pytest.raises(UserError, match=r"held no rows out.*data\.eval_path"):
        evaluated()
    assert evaluated("data.eval_path=train.jsonl")["data"]["eval"]["examples"] == 30


def test_a_starting_model_that_is_gone_is_not_looked_for_on_the_hub(tmp_path):
    job("first", "model=tiny", "data.path=train.jsonl", "train.max_steps=1")
    trained("model.path=first/model")
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="first/model, which is not here"):
        evaluated()
    assert evaluated("model.reference=moved")["eval"]["rewards/margins"] != 0


def test_an_online_run_is_measured_by_its_reward_against_its_start():
    own = trained("mode=grpo", "reward=brevity", "mode.samples=2", "sampling.max_new_tokens=6")
    again = evaluated()
    assert again["mode"] == "grpo" and again["eval"]["kl"] != 0 and again["eval"]["length"] <= 6
    assert again["eval"]["reference_reward"] == pytest.approx(own["eval"]["reference_reward"])


def test_a_reward_beside_benchmarks_is_measured_on_the_runs_rows(monkeypatch):
    monkeypatch.setattr("pipeline.tasks.evaluation.BenchmarkEvaluator", Evaluator)
    held_out = trained()["data"]["eval"]["examples"]
    sources = evaluated("benchmarks=[any]", "reward=brevity", "sampling.max_new_tokens=2")["data"]["eval"]["sources"]
    assert {name: source["examples"] for name, source in sources.items()} == {"local": held_out}


@pytest.mark.slow
def test_rows_that_the_run_trained_on_are_not_called_held_out(capsys):
    quick = ("cache_dir=cache", "train.show_replies=0")
    preftune.train("model=tiny", "train.max_steps=1", *quick, data=ROWS[:8], run_dir="run")
    for keyword, rows, is_seen in (
        ("data", ROWS[:8], True),
        ("eval_data", ROWS[:8], True),
        ("data", ROWS[8:12], False),
    ):
        capsys.readouterr()
        summary = preftune.evaluate("model.path=run", *quick, **{keyword: rows}).summary
        assert ("trained on these rows" in str(summary.get("warnings"))) == is_seen
        assert ("Held out" not in capsys.readouterr().out) == is_seen

import html
from pathlib import Path

import pytest

from conf.schema import Config, Mode
from pipeline.reporting.report import report_page
from pipeline.reporting.results import benchmarks_table, results_of, show_summary
from pipeline.reporting.verdict import verdict
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import AccuracyCount, Benchmark, Best, DataSummary, Likelier, SplitSummary, Summary
from tests.support import pair_rows


def said(before, after, mode=None, **facts):
    summary = Summary(status="finished", eval_before=before, eval=after, **facts)
    return verdict(StoredRun(Path("run"), Config(mode=mode or Mode()), summary))


def of_pairs(accuracy, chosen, rejected, pairs=20, loss=0.5, best=None, **mode):
    """Chosen completions of 10 tokens, which cost 40 nats before training."""
    before = {"loss": 0.69, "rewards/accuracies": 0.5, "logps/chosen": -40.0, "logps/rejected": -30.0}
    after = {"loss": loss, "rewards/accuracies": accuracy, "logps/chosen": chosen, "logps/rejected": rejected}
    counts = {"rewards/accuracies": AccuracyCount(pairs, "pairs", pairs, pairs)}
    kept = None if best is None else Best(best, "eval/loss", 0.69, before)
    return said(before, after, Mode(**mode), accuracy_counts=counts, chosen_tokens=10, best=kept)


def test_a_perfect_accuracy_is_no_success_if_the_model_has_barely_moved():
    text = of_pairs(1.0, -39.9, -30.2)
    assert text.startswith("The model barely moved") and "0.2 nats" in text and "train.lr=4e-05" in text


def test_an_accuracy_counts_only_beyond_its_interval():
    assert of_pairs(0.8, -12, -40).startswith("The model improved:")
    assert "0.58 to 0.92" in of_pairs(0.8, -12, -40)
    assert of_pairs(0.8, -12, -40, pairs=5).startswith("It is not clear")
    assert of_pairs(0.2, -12, -20).startswith("The model got worse")


def test_a_run_that_diverged_is_told_to_slow_down_even_if_it_keeps_its_first_weights():
    text = of_pairs(0.5, -400, -500, loss=2.1, best=0)
    assert text.startswith("The model did not improve") and "train.lr=2.5e-06" in text


def test_rewards_that_never_differ_get_no_advice_on_the_rate(run):
    settings = ("mode=grpo", "reward=exact", "mode.samples=2", "sampling.max_new_tokens=2", "data.eval_fraction=0.3")
    result = run(*settings, rows=[{"prompt": f"{at}?", "answer": "seven"} for at in range(12)])
    assert verdict(StoredRun.read(result.folder)).endswith(
        "hardly ever differ, which no learning rate can make up for."
    )


def test_chosen_completions_that_stay_far_from_the_models_own_get_the_advice_of_an_sft_term():
    assert "3.8 nats per token" in of_pairs(1.0, -38, -80) and "mode.sft_weight=1" in of_pairs(1.0, -38, -80)
    assert "sft_weight" not in of_pairs(1.0, -14, -80) + of_pairs(1.0, -38, -80, sft_weight=1.0)


@pytest.mark.parametrize(
    ("loss", "likelier", "opening"),
    [
        (1.0, 19, "The model improved"),
        (1.9, 12, "It is not clear"),
        (1.995, 20, "The model barely moved"),
        (2.2, 9, "The model did not improve"),
        (3.0, 1, "The model got worse"),
    ],
)
def test_sft_is_judged_by_its_loss_and_by_how_many_examples_became_likelier(loss, likelier, opening):
    assert said({"loss": 2.0}, {"loss": loss}, Mode("sft"), likelier=Likelier(likelier, 20, [])).startswith(opening)


@pytest.mark.parametrize(
    ("reward", "kl", "opening"),
    [
        (0.7, 3.0, "The model improved"),
        (0.55, 3.0, "It is not clear"),
        (0.55, 0.01, "The model barely moved"),
        (0.3, 3.0, "The model got worse"),
    ],
)
def test_a_reward_is_judged_against_its_standard_errors(reward, kl, opening):
    before, after = {"reward": 0.5, "reward_stderr": 0.03}, {"reward": reward, "reward_stderr": 0.04, "kl": kl}
    text = said(before, after, Mode("grpo"))
    assert text.startswith(opening) and ("± 0.098" in text or kl < 1)


def test_without_held_out_rows_it_says_that_it_cannot_tell():
    assert said({}, {}).startswith("Nothing was held out")


@pytest.mark.parametrize(
    ("settings", "opening"),
    [
        ("train.lr=1e-7", "The model barely moved"),
        ("mode=sft", "The model improved"),
        ("mode=kto", "The model improved"),
    ],
)
def test_a_run_ends_with_its_verdict_which_the_report_repeats(run, capsys, settings, opening):
    result = run("data.eval_fraction=0.3", "train.epochs=3", settings, rows=pair_rows(40))
    show_summary(stored := StoredRun.read(result.folder))
    assert verdict(stored).startswith(opening)
    assert " ".join(capsys.readouterr().out.split()).endswith(verdict(stored))
    assert verdict(stored) in html.unescape(report_page(result.folder))


@pytest.mark.parametrize(("best", "heading", "credited"), [(2, "last step", None), (4, "after", 0.2)])
def test_the_last_steps_benchmarks_are_not_credited_to_earlier_weights(best, heading, credited):
    summary = Summary(status="finished", steps=4, best=Best(best, "eval/loss", 1.0, {"loss": 1.0}))
    summary.benchmarks_before, summary.benchmarks = ({"quiz/acc": Benchmark(v, 0.01, True)} for v in (0.8, 0.2))
    stored = StoredRun(Path("run"), Config(), summary, [{"step": 4, "eval/loss": 1.0, "eval/quiz/acc": 0.2}])
    assert results_of(stored).get("eval/quiz/acc") == credited and heading in benchmarks_table(summary).header
    assert ("not the weights in best/" in verdict(stored)) == (credited is None)


@pytest.mark.parametrize(("examples", "loss", "advises"), [(32, 1.8, True), (32, 0.1, False), (5000, 1.8, False)])
def test_a_small_file_that_is_not_learned_by_heart_gets_the_settings_for_that(examples, loss, advises):
    facts = {"eval_before": {"loss": 3.0}, "eval": {"loss": 2.0}, "data": DataSummary(SplitSummary(examples=examples))}
    lines = [{"step": 1, "train/loss": loss}]
    text = verdict(StoredRun(Path("run"), Config(mode=Mode("sft")), Summary(status="finished", **facts), lines))
    assert ("data.eval_fraction=0 train.epochs=10 train.lr=3e-05" in text) == advises

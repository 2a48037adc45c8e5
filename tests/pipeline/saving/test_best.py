"""`train.keep_best` and `train.patience`, against runs that are cut at the best step."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from data.errors import UserError
from pipeline.reporting.results import result_metric
from pipeline.runs.stored import StoredRun
from tests.pipeline.setup.test_fork import ONLINE
from tests.support import Result, configure, launch, pair_rows, write_rows


@pytest.fixture
def overfit(tmp_path):
    """Settings under which the held-out loss falls and then rises, as two of its eight pairs are the other way."""
    rows = pair_rows(8)
    rows[::4] = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[::4]]
    held_out = write_rows(tmp_path / "held-out.jsonl", rows)
    return (
        f"data.eval_path={held_out}",
        "train.schedule=constant",
        "train.batch_size=4",
        "train.eval_every=1",
        "train.max_steps=12",
    )


def best_weights(result):
    return load_file(result.folder / "best" / "model.safetensors")


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_the_best_weights_are_those_of_the_step_with_the_lowest_loss(run, overfit):
    result = run(*overfit, "train.keep_best=true", "train.save_every=2", "train.keep_checkpoints=1")
    losses, best = result.curve("eval/loss"), result.summary["best"]
    assert 0 < best["step"] == losses.index(min(losses)) < 9 and len(losses) == 13
    assert_same(best_weights(result), run(*overfit, f"train.max_steps={best['step']}").weights())
    assert_same(result.weights(), run(*overfit).weights())
    assert result_metric(StoredRun.read(result.folder), None) == best["value"] == min(losses)
    assert not (result.folder / "best-checkpoint").exists()


def test_keeping_the_best_evaluates_on_the_way_unless_told_not_to(run, overfit):
    settings = (overfit[0], "train.keep_best=true", "train.max_steps=3")
    assert [len(run(*settings, *more).curve("eval/loss")) for more in ([], ["train.eval_every=0"])] == [4, 2]


def test_patience_ends_the_run_so_many_evaluations_after_the_best(run, overfit):
    result = run(*overfit, "train.patience=2", "model.lora.rank=2", "train.lr=3e-2")
    step = result.summary["best"]["step"]
    assert 0 < step == result.summary["steps"] - 2 < 10 and "train.patience=2" in result.summary["ended_early"]
    cut = run(*overfit, "model.lora.rank=2", "train.lr=3e-2", f"train.max_steps={step}")
    assert_same(best_weights(result), cut.weights())
    adapters = (folder / "adapter" / "adapter_model.safetensors" for folder in (result.folder / "best", cut.folder))
    assert_same(*map(load_file, adapters))


def test_the_best_is_the_highest_or_the_lowest_as_the_user_says(run, overfit):
    settings = (*overfit, "train.keep_best=true", "train.max_steps=3", "metric=eval/rewards/margins")
    highest, lowest = run(*settings), run(*settings, "metric_best=lowest")
    margins = highest.curve("eval/rewards/margins")
    assert [result.summary["best"]["value"] for result in (highest, lowest)] == [max(margins), min(margins)]
    assert lowest.summary["best"]["step"] == 0 and "No step improved" in lowest.summary["warnings"][0]


@pytest.mark.parametrize(
    ("after_best", "number", "save_every"),
    [(1, signal.SIGTERM, 0), (2, None, 1), pytest.param(2, None, 0, marks=pytest.mark.slow), (3, None, "before")],
)
@pytest.mark.slow
def test_a_restart_ends_at_the_same_step_with_the_same_best(run, stop_at, overfit, after_best, number, save_every):
    settings = (*overfit, "train.patience=3")
    whole = run(*settings)
    step = whole.summary["best"]["step"]
    stop_at(
        step + after_best,
        *settings,
        f"train.save_every={1 if save_every else 0}",
        "train.keep_checkpoints=9",
        number=number,
    )
    for later in range(step, step + after_best) if save_every == "before" else ():  # the kept best is then ahead
        shutil.rmtree(whole.folder.with_name("stopped") / "checkpoints" / f"step-{later}")
    again = run(*settings, folder="stopped")
    assert again.lines() == whole.lines() and again.summary["best"] == whole.summary["best"]
    assert_same(best_weights(again), best_weights(whole))


def test_the_best_of_an_attempt_that_is_given_up_is_archived_with_it(run, stop_at, overfit):
    (kept,) = (stop_at(3, *overfit, "train.keep_best=true").folder / "best-checkpoint").iterdir()
    again = run(*overfit, "train.keep_best=true", "train.max_steps=1", folder="stopped")
    assert (again.folder / "attempts" / "1" / "best-checkpoint" / kept.name / "manifest.json").exists()


def test_a_restart_may_not_choose_by_other_rules(run, stop_at, overfit):
    stop_at(2, *overfit, "train.patience=3", number=signal.SIGTERM)
    for change in ("train.eval_every=2", "metric=eval/rewards/margins"):
        with pytest.raises(UserError, match=f"{change.partition('=')[0]} was"):
            run(*overfit, "train.patience=3", change, folder="stopped")


@pytest.mark.parametrize(
    ("settings", "length"),
    [(("mode=grpo", "train.eval_every=1"), "train.max_steps"), (("mode=iterative", "mode.prompts=8"), "mode.rounds")],
)
def test_online_modes_keep_the_highest_held_out_reward(run, overfit, settings, length):
    settings = (*settings, *ONLINE, overfit[0], "train.schedule=constant", "train.lr=1e-2")
    result = run(*settings, f"{length}=9", "train.patience=2")
    rewards, step = result.curve("eval/reward"), result.summary["best"]["step"]
    assert step == rewards.index(max(rewards)) == len(rewards) - 3 and result.summary["ended_early"]
    cut = run(*settings, f"{length}={step}") if step else run("train.lr=0")
    assert_same(best_weights(result), cut.weights())


def test_keeping_the_best_of_nothing_is_refused(run, overfit, tmp_path):
    with pytest.raises(UserError, match=r"Set train\.eval_every"):
        configure("train.patience=2", "train.eval_every=0")
    with pytest.raises(UserError, match="needs a held-out metric"):
        configure("train.keep_best=true", "metric=train/loss")
    cases = {
        "there are none": [],
        "Choose from: eval/loss": [*overfit, "metric=eval/reward"],
        "metric_best=lowest": [*overfit, "metric=eval/logps/rejected"],
    }
    for said, overrides in cases.items():
        with pytest.raises(UserError, match=said):
            run("train.keep_best=true", *overrides)
    (tmp_path / "mine" / "best").mkdir(parents=True)
    with pytest.raises(UserError, match="holds a best that is not this run's"):
        run(*overfit, "train.keep_best=true", folder="mine")


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_two_ranks_stop_together_and_keep_the_best_of_one(run, overfit, pairs, tmp_path, parallel):
    settings = (*overfit, "train.patience=2", "train.eps=1e-4")
    alone = run(*settings)
    data = ("model=tiny", "data=local", f"data.path={pairs}", "train.lr=1e-3", "train.show_replies=0")
    launch(tmp_path, *data, *settings, f"parallel={parallel}", "run_dir=two", ranks=2)
    two = Result(tmp_path / "two")
    assert two.summary["steps"] == alone.summary["steps"] < 12
    torch.testing.assert_close(best_weights(two), best_weights(alone), rtol=0, atol=2e-5)

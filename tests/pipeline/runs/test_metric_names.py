"""A `metric` that the run will not have is refused before it trains."""

import pytest

from data.errors import UserError
from pipeline.runs.metric_names import builtin_metrics
from pipeline.runs.stored import StoredRun, read_lines
from tests.pipeline.config.test_stage_configs import perform_quickly
from tests.pipeline.setup.test_fork import ONLINE
from tests.support import configure

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        ["mode=kto"],
        ["mode=grpo", "mode.beta=0.1", *ONLINE],
        *(pytest.param([f"mode={mode}"], marks=SLOW) for mode in ("sft", "dpo", "reward")),
        pytest.param(["mode=iterative", "mode.rounds=1", "mode.prompts=8", *ONLINE], marks=SLOW),
        pytest.param(["mode=iterative", "mode.rounds=1", "mode.processor=rs", *ONLINE], marks=SLOW),
    ],
)
def test_every_metric_that_a_run_logs_is_known_beforehand(run, pairs, settings):
    stored = StoredRun.read(run(*settings, "train.max_steps=1", f"data.eval_path={pairs}").folder)
    logged = {name for line in stored.lines for name in line} - {"step"}
    assert len(logged) > 5 and logged <= set(builtin_metrics(stored.config))


def test_each_source_of_a_mix_has_its_builtin_metrics():
    assert "eval/shp/rewards/accuracies" in builtin_metrics(configure("data=[hh,shp]"))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("metric=loss", "Did you mean eval/loss"),
        ("metric=train/los", "Did you mean train/loss"),
        ("mode=sft metric=eval/rewards/accuracies", "Choose from: eval/loss, eval/logps/chosen"),
        ("metric=eval/loss", "held-out examples, and there are none"),
    ],
)
def test_a_metric_that_cannot_come_is_refused_before_the_run_starts(run, tmp_path, settings, said):
    with pytest.raises(UserError, match=said):
        run(*settings.split())
    assert not list(tmp_path.glob("*/summary.json"))


def test_the_last_stages_metric_is_refused_before_the_first_stage_trains(tmp_path):
    with pytest.raises(UserError, match=r"no metric=eval/nope"):
        perform_quickly("stages=[sft,dpo]", "model=tiny", "metric=eval/nope", f"run_dir={tmp_path / 'root'}")
    assert not list(tmp_path.rglob("summary.json"))


def test_a_reward_function_may_log_the_metric_and_is_found_out_if_it_does_not(run, pairs, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(prompts, replies, log_metric):\n    log_metric('tidy', 1.0)\n    return [1.0] * len(replies)\n"
    )
    settings = ["mode=grpo", "reward=function", f"reward.function={tmp_path / 'mine.py'}:score", "mode.samples=2"]
    settings += ["sampling.max_new_tokens=2", "train.max_steps=1", f"data.eval_path={pairs}", "sampling.eval_prompts=2"]
    assert run(*settings, "metric=train/tidy").curve("train/tidy") == [1.0]
    for part in ("eval", "train"):
        with pytest.raises(UserError, match=f"Did you mean {part}/tidy"):
            run(*settings, f"metric={part}/tidyy", folder=part)
        assert all(line["step"] == 0 for line in read_lines(tmp_path / part / "metrics.jsonl"))

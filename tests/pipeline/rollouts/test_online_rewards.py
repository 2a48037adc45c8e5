"""Rewards under `mode=grpo`: one that does not always apply, one that fails, and a judge that dies."""

import asyncio
from collections import Counter
from statistics import fmean

import pytest

from data.errors import ServerLost, UserError
from tests.pipeline.runs.test_restarts import assert_identical, saved_steps
from tests.support import Result, launch, write_rows
from tests.trainers.rewards.stand_in import by_marks, error, mark, serving

GRPO = ("mode=grpo", "mode.samples=4", "train.batch_size=3", "train.max_steps=3", "sampling.max_new_tokens=5")
ROWS = [{"prompt": [{"role": "user", "content": f"Task {at}"}], "graded": count} for at, count in enumerate((0, 1, 3))]
FAILING = {"at": None}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def function(name):
    return "reward=function", f"reward.function={__name__}:{name}"


async def first_few(completions, completion_ids, graded, trainer_state, log_metric, log_extra, **kwargs):
    """Applies to as many of a row's four samples as its column says."""
    await asyncio.sleep(0)
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_metric("passes", trainer_state.epoch)
    log_extra("ids", completion_ids)
    marks = [mark(completion[0]["content"]) for completion in completions]
    return [marks[at] if at % 4 < count else None for at, count in enumerate(graded)]


def filled_in(prompts, replies, graded):
    """`first_few`, with each None replaced by its group's mean, which has no advantage."""
    rewards = []
    for start in range(0, len(replies), 4):
        own = [mark(reply) for reply in replies[start : start + graded[start]]]
        rewards += own + [fmean(own or [0])] * (4 - len(own))
    return rewards


def fragile(completions, trainer_state, **kwargs):
    return [1 / (trainer_state.global_step != FAILING["at"]) * mark(text) for text in completions]


def assert_same_run(ours, theirs):
    assert_identical(ours, theirs)
    assert ours.lines("samples.jsonl") == theirs.lines("samples.jsonl")
    assert ours.summary["rewards"] == theirs.summary["rewards"]


def test_an_async_reward_of_trls_form_that_answers_none_leaves_those_samples_out(run):
    settings = (*GRPO, "mode.scale_advantages=false")
    result, filled = (run(*settings, *function(name), rows=ROWS) for name in ("first_few", "filled_in"))
    samples = result.lines("samples.jsonl")
    for at, sample in enumerate(samples):
        applies = at % 4 < ROWS[sample["index"]]["graded"]
        assert sample["reward"] == (mark(sample["reply"]) if applies else None)
        assert sample["extra"] == {"ids": sample["reply_ids"]}
    assert result.summary["rewards"] == {"function": {"scored": 12, "skipped": {"returned None": 24}}}
    scored = [[s["reward"] for s in samples if s["step"] == step and s["reward"] is not None] for step in (1, 2, 3)]
    assert result.curve("train/reward") == list(map(fmean, scored))
    assert (result.curve("train/progress"), result.curve("train/passes")) == ([0, 1 / 3, 2 / 3], [0, 1, 2])
    assert min(result.curve("train/grad_norm")) > 0
    assert result.curve("train/grad_norm") == pytest.approx(filled.curve("train/grad_norm"), rel=1e-5)


def test_a_reward_that_fails_leaves_a_checkpoint_from_which_the_mended_one_goes_on(run, tmp_path, monkeypatch):
    settings = (*GRPO, *function("fragile"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="raised ZeroDivisionError") as raised:
        patch.setitem(FAILING, "at", 2)
        run(*settings, folder="failed")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert saved_steps(Result(tmp_path / "failed")) == ["step-2"]
    assert_same_run(run(*settings, folder="failed"), run(*settings))


def dying(server, verdicts):
    """Makes the server give that many verdicts and no more. Returns the cases that get one, as they come."""
    paid, left = [], [None] * verdicts

    def answer(case):
        try:
            left.pop()
        except IndexError:
            return error(503, "Gone.")
        paid.append(str(case))
        return by_marks(case)

    server.answer = answer
    return paid


# The check takes 1 verdict, the reference's replies 2, each step 12 and each later evaluation 2.
@pytest.mark.parametrize(
    ("verdicts", "saved"),
    [
        pytest.param(1 + 2 + 12 + 5, 1, id="in a step"),
        pytest.param(1 + 2 + 24 + 1, 2, id="in an evaluation", marks=pytest.mark.slow),
    ],
)
def test_a_judge_that_dies_leaves_a_checkpoint_and_the_restart_pays_for_no_verdict_twice(
    verdicts, saved, run, server, tmp_path
):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": f"Test {at}"} for at in range(2)])
    settings = (*GRPO, *server.settings(), f"data.eval_path={held_out}", "train.eval_every=2", "train.lr=0.03")
    settings += ("reward.concurrency=2",)
    before = dying(server, verdicts)
    with pytest.raises(ServerLost, match="keeps failing"):
        run(*settings, folder="halted")
    assert saved_steps(Result(tmp_path / "halted")) == [f"step-{saved}"]
    after = dying(server, 99)
    resumed = run(*settings, folder="halted")
    at_once = dying(server, 99)
    assert_same_run(resumed, run(*settings, f"cache_dir={tmp_path / 'empty'}"))
    assert Counter(before + after) == Counter(set(at_once)) and len(before) == verdicts


@pytest.mark.slow
def test_two_ranks_save_when_one_loses_the_judge_and_pay_for_no_verdict_twice(server, tmp_path, pairs):
    line = ("model=tiny", "data=local", f"data.path={pairs}", "data.eval_fraction=0", *GRPO, *server.settings())
    before = dying(server, 1 + 12 + 11)  # one question of the second step fails
    failed = launch(tmp_path, *line, "run_dir=two", ranks=2, check=False)
    assert failed.returncode and "keeps failing" in failed.stderr
    assert saved_steps(Result(tmp_path / "two")) == ["step-1"]
    after = dying(server, 99)
    launch(tmp_path, *line, "run_dir=two", ranks=2)
    samples = Result(tmp_path / "two").lines("samples.jsonl")
    assert [sample["reward"] for sample in samples] == [mark(sample["reply"]) / 10 for sample in samples]
    assert len(before + after) == len(set(before + after)) == 1 + len(samples) == 37


def test_a_judge_that_moves_keeps_the_runs_verdicts_and_shares_none_with_other_runs(run, server, monkeypatch):
    """At its new address it gives no verdicts, of which the summary warns once."""
    settings = (*GRPO, "train.max_steps=1", *server.settings(), "reward.concurrency=1")
    before = dying(server, 1 + 5)
    with pytest.raises(ServerLost, match="keeps failing"):
        run(*settings, folder="moved")
    with serving(monkeypatch) as other:
        other.answer = lambda case: "Hm."
        summary = run(*settings, f"reward.url={other.url}", folder="moved").summary
        assert len(other.cases) == 7 and set(map(str, other.cases)).isdisjoint(before)
    assert summary["judges"] == {"judge": [server.url, other.url]}
    assert summary["rewards"] == {"judge": {"scored": 5, "skipped": {"unreadable verdict": 7}}}
    assert sum("ending in 'Hm.'" in warning for warning in summary["warnings"]) == 1
    after = dying(server, 99)
    run(*settings)
    assert sorted(after) == sorted(map(str, other.cases))


def by_solution(prompts, completions, **kwargs):
    return [
        float(isinstance(c, list) and gold is None) for c, gold in zip(completions, kwargs["solution"], strict=True)
    ]


def test_an_evaluation_for_grpo_makes_trls_call_with_the_columns_of_rows_that_it_does_not_sample(run, tmp_path, caplog):
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    rows[0] = {"prompt": [{"role": "user", "content": "Task", "mood": "calm"}], "solution": "1"}
    held_out = (f"data.eval_path={write_rows(tmp_path / 'held_out.jsonl', rows)}", "sampling.eval_prompts=1")
    result = run("task=eval", "mode=grpo", *function("by_solution"), *held_out, "sampling.max_new_tokens=2")
    assert result.summary["eval"]["reward"] == 1
    assert "columns that are not read: ['prompt[].mood']" in caplog.text


def test_a_reply_that_the_judge_fails_on_has_no_reward_unless_the_judge_has_no_weight(run, server):
    server.answer = lambda case: error(400, "Too long.") if "Task 1" in str(case["prompt"]) else by_marks(case)
    settings = (*GRPO, "train.max_steps=1", *server.settings(), "reward=[judge,brevity]")
    for weight in (1, 0):
        samples = run(*settings, f"reward.terms.judge.weight={weight}", rows=ROWS).lines("samples.jsonl")
        assert all((sample["reward"] is None) == (weight == sample["index"] == 1) for sample in samples)

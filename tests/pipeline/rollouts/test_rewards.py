"""Rewards in whole runs: samples without one, math, and a judge."""

import signal
from statistics import fmean

import pyarrow as pa
import pytest
from pyarrow import parquet

from data.errors import ServerLost, UserError
from pipeline.evaluation.metrics import comparison_metrics, sample_metrics, wilson_interval
from tests.episodes import episode, turn_of
from tests.support import Result, launch, pair_rows, write_rows
from tests.trainers.rewards.stand_in import by_marks, error, mark, serving
from trainers.models.tiny import tiny_tokenizer
from trainers.sampling.engine import SamplingEngine

SMALL = ("mode=iterative", "mode.rounds=1", "mode.prompts=4", "sampling.max_new_tokens=6", "train.batch_size=2")
ROWS = [{"prompt": f"Task {at}:", "graded": at} for at in range(4)]


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def function(name, term="mine"):
    return f"+reward.terms.{term}.function={__name__}:{name}"


def first_few(completions, graded, trainer_state, log_metric, log_extra, **kwargs):
    """Applies to as many of a row's four samples as its column says."""
    log_metric("step", trainer_state.global_step)
    log_extra("place", [at % 4 for at in range(len(completions))])
    return [at if at % 4 < count else None for at, count in enumerate(graded)]


def never(prompts, replies):
    return [None] * len(replies)


@pytest.mark.parametrize(
    ("processor", "examples", "dropped"),
    [("iter_dpo", 2, {"no reward": 1, "only one reward": 1}), ("csft", 6, {"no reward": 1})],
)
def test_samples_without_a_reward_are_counted_and_not_trained(run, caplog, processor, examples, dropped):
    settings = (f"mode.processor={processor}", "mode.mastered=-1")
    result = run(*SMALL, function("first_few"), function("never", "idle"), *settings, rows=ROWS)
    summary, samples = result.summary, result.lines("rounds/1/samples.jsonl")
    scored = [sample["reward"] for sample in samples if sample["extra"]["place"] < sample["index"]]
    assert [sample["terms"] for sample in samples if sample["reward"] is None] == [{}] * 10
    entry = summary["rounds"][1]
    assert (entry["examples"], entry["dropped"], entry["reward"]) == (examples, dropped, fmean(scored))
    assert (entry["mastered"], entry["notes"]) == (0, {"samples without a reward": 10})
    assert summary["rewards"] == {
        "mine": {"scored": 6, "skipped": {"returned None": 10}},
        "idle": {"scored": 0, "skipped": {"returned None": 16}},
    }
    (warning,) = summary["warnings"]
    assert warning.startswith("The reward idle has applied to no sample") and warning in caplog.text


@pytest.mark.slow
def test_a_restart_takes_stored_samples_without_a_reward_for_whole_and_counts_nothing_twice(
    run, stop_at, tmp_path, caplog
):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": f"Test {at}", "graded": 1} for at in range(4)])
    settings = (*SMALL, function("first_few"), "mode.rounds=2", "train.batch_size=1", f"data.eval_path={held_out}")
    whole = run(*settings, rows=ROWS)
    path = f"data.path={tmp_path / 'rows-0.jsonl'}"
    stop_at(3, *settings, path, number=signal.SIGTERM)
    resumed = run(*settings, path, folder="stopped")
    assert "damaged" not in caplog.text and "not whole" not in caplog.text
    assert all(resumed.summary[key] == whole.summary[key] for key in ("rewards", "rounds"))
    assert resumed.curve("round/step") == whole.curve("round/step") == [0, 2]
    assert [entry["eval"]["step"] for entry in whole.summary["rounds"]] == [0, 2, 4]
    assert whole.summary["eval"]["unscored"] == 0.75


def test_an_evaluation_in_which_no_reward_applies_is_refused(run, pairs):
    with pytest.raises(UserError, match=r"None of the reference's completions has a reward \(mine: returned None\)"):
        run("task=eval", function("never"), f"data.eval_path={pairs}", "sampling.max_new_tokens=2")


def test_metrics_leave_out_what_has_no_reward_or_no_verdict():
    def rollouts(*rewards):
        terms = [{} if reward is None else {"a": reward} for reward in rewards]
        return [episode(index=at, reward=reward, terms=terms[at]) for at, reward in enumerate(rewards)]

    ours = rollouts(None, 3, 1, 5)
    metrics = sample_metrics(ours, rollouts(0, 2, 4, None), [1, 1, 1, 5])
    expected = {"reward": 3, "reference_reward": 2, "kl": 2, "win_rate": 0.5, "unscored": 0.25, "unscored/a": 0.25}
    assert metrics.items() >= (expected | {"reward/a": 3, "win_rate_low": wilson_interval(0.5, 2)[0]}).items()
    assert sample_metrics(rollouts(None), rollouts(1), [0]).keys().isdisjoint({"reward", "win_rate"})
    low, high = wilson_interval(0.75, 3)
    assert comparison_metrics(ours, [(1, 1), (1, 0), None, (0.5, 1)]) == pytest.approx(
        {"win_rate": 0.75, "win_rate_low": low, "win_rate_high": high, "orders_disagree": 2 / 3, "unreadable": 0.25}
    )


def test_gsm8k_is_sampled_as_chat_and_rewarded_by_its_final_number(run, tmp_path, monkeypatch):
    for subset, shift in (("main", 0), ("socratic", 1)):
        (folder := tmp_path / "openai" / "gsm8k" / subset).mkdir(parents=True)
        for split, numbers in (("train", [1]), ("test", [72, 144])):
            rows = [{"question": f"How many of {n}?", "answer": f"<<2*36=72>>72\n#### {n + shift}"} for n in numbers]
            parquet.write_table(pa.Table.from_pylist(rows), folder / f"{split}-00000-of-00001.parquet")
    monkeypatch.setenv("PREFTUNE_DATA_ROOT", str(tmp_path))
    said = tiny_tokenizer().encode(r"So \boxed{\frac{144}{2}}<|end|>", add_special_tokens=False)
    monkeypatch.setattr(
        SamplingEngine,
        "sample",
        lambda self, prompts, *_: [[turn_of(said, prompt_ids=prompt)] for prompt in prompts],
    )
    result = run("task=eval", "mode=grpo", "data=gsm8k", "reward=math", "sampling.max_new_tokens=2")
    asked = [(line["prompt"], line["policy_reward"]) for line in result.lines("replies.jsonl")]
    assert asked == [([{"role": "user", "content": f"How many of {n}?"}], float(n == 72)) for n in (72, 144)]


def test_a_judge_grades_each_round_and_a_repeated_run_asks_nothing_again(run, server, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE_KEY", key := "sk-made-up-0123456789")
    settings = (*SMALL, *server.settings("Be witty."), "reward.api_key_env=JUDGE_KEY")
    server.key, server.answer = key, lambda case: f"Thanks for {key}.\n{by_marks(case)}"
    samples = run(*settings).lines("rounds/1/samples.jsonl")
    assert [sample["reward"] for sample in samples] == [mark(sample["reply"]) / 10 for sample in samples]
    assert all("Be witty." in request["messages"][0]["content"] for request in server.requests)
    asked = len(server.requests)
    assert run(*settings).lines("rounds/1/samples.jsonl") == samples
    assert len(server.requests) == asked == 1 + len({(sample["prompt"], sample["reply"]) for sample in samples})
    assert [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []
    assert key not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_wrong_judge_is_refused_before_weights_load_and_a_lost_one_leaves_a_run_to_go_on(
    run, server, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="The model absent does not exist"):
        patch.setattr("pipeline.setup.models.load_model", lambda *_: pytest.fail("weights were loaded"))
        run(*SMALL, *server.settings(), "reward.model=absent")
    (rubric := tmp_path / "rubric.txt").write_text("Be kind.")
    settings = (*SMALL, *server.settings(rubric), "mode.rounds=2")
    server.answer = lambda case: error(503, "Gone.") if (tmp_path / "a/rounds/2").exists() else by_marks(case)
    with pytest.raises(ServerLost, match=r"(?s)keeps failing.*The samples are kept"):
        run(*settings, folder="a")
    server.answer = by_marks
    rubric.write_text("Be rude.")
    with pytest.raises(UserError, match=r"The file at reward.rubric changed"):
        run(*settings, folder="a")
    rubric.write_text("Be kind.")
    assert run(*settings, folder="a").summary["rewards"] == {"judge": {"scored": 32, "skipped": {}}}


@pytest.mark.parametrize("biased", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_task_eval_has_the_judge_compare_the_policy_with_the_reference_in_both_orders(run, server, pairs, biased):
    server.answer = lambda case: "Winner: A" if biased and "A" in case else by_marks(case)
    models = ("model.reference=tiny", f"data.eval_path={pairs}", "data.max_eval_examples=6")
    result = run("task=eval", "mode=grpo", *models, *server.settings(), "sampling.max_new_tokens=6")
    lines, metrics = result.lines("replies.jsonl"), result.summary["eval"]
    shown = sorted((case["prompt"], case["A"], case["B"]) for case in server.cases if "A" in case)
    orders = (("policy", "reference"), ("reference", "policy"))
    assert shown == sorted((line["prompt"], line[a], line[b]) for line in lines for a, b in orders)
    leads = [mark(line["policy"]) - mark(line["reference"]) for line in lines]
    wins = [0.5 if lead == 0 else float(lead > 0) for lead in leads]
    assert [line["verdicts"]["judge"] for line in lines] == [[1, 0] if biased else [win, win] for win in wins]
    assert (metrics["judge/win_rate"], metrics["judge/orders_disagree"]) == (0.5 if biased else fmean(wins), biased)
    assert len(set(wins)) > 1 and result.summary["rewards"]["judge"]["scored"] == 12


@pytest.mark.slow
def test_a_server_that_one_rank_loses_is_lost_to_all_and_two_ranks_judge_as_one(run, server, tmp_path, pairs):
    models = ("model.reference=tiny", f"data.eval_path={pairs}", "data.max_eval_examples=5", "data.take=first")
    models += ("train.precision=fp32",)
    settings = ("task=eval", "mode=grpo", *models, *server.settings(), "sampling.max_new_tokens=6")
    line = ("model=tiny", "data=local", *settings)

    def answer(case):  # after the opening question, it fails on one rank's prompt and on the trial that follows
        is_lost = len(server.requests) > 1 and case["prompt"] in (pair_rows(2)[1]["prompt"], "Say hello.")
        return error(503, "Gone.") if is_lost else by_marks(case)

    server.answer = answer
    failed = launch(tmp_path, *line, "run_dir=two", ranks=2, check=False)
    assert all(f"[rank {rank}] Error: The judge at" in failed.stderr for rank in (0, 1))
    server.answer = by_marks
    launch(tmp_path, *line, "run_dir=two", ranks=2)
    two, one = Result(tmp_path / "two"), run(*settings)
    assert two.summary["eval"] == pytest.approx(one.summary["eval"], abs=1e-4)
    assert [line["verdicts"] for line in two.lines("replies.jsonl")] == [
        line["verdicts"] for line in one.lines("replies.jsonl")
    ]

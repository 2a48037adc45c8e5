"""What `fit` does for every algorithm: callbacks, and algorithms of the user's own."""

import math
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

import preftune
from data.errors import UserError
from tests.support import REWARDS, ROOT, Result, launch, pair_rows, plain_log_prob

SAMPLED = ("reward=function", f"reward.function={REWARDS}:letters", "sampling.max_new_tokens=4", "mode.samples=3")
MODES = {
    "dpo": ("train.max_steps=4",),
    "grpo": ("mode=grpo", *SAMPLED, "train.max_steps=4"),
    "iterative": ("mode=iterative", *SAMPLED, "mode.prompts=4", "mode.rounds=2", "train.max_steps=2"),
}
USUAL = ("train.batch_size=2", "train.schedule=constant", "data.eval_fraction=0.25")
STOP = "import preftune\ndef f(step, metrics, model):\n    if step == 3:\n        raise preftune.StopTraining('enough')"


@pytest.fixture
def callback(tmp_path):
    def write(source):
        (tmp_path / "watch.py").write_text(source + "\n")
        return f"callbacks=['{tmp_path / 'watch.py'}:f']"

    return write


def same_weights(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)


def test_a_callback_sees_each_step_and_adds_metrics(run, callback):
    source = (
        "def f(step, metrics, model):\n    return metrics | {'twice': 2 * metrics['train/loss'], 'step': 0, "
        "'seen': step, 'evaluated': 'eval/loss' in metrics}"
    )
    result = run(*USUAL, *MODES["dpo"], "train.eval_every=2", callback(source))
    assert result.curve("seen") == result.curve("step")[1:] == [1, 2, 3, 4]
    assert result.curve("twice") == [2 * loss for loss in result.curve()]
    assert result.curve("evaluated") == [0, 1, 0, 1]


def test_a_callback_can_run_the_model_and_leaves_training_as_it_was(run, callback):
    source = (
        "import torch\ndef f(step, metrics, model):\n    logits = model(torch.tensor([[5, 6]])).logits\n"
        "    model.generate(torch.tensor([[5]]), max_new_tokens=2, do_sample=True)\n    model.train()\n"
        "    return {'logp': logits[0, 0].log_softmax(0)[6]}"
    )
    watched = run(*USUAL, *MODES["dpo"], callback(source))
    same_weights(watched, run(*USUAL, *MODES["dpo"]))
    expected = plain_log_prob(AutoModelForCausalLM.from_pretrained(watched.folder / "model"), [5], [6])
    assert watched.curve("logp")[-1] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_stop_training_saves_and_evaluates_that_steps_model(run, callback, mode):
    stopped = run(*USUAL, *MODES[mode], "train.log_every=2", callback(STOP))
    summary, last = stopped.summary, stopped.lines()[-1]
    assert (summary["status"], summary["steps"], last["step"]) == ("finished", 3, 3)
    assert "enough" in summary["ended_early"] and "train/loss" in last and any(name[:5] == "eval/" for name in last)
    if mode == "iterative":
        assert [entry.get("steps") for entry in summary["rounds"]] == [None, 2, 1]
    else:
        same_weights(stopped, run(*USUAL, *MODES[mode], "train.max_steps=3"))


@pytest.mark.parametrize("mode", MODES)
def test_a_failing_callback_saves_its_step_and_is_called_for_it_again_once_fixed(run, callback, mode):
    source = "def f(step, metrics, model):\n    return {'mine': metrics['train/loss'] / (step - %d)}"
    with pytest.raises(UserError, match=r"callback .* failed with ZeroDivisionError \(.*watch.py, line 2\)"):
        run(*USUAL, *MODES[mode], callback(source % 3), folder="failed")
    resumed = run(*USUAL, *MODES[mode], callback(source % 9), folder="failed")
    whole = run(*USUAL, *MODES[mode], callback(source % 9))
    same_weights(resumed, whole)
    assert resumed.curve() == whole.curve() and resumed.curve("mine")[2:] == whole.curve("mine")[2:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(step): pass", r"plain function of \(step, metrics, model\)"),
        ("async def f(step, metrics, model): pass", "plain function"),
        ("def f(step, metrics, model): model.model.norm.requires_grad_(False)", "it changed requires_grad"),
        ("def f(step, metrics, model): return 0.5", "None or a dict of numbers, not 0.5"),
        ("def f(step, metrics, model): return {'a': 'high'}", "None or a dict of numbers"),
    ],
)
def test_a_wrong_callback_is_refused(run, callback, source, cause):
    with pytest.raises(UserError, match=cause):
        run(callback(source))


def test_python_takes_functions_and_calls_each_once_for_a_step_across_an_interrupt(tmp_path):
    steps = []

    def interrupt(step, metrics, model):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    def train():
        given = [lambda step, *_: steps.append(step), lambda *_: {"one": 1}, interrupt]
        settings = ("model=tiny", "train.max_steps=4", "train.show_replies=0", f"cache_dir={tmp_path / 'cache'}")
        return preftune.train(*settings, data=pair_rows(8), callbacks=given, run_dir=tmp_path / "run")

    with pytest.raises(KeyboardInterrupt):
        train()
    assert train().metrics[-1]["one"] == 1 and steps == [1, 2, 3, 4]


@pytest.mark.slow
def test_one_ranks_callback_stops_all(callback, tmp_path):
    source = STOP.replace("step == 3", "step == 3 and __import__('os').environ['RANK'] == '1'")
    launch(
        tmp_path, "model=tiny", "train.max_steps=5", "data.max_eval_examples=2", callback(source), "run_dir=a", ranks=2
    )
    assert (Result(tmp_path / "a").summary["steps"], Result(tmp_path / "a").summary["status"]) == (3, "finished")


@pytest.mark.slow
def test_a_callback_can_use_a_sharded_model(callback, tmp_path):
    source = (
        "import torch\ndef f(step, metrics, model):\n    logits = model(torch.tensor([[5, 6]])).logits\n"
        "    norms = {name: weight.norm() for name, weight in model.named_parameters() if weight.ndim > 1}\n"
        "    return norms | {'logit': logits[0, 0, 6]}"
    )
    usual = ("model=tiny", "train.max_steps=2", "data.max_eval_examples=2", "train.precision=fp32", callback(source))
    launch(tmp_path, *usual, "parallel=fsdp", "run_dir=two", ranks=2)
    launch(tmp_path, *usual, "run_dir=one")
    for two, one in zip(*(Result(tmp_path / name).lines()[1:] for name in ("two", "one")), strict=True):
        mine = [name for name in one if "/" not in name]
        assert len(mine) > 10 and [two[name] for name in mine] == pytest.approx([one[name] for name in mine], abs=1e-3)


@pytest.mark.parametrize(
    "settings", [("metric=eval/los",), ("metric=eval/mine", "metric_best=lowest", "train.keep_best=true")]
)
def test_callbacks_do_not_hide_a_wrong_metric(run, callback, settings):
    with pytest.raises(UserError, match="has no metric="):
        run(*USUAL, *settings, callback("def f(step, metrics, model): raise KeyboardInterrupt"))


def test_the_documented_online_dpo_starts_at_ln_2_and_skips_a_batch_without_pairs(run, tmp_path):
    page = (ROOT / "docs" / "architecture.md").read_text()
    (tmp_path / "mine.py").write_text(page.partition("# online_dpo.py\n")[2].partition("```")[0])
    settings = (*USUAL, *MODES["grpo"], f"mode.algorithm={tmp_path / 'mine.py'}:OnlineDpo")
    assert run(*settings, "mode.beta=0.1").curve()[0] == pytest.approx(math.log(2), abs=1e-5)
    idle = run(*settings, "mode.beta=0.1", f"reward.function={REWARDS}:constant")
    assert idle.curve() == [] and idle.curve("train/reward") == [1] * 4
    with pytest.raises(UserError, match=r"mode\.beta=0, sigmoid has no gradient"):
        run(*settings)


REMAX = """
from pipeline.algorithms.grpo import Grpo

class ReMax(Grpo):
    def on_batch(self, batch, models):
        rows = [group[0].row for group in batch.groups]
        greedy, again = (self.rollouts.sample(models.policy, rows, 1, (n, batch.step), greedy=True) for n in (2, 3))
        batch.metrics["repeats"] = float(greedy == again)
        self.grader.score(greedy, batch.step, counted=False)
        batch.advantages = [e.reward - base.reward for group, base in zip(batch.groups, greedy) for e in group]
"""


def test_given_advantages_may_come_from_greedy_episodes_and_keep_rloos_kl_penalty(run, tmp_path):
    (tmp_path / "mine.py").write_text(REMAX)
    settings = (
        *USUAL,
        *MODES["grpo"],
        f"mode.algorithm={tmp_path / 'mine.py'}:ReMax",
        "mode.samples=1",
        "mode.loss=rloo",
    )
    free, held = run(*settings), run(*settings, "mode.beta=5")
    assert free.curve("train/repeats") == [1] * 4
    first, second = ([result.curve("train/grad_norm")[at] for result in (free, held)] for at in (0, 1))
    assert first[0] == pytest.approx(first[1], rel=1e-3) and second[0] != pytest.approx(second[1], rel=1e-2)


RUNNING_BASELINE = """
from statistics import fmean
from pipeline.algorithms.grpo import Grpo

class Reinforce(Grpo):
    def on_batch(self, batch, models):
        baseline = self.state.get("baseline", self.config.mode.options["first"])
        batch.advantages = [episode.reward - baseline for episode in batch.episodes]
        batch.metrics["baseline"] = baseline
        self.state["baseline"] = fmean(episode.reward for episode in batch.episodes)
"""


def test_an_algorithm_of_ones_own_is_trained_with(run, stop_at, tmp_path):
    (tmp_path / "mine.py").write_text(RUNNING_BASELINE)
    settings = (*USUAL, *MODES["grpo"], f"mode.algorithm={tmp_path / 'mine.py'}:Reinforce", "+mode.options.first=2")
    whole = run(*settings, "mode.updates=2")
    assert whole.curve("train/baseline") == [2, 2, *whole.curve("train/reward")[:2]]
    first = [line for line in whole.lines("samples.jsonl") if line["step"] == 1]
    tokens = sum(len(line["reply_ids"]) for line in first)
    assert whole.curve()[0] == pytest.approx(
        sum((2 - line["reward"]) * len(line["reply_ids"]) for line in first) / tokens
    )
    stop_at(1, *settings, "mode.updates=2", number=signal.SIGTERM)
    same_weights(run(*settings, "mode.updates=2", folder="stopped"), whole)
    with pytest.raises(UserError, match=r"not a subclass of pipeline\.algorithms\.offline\.Offline"):
        run(f"mode.algorithm={tmp_path / 'mine.py'}:Reinforce")

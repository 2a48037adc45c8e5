"""A user's loss in each mode: the same run as the built-in loss that it spells, and its metrics."""

from statistics import fmean

import pytest
import torch

from data.errors import UserError
from tests.support import REWARDS

SOURCE = """
import torch
from torch.nn.functional import logsigmoid

def sft(scores, mode):
    return -scores.policy, {"mine": scores.policy, "loss": 7}

def dpo(chosen, rejected, mode):
    return -logsigmoid(mode.beta * (chosen.log_ratio - rejected.log_ratio)), {"mine": chosen.policy}

def reward(chosen, rejected, mode):
    return -logsigmoid(chosen.policy - rejected.policy), {"mine": chosen.policy.mean()}

def kto(scores, desirable, kl, mode):
    gain = mode.beta * (scores.log_ratio - kl)
    return 1 - torch.sigmoid(torch.where(desirable, gain, -gain)), {"mine": kl}

def grpo(tokens, mode):
    clipped = tokens.ratio.clamp(1 - mode.clip, 1 + mode.clip)
    values = -torch.minimum(tokens.ratio * tokens.advantage, clipped * tokens.advantage)
    return values, {"mine": 1 / tokens.length, "reward": 99}

def imitate(tokens, mode):
    return -tokens.policy

def anchored(scores, mode):
    return scores.log_ratio**2 - scores.policy, {"drift": scores.log_ratio.abs()}
anchored.reference_free = False

def mixing(tokens, mode):
    return tokens.policy - tokens.policy.mean()

def texts(scores, mode):
    return -scores.policy, {"mine": "low"}
"""
GRPO = ("mode=grpo", "reward=function", "mode.samples=3", "sampling.max_new_tokens=4", "train.max_steps=2")
BUILT_IN = {"sft": "logps/chosen", "dpo": "logps/chosen", "reward": "rewards/chosen", "kto": "kl"}


@pytest.fixture
def loss(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return lambda name: f"mode.loss={tmp_path / 'mine.py'}:{name}"


def assert_same_run(ours, built_in):
    assert ours.curve() == pytest.approx(built_in.curve(), abs=1e-6)
    assert ours.curve("train/grad_norm") == pytest.approx(built_in.curve("train/grad_norm"), rel=1e-5)
    torch.testing.assert_close(ours.weights(), built_in.weights(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("mode", BUILT_IN)
def test_a_loss_on_sequences_equals_the_built_in_one_and_logs_its_metrics(run, loss, mode):
    usual = (f"mode={mode}", "data.eval_fraction=0.25", "train.micro_tokens=100")
    ours = run(*usual, loss(mode), "metric=eval/mine", "metric_best=highest")
    assert_same_run(ours, run(*usual))
    for part in ("train", "eval"):
        assert ours.curve(f"{part}/mine") == pytest.approx(ours.curve(f"{part}/{BUILT_IN[mode]}"), abs=1e-4) != []


def test_a_loss_on_tokens_equals_grpo_and_logs_its_metrics(run, loss):
    usual = (*GRPO, f"reward.function={REWARDS}:letters", "mode.updates=2", "mode.beta=0.1", "mode.clip=0.01")
    ours = run(*usual, loss("grpo"))
    assert_same_run(ours, run(*usual))
    lengths = [len(line["reply_ids"]) for line in ours.lines("samples.jsonl")]
    assert ours.curve("train/mine") == pytest.approx([1 / fmean(lengths)] * 2)
    assert max(ours.curve("train/reward")) < 1


def test_a_loss_on_tokens_also_gets_those_without_an_advantage(run, loss):
    assert min(run(*GRPO, f"reward.function={REWARDS}:constant", loss("imitate")).curve("train/grad_norm")) > 0


def test_an_sft_loss_can_ask_for_the_reference(run, loss):
    first, later = run("mode=sft", loss("anchored")).curve("train/drift")
    assert first < 1e-4 < later


@pytest.mark.parametrize(
    ("settings", "name", "cause"),
    [
        ((*GRPO, f"reward.function={REWARDS}:letters"), "mixing", "mixes the tokens"),
        (("mode=sft",), "dpo", r"must take \(scores, mode\)"),
        (("mode=sft",), "texts", "metrics that are not"),
    ],
)
def test_a_wrong_loss_is_refused(run, loss, settings, name, cause):
    with pytest.raises(UserError, match=cause):
        run(*settings, loss(name))

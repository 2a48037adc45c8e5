"""Runs on their own samples that really go wrong, and the same runs with each set of keys that is advised."""

from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM

from trainers.models import tiny

pytestmark = pytest.mark.slow
REWARDS = """
def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 263 for ids in completion_ids]

def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]

def rare(completion_ids, **_):
    return [float(ids[0] in (100, 101)) for ids in completion_ids]

def low_first(completion_ids, **_):
    return [float(ids[0] < 60) for ids in completion_ids]
"""
ROUNDS = ("mode=iterative", "data.eval_fraction=0.3", "mode.prompts=8", "sampling.eval_samples=4")


@pytest.fixture
def online(follow, tmp_path):
    """`follow` with one of the rewards above, in GRPO unless the settings name another mode."""
    (tmp_path / "rewards.py").write_text(REWARDS)

    def start(title, reward, *settings, **options):
        usual = ["mode=grpo", "reward=function", f"reward.function={tmp_path / 'rewards.py'}:{reward}"]
        return follow(title, *usual, "train.batch_size=4", "train.schedule=constant", *settings, **options)

    return start


@pytest.fixture
def brief(tmp_path):
    """A model whose completions end after a few tokens."""
    (model := tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config())).requires_grad_(False)
    model.get_input_embeddings().weight[:, 0] = 0.3  # the same in every token, so that it acts as a bias
    model.get_output_embeddings().weight[model.config.eos_token_id, 0] = 1.0
    model.save_pretrained(tmp_path / "brief")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "brief")
    return f"model.path={tmp_path / 'brief'}"


def gain(result):
    rewards = result.curve("train/reward")
    return fmean(rewards[-5:]) - fmean(rewards[:5])


def test_a_kl_term_or_a_lower_rate_keeps_the_entropy_and_the_run_still_learns(online):
    settings = ("train.lr=1e-2", "train.max_steps=60", "sampling.max_new_tokens=4")
    _, held, slower = online("The entropy has collapsed", "low_ids", *settings)
    assert min(gain(held), gain(slower)) > 0.2


def test_the_penalty_keeps_completions_from_the_limit_and_more_room_lets_them_end(online, brief):
    settings = (brief, "train.lr=5e-4", "train.max_steps=30", "sampling.max_new_tokens=8")
    wrong, penalised, roomy = online("The completions are growing to the limit", "length", *settings, ends=False)
    cut = [result.curve("train/completions/clipped_ratio") for result in (wrong, penalised, roomy)]
    assert max(cut[1][-5:]) < 0.5 and fmean(cut[2]) < fmean(cut[0])


def test_larger_groups_find_a_rare_reward(online):
    settings = ("train.lr=3e-3", "train.max_steps=30", "sampling.max_new_tokens=1", "mode.samples=4")
    wrong, fixed = online("The rewards hardly ever differ", "rare", *settings)
    assert gain(fixed) > max(0.02, gain(wrong))


def test_a_mastered_task_is_left_in_time_or_kept_open(online):
    settings = ("train.lr=5e-3", "train.max_steps=60", "sampling.max_new_tokens=1", "data.eval_fraction=0.3")
    settings += ("train.drop_last=true",)
    wrong, stopped, *held = online("The rewards no longer differ", "low_first", *settings, ends=False)
    assert stopped.summary["steps"] < 60 and stopped.summary["best"]["value"] >= wrong.summary["eval"]["reward"]
    alike = [fmean(result.curve("train/frac_reward_zero_std")) for result in (wrong, *held)]
    assert len(held) == 2 and max(alike[1:]) < alike[0]


@pytest.mark.parametrize(
    "mode", [("train.max_steps=4",), (*ROUNDS, "mode.rounds=1", "sampling.eval_samples=32")], ids=["grpo", "rounds"]
)
def test_a_higher_limit_lets_samples_end(mode, online, brief):
    settings = (*mode, brief, "train.lr=1e-5", "sampling.max_new_tokens=1")
    _, fixed = online("Most sampled completions are truncated", "low_ids", *settings)
    assert "max_new_tokens: 2\n" in (fixed.folder / "config.yaml").read_text()


@pytest.mark.parametrize(
    "mode",
    [("train.max_steps=30", "data.eval_fraction=0.3"), ROUNDS, (*ROUNDS, "mode.processor=rs", "train.lr=7.5e-3")],
    ids=["grpo", "rounds", "rounds without a reference"],
)
def test_the_kl_is_held_down(mode, online):
    settings = ("train.lr=1e-2", *mode, "train.epochs=3", "sampling.max_new_tokens=8")
    wrong, *fixed = online("The KL is running away", "low_ids", *settings)
    assert fixed and all(result.summary["eval"]["kl"] < wrong.summary["eval"]["kl"] for result in fixed)


def test_samples_that_all_pass_the_threshold_are_compared_with_each_other(online):
    settings = (*ROUNDS, "mode.processor=labels", "mode.threshold=-5", "mode.rounds=1", "sampling.max_new_tokens=4")
    _, fixed = online("The KTO classes are unbalanced", "low_ids", *settings)
    assert fixed.summary["labels"]["undesirable"] > 0

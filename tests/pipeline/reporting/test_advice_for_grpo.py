"""Runs of GRPO that really go wrong, and the same runs with the first settings that their diagnosis advises."""

import re
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM

from pipeline.reporting.diagnoses import diagnose
from pipeline.runs.stored import StoredRun
from trainers.models import tiny

pytestmark = pytest.mark.slow
SETTINGS = r"[a-z]+\.\w+=\d+(\.\d+)?( with [a-z]+\.\w+=\w+)?"
REWARDS = """
def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 263 for ids in completion_ids]

def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]

def rare(completion_ids, **_):
    return [float(ids[0] in (100, 101)) for ids in completion_ids]
"""


@pytest.fixture
def follow(run, tmp_path):
    """Runs until the diagnosis `title` is made, and again with its advice, which must end it. Returns both runs."""
    (tmp_path / "rewards.py").write_text(REWARDS)

    def start(title, reward, *settings):
        usual = ["mode=grpo", "reward=function", f"reward.function={tmp_path / 'rewards.py'}:{reward}"]
        usual += ["train.batch_size=4", "train.schedule=constant", *settings]
        wrong = run(*usual)
        remedies = {found.title: found.remedy for found in diagnose(StoredRun.read(wrong.folder))}
        mended = run(*usual, *re.search(SETTINGS, remedies[title])[0].split(" with "))
        assert title not in [found.title for found in diagnose(StoredRun.read(mended.folder))]
        return wrong, mended

    return start


def gain(result):
    rewards = result.curve("train/reward")
    return fmean(rewards[-5:]) - fmean(rewards[:5])


def test_a_kl_term_keeps_the_entropy_and_the_run_still_learns(follow):
    settings = ("train.lr=1e-2", "train.max_steps=60", "sampling.max_new_tokens=4")
    assert gain(follow("The entropy has collapsed", "low_ids", *settings)[1]) > 0.2


def test_the_penalty_keeps_replies_from_the_limit(follow, tmp_path):
    (model := tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config())).requires_grad_(False)
    model.get_input_embeddings().weight[:, 0] = 0.3  # the same in every token, so that it acts as a bias
    model.get_output_embeddings().weight[model.config.eos_token_id, 0] = 1.0
    model.save_pretrained(tmp_path / "brief")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "brief")
    settings = (f"model.path={tmp_path / 'brief'}", "train.lr=5e-4", "train.max_steps=30", "sampling.max_new_tokens=8")
    _, mended = follow("The replies are growing to the limit", "length", *settings)
    assert max(mended.curve("train/completions/clipped_ratio")[-5:]) < 0.5


def test_larger_groups_find_a_rare_reward(follow):
    settings = ("train.lr=3e-3", "train.max_steps=30", "sampling.max_new_tokens=1", "mode.samples=4")
    wrong, mended = follow("The rewards hardly ever differ", "rare", *settings)
    assert gain(mended) > max(0.02, gain(wrong))

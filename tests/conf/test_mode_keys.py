"""The keys under `mode`. Those of single losses are compared with TRL's in tests/trainers/losses."""

import pytest

ROUND = ("mode=iterative", "mode.rounds=1", "mode.samples=3", "sampling.max_new_tokens=6")


def as_listed(prompts, replies, listed):
    """A row lists the rewards of its three samples."""
    return [rewards[at % 3] for at, rewards in enumerate(listed)]


@pytest.fixture
def chosen(run):
    """The lines of a round's pairs.jsonl, for prompts whose samples get these rewards."""

    def one_round(*overrides, **rewards):
        rows = [{"prompt": prompt, "listed": listed} for prompt, listed in rewards.items()]
        reward = ("reward=function", f"reward.function={__name__}:as_listed")
        return run(*ROUND, *reward, "data.shuffle=false", *overrides, rows=rows).lines("rounds/1/pairs.jsonl")

    return one_round


def test_each_class_counts_with_its_weight(run):
    rows = [{"prompt": f"{at}?", "completion": "ok", "label": at == 0} for at in range(4)]
    result = run("mode=kto", "train.batch_size=4", "mode.desirable_weight=5", "mode.undesirable_weight=2", rows=rows)
    # The policy is still its reference, so each example's loss is a half.
    assert result.curve() == pytest.approx([0.5 * (5 + 3 * 2) / 4], abs=1e-5)


def test_each_of_so_many_rounds_draws_so_many_prompts_and_samples(run):
    result = run(
        *ROUND, "mode.rounds=2", "mode.prompts=5", "mode.processor=csft", "reward=brevity", "data.shuffle=false"
    )
    drawn = [[line["index"] for line in result.lines(f"rounds/{number}/samples.jsonl")] for number in (1, 2, 3)]
    assert drawn == [sorted([0, 1, 2, 3, 4] * 3), sorted([5, 6, 7, 8, 9] * 3), []]


@pytest.mark.parametrize(
    ("processor", "expected"), [("iter_dpo", [("wide", 5, 0)]), ("ranked", [("wide", 5, 0), ("wide", 5, 2)])]
)
def test_pairs_within_the_least_gap_are_left_out(processor, expected, chosen):
    lines = chosen(f"mode.processor={processor}", "mode.min_gap=2", narrow=[0, 1, 2], wide=[0, 2, 5])
    assert [(line["prompt"], line["chosen_reward"], line["rejected_reward"]) for line in lines] == expected


def test_only_a_sample_above_the_threshold_is_desirable(chosen):
    rewards = {"low": [0, 1, 4], "high": [4, 5, 9]}
    labelled = chosen("mode.processor=labels", "mode.threshold=4", **rewards)
    assert [line["label"] for line in labelled] == [False] * 4 + [True] * 2
    best = chosen("mode.processor=rs", "mode.threshold=4", **rewards)
    assert [(line["prompt"], line["reward"]) for line in best] == [("high", 9)]


def test_prompts_are_tagged_with_the_users_template(chosen):
    lines = chosen("mode.processor=csft", "mode.reward_template='[{reward}] {input}'", Q=[1, 3, 8])
    assert [line["prompt"] for line in lines] == ["[1.00] Q", "[3.00] Q", "[8.00] Q"]


def test_rewards_can_be_standardised_before_they_tag_prompts(chosen):
    lines = chosen("mode.processor=csft", "mode.normalize_reward=true", Q=[1, 3, 8])
    # Their mean is 4, and their variance (9 + 1 + 16) / 2.
    assert [line["prompt"] for line in lines] == [f"Q <rm_score>: {tag} " for tag in ("-0.83", "-0.28", "1.11")]

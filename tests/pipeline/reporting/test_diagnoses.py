from pathlib import Path

import pytest

from conf.schema import Config, Mode
from pipeline.reporting.diagnoses import diagnose
from pipeline.reporting.results import show_summary
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import parse_summary
from tests.support import pair_rows, write_rows


def stored(curves=None, mode=None, **summary):
    steps = zip(*(curves or {}).values(), strict=True)
    lines = [{"step": 10 * at} | dict(zip(curves, values, strict=True)) for at, values in enumerate(steps)]
    return StoredRun(Path("run"), Config(mode=Mode(**mode or {})), parse_summary(summary), lines)


def held_out(chosen, rejected, **options):
    return stored({"eval/logps/chosen": chosen, "eval/logps/rejected": rejected}, **options)


def in_training(reward):
    curves = {"train/logps/chosen": [-60, -70], "train/logps/rejected": [-60, -90]}
    return stored(
        curves | {"train/rewards/chosen": [0, reward], "train/rewards/rejected": [0, -4]}, reference={"scored": 9}
    )


def lengths(longer, shorter, pairs, from_the_start=False):
    groups = {"longer": {"pairs": pairs, "accuracy": longer}, "shorter": {"pairs": pairs, "accuracy": shorter}}
    return stored(by_length=groups, by_length_before=groups if from_the_start else {})


def data(layout="pair", **counts):
    return {"train": {"examples": 100, "sources": {"mine": {"layouts": {layout: []}}}} | counts}


def rounds(kl=(1, 2), reward=(0.5, 0.7), finished=0.9, layout="pair", scored=9):
    figures = [
        {"kl": k, "reward": r, "reward_stderr": 0.02, "length": 50, "finished": finished}
        for k, r in zip(kl, reward, strict=True)
    ]
    entries = [{"round": at, "eval": entry} for at, entry in enumerate(figures)]
    return stored(mode={"name": "iterative"}, rounds=entries, data=data(layout), reference={"scored": scored})


def classes(desirable, undesirable, weight=1):
    counts = {"desirable": desirable, "undesirable": undesirable}
    return stored(mode={"name": "kto"}, labels=counts | {"desirable_weight": weight, "undesirable_weight": 1})


def grpo(curves, layout="prompt", **mode):
    """A run of 20 steps, in which each metric moves evenly from its first value to its second and then stays."""
    steady = {"entropy": (2, 1.5), "frac_reward_zero_std": (0.2, 0.4), "completions/clipped_ratio": (0.1, 0.1)}
    steady |= {"reward_std": (0.5, 0.2), "completions/mean_length": (25, 30)}
    ends = {f"train/{name}": pair for name, pair in (steady | curves).items()}
    lines = {name: [a + (b - a) * min(1, max(0, at - 1) / 10) for at in range(20)] for name, (a, b) in ends.items()}
    return stored(lines, {"name": "grpo", "beta": 0, "samples": 8} | mode, data=data(layout))


def evaluated(kl, reward):
    return stored({"eval/kl": kl, "eval/reward": reward, "eval/length": [50] * len(kl)}, {"name": "grpo", "beta": 0})


FIRES = {
    "entropy collapses": (grpo({"entropy": (2, 0.3)}), "from 2.00 to 0.30", "beta=0.1 mode.scale_adv"),
    "despite a KL term": (grpo({"entropy": (2, 0.3)}, beta=0.2, scale_advantages=False), "0.30", "beta=0.4, or"),
    "with large rewards": (grpo({"entropy": (2, 0.3), "reward_std": (50, 1)}, beta=0.2), "0.30", "mode.beta=10 "),
    "rewards never differ": (grpo({"frac_reward_zero_std": (1, 0.95)}), "In 95% of", "mode.samples=32"),
    "rewards cease to differ": (grpo({"frac_reward_zero_std": (0, 1)}), "At first it was 0%", "add harder ones."),
    "replies grow": (grpo({"completions/clipped_ratio": (0.1, 0.9)}), "now 90% do", "unfinished_penalty=1.5."),
    "episodes run out of turns": (grpo({"episodes/out_of_turns": (0.8, 0.9)}), "90% of the recent", "max_turns=16"),
    "replies were always cut": (grpo({"completions/clipped_ratio": (0.8, 0.9)}), "90% of the recent", "tokens=128"),
    "KL without reward in GRPO": (evaluated([0, 8, 20], [0, 0.7, 0.7]), "Since step 10", "Try train.lr"),
    "both fall": (held_out([-50, -70], [-50, -90]), "from -50.0 to -70.0", "mode.sft_weight=0.2"),
    "both fall in training": (in_training(-2), "from -50.0 to -70.0", "mode.sft_weight=0.2"),
    "longer wins": (lengths(0.95, 0.1, 40), "95% of the 40 held-out pairs correctly where the longer", "sigmoid_norm"),
    "shorter wins": (lengths(0.2, 0.9, 40), "correctly where the shorter", "sigmoid_norm"),
    "overfits": (stored({"eval/loss": [0.69, 0.5, 0.6]}), "0.5000 at step 10", "keep_best=true train.eval_every=1 "),
    "only gets worse": (stored({"eval/loss": [0.69, 0.9]}), "0.9000 at step 10", "train.patience=5"),
    "cut replies": (stored(data=data(cut_replies=60)), "60 of 100", "data.max_length=2048"),
    "unfinished samples": (rounds(finished=0.2), "80% of the held-out samples", "sampling.max_new_tokens=128"),
    "few desirable": (classes(10, 90), "90% of the loss", "mode.balance=true"),
    "one class": (classes(100, 0), "0 undesirable", "try mode=sft"),
    "a nat a token": (rounds(kl=(50, 60)), "60.0 nats on completions of 50 tokens", "Try train.lr=2.5e-06."),
    "KL without reward": (rounds(kl=(8, 20), reward=(0.7, 0.71)), "from 8.0 to 20.0", "Try train.lr"),
    "KL without a reference": (rounds(kl=(50, 60), scored=0), "60.0 nats", "Try train.lr"),
    "KTO's estimate": (
        stored({"train/kl": [0, 15]}, {"name": "kto"}, reference={"cached": 9}),
        "15.0 nats",
        "train.lr=2.5e-06",
    ),
}
QUIET = {
    "GRPO that learns": grpo({}),
    "GRPO's KL is not KTO's estimate": grpo({"kl": (0, 15)}, beta=0.5),
    "GRPO's KL that buys reward": evaluated([0, 8, 20], [0, 0.5, 0.7]),
    "GRPO that leaves the dataset's replies behind": stored({"eval/loss": [0.69, 0.9]}, {"name": "grpo"}),
    "documents that are continued for longer": grpo({"completions/clipped_ratio": (0.5, 1)}, layout="text"),
    "rewards that come to differ": grpo({"frac_reward_zero_std": (1, 0.6)}),
    "only the rejected fall": held_out([-50, -51], [-50, -90]),
    "only the rejected fall in training": in_training(-0.1),
    "a loss that lowers both": held_out([-50, -70], [-50, -90], mode={"loss": "apo_down"}),
    "right at either length": lengths(0.95, 0.52, 400),
    "a liking for length that it began with": lengths(0.95, 0.1, 40, from_the_start=True),
    "rounds that leave the dataset's replies behind": held_out([-50, -70], [-50, -90], mode={"name": "iterative"}),
    "too few pairs to tell": lengths(1.0, 0.25, 4),
    "noise in the held-out loss": stored({"eval/loss": [0.69, 0.5, 0.51]}),
    "cut prompts": stored(data=data(truncated=90, cut_replies=10)),
    "cut replies among unused ones": stored(data=data(cut_replies=60, unused=100)),
    "continued documents": rounds(finished=0.0, layout="text"),
    "weights make up for the counts": classes(10, 90, weight=9),
    "KL that buys reward": rounds(kl=(8, 20)),
    "a small estimate": stored({"train/kl": [0, 2]}, {"name": "kto"}),
    "nothing logged yet": stored(),
}


@pytest.mark.parametrize("case", FIRES)
def test_a_diagnosis_says_what_was_seen_and_what_to_try(case):
    run, seen, remedy = FIRES[case]
    (diagnosis,) = diagnose(run)
    assert seen in diagnosis.seen and remedy in diagnosis.remedy


@pytest.mark.parametrize("case", QUIET)
def test_a_sound_run_gets_no_diagnosis(case):
    assert diagnose(QUIET[case]) == []


def titles(result):
    return [diagnosis.title for diagnosis in diagnose(StoredRun.read(result.folder))]


def test_a_run_that_learns_length_is_told_so_in_its_closing_summary(run, tmp_path, capsys):
    def rows(count, longer_wins):
        sides = [[" a" * (12 + at % 5), " a" * (1 + at % 3)][:: 1 if longer_wins(at) else -1] for at in range(count)]
        return [{"prompt": f"{at}?", "chosen": a, "rejected": b} for at, (a, b) in enumerate(sides)]

    held_out = write_rows(tmp_path / "test.jsonl", rows(20, lambda at: at < 12))
    result = run(f"data.eval_path={held_out}", rows=rows(16, lambda at: True))
    expected = {"longer": {"pairs": 12, "accuracy": 1}, "shorter": {"pairs": 8, "accuracy": 0}}
    assert result.summary["by_length"] == expected
    assert {"The model is learning length", "The held-out loss is rising"} <= set(titles(result))
    show_summary(StoredRun.read(result.folder))
    assert "100% of the 12 held-out pairs" in capsys.readouterr().out


def test_truncated_completions_and_class_counts_are_taken_from_the_data(run):
    rows = [
        {"prompt": "p" * (3 if at else 60), "completion": "c" * (60 if at else 3), "label": at > 0} for at in range(8)
    ]
    result = run("mode=kto", "data.max_length=32", "mode.balance=false", rows=rows)
    assert [result.summary["data"]["train"][name] for name in ("truncated", "cut_replies")] == [8, 7]
    assert titles(result) == ["Most completions are truncated", "The KTO classes are unbalanced"]
    assert titles(run("mode=kto", "train.lr=1e-5", "data.chat=false", rows=pair_rows(8))) == []


def test_a_conversation_that_loses_only_its_oldest_turns_has_no_truncated_completion(run):
    def turns(at):
        return [{"role": ("user", "assistant")[turn % 2], "content": f"{at}, turn {turn}"} for turn in range(12)]

    result = run("mode=sft", "data.max_length=128", rows=[{"messages": turns(at)} for at in range(8)])
    assert [result.summary["data"]["train"][name] for name in ("truncated", "cut_replies")] == [8, 0]

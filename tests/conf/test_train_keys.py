"""The keys under `train`, and those that order its examples."""

import numpy as np
import pytest
import torch

from tests.conf.test_sampling_keys import greedy
from tests.support import pair_rows
from tests.tiny import TOKENIZER, log_prob, tiny_model

SFT = "mode=sft"
# Of five steps with two of warm-up, as shares of the peak.
RATES = {"constant": [0, 0.5, 1, 1, 1], "linear": [0, 0.5, 1, 2 / 3, 1 / 3], "cosine": [0, 0.5, 1, 0.75, 0.25]}


@pytest.mark.parametrize("schedule", RATES)
def test_the_weights_move_at_the_rates_of_the_schedule(schedule, run):
    (row,) = rows = pair_rows(1)
    model, rates = tiny_model(), [3e-3 * share for share in RATES[schedule]]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        (-log_prob(model, row["prompt"], row["chosen"]) / (len(row["chosen"]) + 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = ("train.lr=3e-3", f"train.schedule={schedule}", "train.warmup_steps=2", "train.max_grad_norm=0")
    result = run(SFT, "train.batch_size=1", "train.max_steps=5", *settings, rows=rows)
    assert result.curve("train/learning_rate") == pytest.approx(rates)
    start, expected, found = (
        torch.cat([weights[name].flatten() for name in model.state_dict()])
        for weights in (tiny_model().state_dict(), model.state_dict(), result.weights())
    )
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()


def test_an_epoch_takes_every_example_in_batches(run):
    summary = run(SFT, "train.batch_size=5", "train.epochs=2").summary
    assert (summary["steps"], summary["work"]["examples"]) == (8, 32)


@pytest.mark.parametrize(
    ("setting", "order"), [("data.shuffle=false", range(5)), ("seed=7", np.random.RandomState(7).permutation(5))]
)
def test_examples_come_in_the_files_order_or_in_the_seeds(setting, order, run):
    rows, model = pair_rows(5), tiny_model()
    result = run(SFT, "train.batch_size=1", "train.lr=0", setting, rows=rows)
    expected = [log_prob(model, rows[at]["prompt"], rows[at]["chosen"]).item() for at in order]
    assert result.curve("train/logps/chosen") == pytest.approx(expected, rel=1e-5)


def test_a_forward_pass_holds_no_more_tokens_than_allowed(run, calls):
    with calls("Embedding", training=True) as passes:
        run("train.max_steps=1", "train.micro_tokens=200")
    sizes = [ids.numel() for ids in passes]
    assert max(sizes) <= 200 < sum(sizes)


@pytest.mark.parametrize(("layout", "shape"), [("packed", (1, 3 + 3 + 1)), ("padded", (2, 3 + 3))])
def test_a_pair_is_one_row_with_its_prompt_once_or_a_row_for_each_reply(layout, shape, run, calls):
    with calls("Embedding", training=True) as passes:
        run("train.batch_size=1", f"train.layout={layout}", rows=[{"prompt": "ab", "chosen": "cde", "rejected": "f"}])
    assert [ids.shape for ids in passes] == [shape]


@pytest.mark.parametrize(("checkpointing", "times"), [("false", 1), ("true", 2)])
def test_with_checkpointing_each_of_the_two_layers_runs_twice(checkpointing, times, run, calls):
    with calls("LlamaAttention", training=True) as passes:
        run(SFT, "train.batch_size=1", "train.max_steps=1", f"train.gradient_checkpointing={checkpointing}")
    assert len(passes) == 2 * times


def test_every_nth_step_is_logged_and_the_last(run):
    result = run(SFT, "train.batch_size=1", "train.max_steps=7", "train.log_every=3")
    assert [line["step"] for line in result.lines()] == [3, 6, 7]


def test_every_nth_step_is_saved_and_the_latest_checkpoints_stay(run):
    result = run(SFT, "train.batch_size=1", "train.max_steps=9", "train.save_every=2", "train.keep_checkpoints=3")
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["step-4", "step-6", "step-8"]


def test_the_first_held_out_prompts_are_answered_for_the_user_to_read(run, pairs):
    settings = ("train.max_steps=1", f"data.eval_path={pairs}", "sampling.max_new_tokens=4")
    replies = run(SFT, *settings, "train.show_replies=3").summary["replies"]
    assert [(reply["prompt"], reply["before"]) for reply in replies] == [
        (TOKENIZER.bos_token + row["prompt"], TOKENIZER.decode(greedy(row["prompt"], 4), skip_special_tokens=True))
        for row in pair_rows(3)
    ]

"""`task=compare` on real runs."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import preftune
from conf.schema import Config, Mode
from data.errors import UserError
from pipeline.reporting.comparison import clear_winner
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Summary
from tests.staged import perform_quickly
from tests.support import launch, pair_rows, plain_log_prob, snapshot, write_rows
from trainers.models import tiny


@pytest.fixture
def sft(run, tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", pair_rows(24)[16:])

    def start(folder, *overrides):
        return run("mode=sft", f"data.eval_path={held_out}", *overrides, folder=folder)

    return start


def test_runs_are_compared_by_the_settings_that_differ_and_the_clear_best_is_marked(sft, tmp_path):
    slow, fast = sft("slow", "train.lr=1e-6"), sft("fast", "train.lr=1e-2")
    before = snapshot(slow.folder) | snapshot(fast.folder)
    result = preftune.compare(slow.folder, preftune.load(fast.folder), run_dir=tmp_path / "both")
    assert [list(row.values())[:4] for row in result.rows] == [
        ["slow", "1e-06", "finished", slow.summary["eval"]["loss"]],
        ["fast", "0.01", "finished", fast.summary["eval"]["loss"]],
    ]
    assert result.best == fast.folder and "A comparison of 2 runs" in (result.folder / "report.html").read_text()
    assert snapshot(slow.folder) | snapshot(fast.folder) == before

    twin = shutil.copytree(fast.folder, tmp_path / "copies" / "fast")
    tied = preftune.compare(slow.folder, fast.folder, twin, run_dir=tmp_path / "both")
    assert tied.best is None and "not clearly the best" in tied.note
    assert [row["run"] for row in tied.rows] == [f"{tmp_path.name}/slow", f"{tmp_path.name}/fast", "copies/fast"]
    with pytest.raises(UserError, match="has a report of its own"):
        preftune.compare(slow.folder, fast.folder, run_dir=fast.folder)
    with pytest.raises(UserError, match="eval/loss"):
        preftune.compare(slow.folder, fast.folder, metric="eval/los", run_dir=tmp_path / "both")


def test_the_interval_of_a_loss_is_that_of_a_ratio_over_prompts(sft):
    result, tokenizer = sft("run"), tiny.tiny_tokenizer()
    model, sums = AutoModelForCausalLM.from_pretrained(result.folder / "model"), []
    for row in pair_rows(24)[16:]:
        reply = [*tokenizer.encode(row["chosen"], add_special_tokens=False), tokenizer.eos_token_id]
        sums.append([-plain_log_prob(model, tokenizer.encode(row["prompt"]), reply).item(), len(reply)])
    losses, tokens = torch.tensor(sums).double().T
    without_each = (losses.sum() - losses) / (tokens.sum() - tokens)
    assert result.summary["loss_stderr"] == pytest.approx((7 * without_each.var(correction=0)).sqrt().item(), rel=1e-3)


@pytest.mark.slow
def test_losses_on_different_rows_name_no_best(sft, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", pair_rows(32)[24:])
    runs = sft("a", "train.lr=1e-6"), sft("b", "train.lr=1e-2", f"data.eval_path={other}")
    result = preftune.compare(*(run.folder for run in runs), run_dir=tmp_path / "both")
    assert result.best is None and "different examples" in result.note


@pytest.mark.slow
def test_a_sweeps_root_stands_for_its_jobs_whose_folders_name_only_the_swept_keys(tmp_path):
    given = ("model=tiny", "train.max_steps=2", "data.max_eval_examples=8", "train.show_replies=0")
    launch(tmp_path, "-m", *given, "run_dir=sweep", "train.lr=0.01,0.001")
    assert {path.parent.name for path in tmp_path.glob("sweep/*/summary.json")} == {"train.lr=0.01", "train.lr=0.001"}
    shown = launch(tmp_path, "task=compare", "runs=[sweep]").stdout
    assert shown.index("train.lr=0.001") < shown.index("train.lr=0.01") and "train.max_steps" not in shown
    assert len(list(tmp_path.glob("outputs/*/report.html"))) == 1


def test_a_folder_without_a_run_is_named(tmp_path):
    with pytest.raises(UserError, match="nothing, which holds no run"):
        perform_quickly("task=compare", f"runs=[{tmp_path}/nothing]", f"run_dir={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_setting_that_changes_the_loss_leaves_no_winner_by_it(tmp_path):
    def has_winner(key, mode="dpo"):
        config, summary = Config(mode=Mode(mode)), Summary(loss_stderr=0.01)
        runs = [StoredRun(tmp_path, config, summary, [{"step": 1, "eval/loss": loss}]) for loss in (0.2, 0.6)]
        return clear_winner(runs, "eval/loss", [key])[0] is runs[0]

    names = ("label_smoothing", "gamma", "tau", "balance", "desirable_weight", "undesirable_weight", "options.a")
    assert not any(map(has_winner, ["model.reference", *(f"mode.{name}" for name in names)]))
    assert has_winner("train.lr") and has_winner("model.reference", "sft")

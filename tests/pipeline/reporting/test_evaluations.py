"""Held-out evaluations of rounds and of GRPO, of which some have no reward: in tables, pages and the docs' plot."""

import json
from dataclasses import asdict

import pytest
import yaml

from data.errors import UserError
from docs import plot_rounds
from pipeline.reporting.card import model_card
from pipeline.reporting.charts import charts
from pipeline.reporting.comparison import sweep_table
from pipeline.reporting.diagnoses import diagnose
from pipeline.reporting.report import write_report
from pipeline.reporting.results import held_out_table, result_metric
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import FORMAT_VERSION
from tests.support import configure, write_rows


def stored(folder, mode, kl, reward):
    """The folder of a run with an evaluation at every tenth step. A reward of None applied to no sample."""
    figures = [
        ({} if r is None else {"reward": r, "reward_stderr": 0.02}) | {"kl": k, "length": 50.0, "finished": 1.0}
        for k, r in zip(kl, reward, strict=True)
    ]
    summary = {"format_version": FORMAT_VERSION, "status": "finished", "data": {"train": {}}}
    summary |= {"eval_before": figures[0], "eval": figures[-1]}
    if mode == "iterative":
        summary["rounds"] = [{"round": at, "eval": entry} for at, entry in enumerate(figures)]
    lines = [
        {"step": 10 * at, "train/loss": 0.1, "train/reward": 0.3} | {f"eval/{k}": v for k, v in entry.items()}
        for at, entry in enumerate(figures)
    ]
    last = folder / "rounds" / str(len(figures) - 1) if mode == "iterative" else folder
    last.mkdir(parents=True)
    write_rows(last / "replies.jsonl", [{"prompt": "Why?", "reference": "So.", "policy": "The last reply."}])
    write_rows(folder / "metrics.jsonl", lines)
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(configure(f"mode={mode}", "reward=exact"))))
    return StoredRun.read(folder)


@pytest.mark.parametrize("mode", ["grpo", "iterative"])
def test_a_last_evaluation_without_a_reward_is_shown_and_no_earlier_one_stands_in_for_it(mode, tmp_path):
    run = stored(tmp_path / "run", mode, [0.0, 2.0, 80.0], [0.4, 0.6, None])
    (trace,) = charts([run])[0]["data"]
    assert (trace["x"], trace["y"]) == ([0, 2], [0.4, 0.6])
    assert [found.seen for found in diagnose(run)] == ["The held-out KL is 80.0 nats on completions of 50 tokens."]
    assert result_metric(run, None) is None and "eval/reward" not in sweep_table("", [run]).header
    assert 0.4 in [cell for row in held_out_table(run.summary).rows for cell in row]
    assert "80.0000" in model_card(run.config, run.summary)
    write_report(run.folder)
    assert "The last reply." in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("mode", ["grpo", "iterative"])
def test_a_run_with_no_held_out_reward_has_a_report_and_is_refused_by_the_plot(mode, tmp_path):
    run = stored(tmp_path / "run", mode, [0.0, 8.0, 20.0], [None] * 3)
    write_report(run.folder)
    assert diagnose(run) == [] and "Held-out reward against KL" not in [chart["title"] for chart in charts([run])]
    with pytest.raises(UserError, match="has no held-out reward"):
        plot_rounds.mean_curve([run.folder])


def test_the_plot_has_a_line_for_rounds_and_one_through_the_means_of_grpos_seeds(tmp_path):
    rounds = stored(tmp_path / "rounds", "iterative", [0.0, 3.0, 7.0], [0.4, 0.8, 0.9]).folder
    seeds = [stored(tmp_path / f"seed={at}", "grpo", [0.0, 2.0 + at], [0.5, 0.5 + at / 4]).folder for at in range(3)]
    picture = str(tmp_path / "plot.png")
    plot_rounds.main([picture, f"DPO={rounds}", f"GRPO={seeds[0]}"])
    plot_rounds.main([picture, *(f"GRPO={folder}" for folder in seeds)])  # replaces one line, and keeps the other
    (axes,) = plot_rounds.plot(plot_rounds.read_points(tmp_path / "plot.csv")).axes
    assert {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in axes.containers} == {
        "DPO": [[0, 0.4], [3, 0.8], [7, 0.9]],
        "GRPO": [[0, 0.5], [3, 0.75]],
    }
    with pytest.raises(SystemExit, match="not evaluated at the same steps"):
        plot_rounds.main([picture, f"All={rounds}", f"All={seeds[0]}"])

"""log.txt, and the speed and memory that each step logs."""

import re
import signal

import psutil
import pytest

from data.errors import UserError
from pipeline.runs.stored import read_lines


def logged_steps(result):
    text = (result.folder / "log.txt").read_text()
    return [int(step) for step in re.findall(r"^\d{4}-\d\d-\d\d [\d:]{8}  step (\d+)  train/", text, re.MULTILINE)]


def test_the_log_holds_what_was_said_each_step_and_every_attempt(run, stop_at):
    stopped = stop_at(2, "train.max_steps=3", number=signal.SIGTERM)
    first = (stopped.folder / "log.txt").read_text()
    assert "Data: 16 training" in first and "SIGTERM" in first and logged_steps(stopped) == [1, 2]
    again = run("train.max_steps=3", folder="stopped")
    assert (again.folder / "log.txt").read_text().startswith(first) and logged_steps(again) == [1, 2, 3]


def test_a_crash_leaves_its_traceback_and_a_refusal_leaves_the_log_as_it_was(run, stop_at):
    log = stop_at(2, "train.save_every=1").folder / "log.txt"
    before = log.read_text()
    assert "Traceback" in before and "hooks.Crash" in before
    with pytest.raises(UserError, match="other settings"):
        run("mode.beta=0.5", folder="stopped")
    assert log.read_text() == before


def test_each_step_logs_its_tokens_over_its_seconds_and_the_memory(run):
    result = run("mode=sft")
    lines, work = read_lines(result.folder / "metrics.jsonl"), result.summary["work"]
    speeds = [line["train/tokens_per_second"] for line in lines]
    assert len(speeds) == 2 and min(speeds) <= work["tokens"] / work["seconds"] * 1.001 <= max(speeds) * 1.002
    resident = psutil.Process().memory_info().rss / 1e9
    assert [line["train/memory_gb"] for line in lines] == pytest.approx([resident] * 2, rel=0.2)

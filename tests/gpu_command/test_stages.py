"""The stages of `make gpu`: their order and their verdicts on scripted workers, and the real jobs on a tiny model."""

import json
from dataclasses import asdict

import pytest

from benchmarks.gpu import ours, races, stages, theirs
from benchmarks.gpu.report import Failure, Report
from benchmarks.sides import AGREEMENT, Tuning, Workload, largest_gap

CURVES = {"losses": [0.693, 0.68], "norms": [5.0, 4.0]}


class Scripted:
    """Stands in for a worker. `faults` may answer a job in its place."""

    alive = True

    def __init__(self, log, faults):
        self.log, self.faults, self.job = log, faults, None

    def start(self, job, *arguments):
        self.job = job.removeprefix("benchmarks.gpu."), arguments

    def result(self, until):
        (job, arguments), self.job = self.job, None
        return self.faults(job, *arguments) or self.answer(job, *arguments)

    def call(self, until, job, *arguments):
        self.start(job, *arguments)
        return self.result(until)

    def stop(self):
        self.job = None

    def output(self):
        return ""

    def answer(self, job, *arguments):
        if job == "suite:run":
            self.log.with_suffix(".jsonl").write_text(json.dumps(["test_a", {"outcome": "passed"}]))
            return 0
        if job == "theirs:run":
            size, stored = arguments[1]["micro_batch"], arguments[1]["precomputed"]
            times = {"reference_seconds": 2 * stored, "step_seconds": 12 - size / 8 - 3 * stored}
            return None if size > 32 else CURVES | times | {"peak_gb": size + 18 - 10 * stored, "run_seconds": 20}
        return {
            "machine:describe": {"device": "H100", "cores": 1, "bf16": True, "versions": {"liger-kernel": "1"}},
            "ours:run": CURVES | {"reference_seconds": 1, "step_seconds": 2.5, "peak_gb": 30, "run_seconds": 8},
            "ours:run_without_graphs": CURVES | {"step_seconds": 1},
            "ours:profile": {"busy_ms": 1, "launches": 1},
            "ours:plan": {"planned": {"peak_gb": 2}, "measured_gb": 1},
        }.get(job, {})


def run_stages(folder, faults=lambda *_: None):
    report = Report(folder / "gpu.json", folder, rehearsal=False)
    stages.Stages(report, folder, 480, lambda name, **_: Scripted(folder / f"{name}.log", faults)).run(rehearsal=False)
    return report, [name for name in report.stages if not report.passed(name)]


def test_speed_is_against_trls_fastest_run_and_memory_against_its_fastest_with_a_live_reference(tmp_path):
    report, failed = run_stages(tmp_path)
    race = report.stages["large batch race"]
    assert (failed, race["speed"], race["memory"], race["speed_with_loading"]) == ([], (2 + 5) / 3.5, 30 / 34, 2.5)
    assert "micro-batch 32, grouped, precomputed, liger" in race["result"]
    order = list(report.stages)
    assert order.index("hybrid agreement") < order.index("tests") < order.index("DPO race") < order.index("DPO profile")


@pytest.mark.parametrize("norm", [4.01, float("nan")])
def test_a_model_on_which_the_sides_differ_is_not_raced_and_the_rest_goes_on(norm, tmp_path):
    def faults(job, workload=None, *_):
        return job == "theirs:run" and "/DPO/" in workload["file"] and CURVES | {"norms": [5.0, norm]}

    report, failed = run_stages(tmp_path, faults)
    assert failed == ["DPO agreement", "DPO agreement without Liger"]
    assert "DPO race" not in report.stages and "The DPO race, since" in str(report.not_run)
    assert all(map(report.passed, ["DPO profile", "hybrid race", "plan for QLoRA"]))


def test_where_liger_fails_that_is_a_failure_and_the_race_goes_on_without_it(tmp_path):
    def faults(job, *arguments):
        if job == "theirs:run" and arguments[1]["liger"] and "hybrid" in arguments[0]["model"]:
            raise Failure("no kernel")

    report, failed = run_stages(tmp_path, faults)
    assert failed == ["hybrid agreement"] and report.stages["hybrid agreement"]["error"] == ["no kernel"]
    assert "liger" in report.stages["DPO race"]["result"] and "liger" not in report.stages["hybrid race"]["result"]


def test_a_further_setting_on_which_trl_fails_is_named_and_the_race_stands(tmp_path):
    def faults(job, *arguments):
        if job == "theirs:run" and arguments[1]["continuous"]:
            raise Failure("no kernel")

    report, failed = run_stages(tmp_path, faults)
    assert failed == [] and len(report.stages["GRPO race"]["TRL"]) == 1 and "failed: no kernel" in str(report.not_run)


@pytest.mark.parametrize(
    ("slow_job", "last", "left_out"),
    [("ours:plan", "plan for AdamW", "The plan for QLoRA"), ("suite:run", "tests", "The hybrid race")],
)
def test_stages_that_the_deadline_leaves_no_time_for_are_named(slow_job, last, left_out, tmp_path):
    report = Report(tmp_path / "gpu.json", tmp_path, rehearsal=False)

    def faults(job, *_):
        report.started -= 480 * (job == slow_job)

    stages.Stages(report, tmp_path, 480, lambda name, **_: Scripted(tmp_path / f"{name}.log", faults)).run(False)
    assert list(report.stages)[-1] == last and f"{left_out}, for want of time." in report.not_run


@pytest.mark.parametrize("outcome", ["failed", "not finished", "skipped"])
def test_the_tests_pass_only_if_some_ran_and_none_failed_or_was_cut_off(outcome, tmp_path):
    def faults(job, *_):
        if job == "suite:run":
            (tmp_path / "tests-0.jsonl").write_text(json.dumps(["test_a", {"outcome": outcome, "reason": "why"}]))
            return 1

    report, failed = run_stages(tmp_path, faults)
    assert failed == ["tests"] and ("test_a: why." in report.not_run) == (outcome == "skipped")


@pytest.mark.parametrize(
    ("times", "tried"),
    [
        ({16: 5, 32: 4, 64: 3}, [16, 16, 32, 64]),
        ({16: 5, 32: 6, 8: 4, 4: 9}, [16, 16, 32, 8, 4]),
        ({4: 5, 2: 6}, [16, 8, 4, 4, 8, 2]),
        ({}, [16, 8, 4, 2, 1]),
    ],
    ids=["larger", "smaller", "only small ones fit", "none fits"],
)
def test_trl_tries_micro_batches_while_they_gain(times, tried):
    calls, workload = [], Workload("dpo", "", "", 64, 512, True)
    races.search(Tuning(16), workload, lambda tuning: calls.append(tuning) or times.get(tuning.micro_batch))
    assert [tuning.micro_batch for tuning in calls] == tried
    assert sum(tuning.precomputed for tuning in calls) == bool(times)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_real_jobs_agree_and_give_their_figures(rank, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry
    workload = asdict(Workload("dpo", str(tmp_path / "random-tiny"), str(tmp_path / "rows.jsonl"), 2, 64, False))
    ours.write_inputs(workload, 8, 0.05)
    workload |= {"shuffle": False, "file": str(tmp_path / "check.jsonl"), "lora_rank": rank}
    a, b = ours.run(workload), theirs.run(workload, asdict(Tuning(precomputed=True)))
    assert largest_gap(a["losses"] + a["norms"], b["losses"] + b["norms"]) < AGREEMENT["fp32"]
    assert len(a["losses"]) == 3 and a["reference_seconds"] > 0 and b["reference_seconds"] > 0
    profile = ours.profile(workload)
    assert all(profile["ms_by_kind"][kind] > 0 for kind in ("matrix products", "attention", "optimizer"))
    assert len(profile["longest"]) == 25

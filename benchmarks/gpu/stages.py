"""The stages of `make gpu`, in their order, each with the time by which it must end.

Nothing is timed while the tests run. They share the GPU only with the check that both sides compute the same.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu import suite
from benchmarks.gpu.races import RACES, REHEARSED_RACES, Race, comparison, search, training_seconds
from benchmarks.gpu.report import Failure, Figures, Report
from benchmarks.gpu.worker import Worker
from benchmarks.sides import AGREEMENT, GROUPED, Tuning, Workload, curves_gap, our_warnings

TESTS = "tests/gpu"
_OURS, _THEIRS = "benchmarks.gpu.ours", "benchmarks.gpu.theirs"
_ROOM_FOR_BOTH_GB = 64
# A step of AdamW moves a large model's scores far. At a higher rate, rounding would decide its later losses.
_CHECKED_LR = 1e-6


_AGREED_BY, _DONE_BY = 0.56, 0.98  # as shares of the whole time. The rest is for clearing up.
PROFILED = ("DPO", "large batch")
# A race's name, and the settings with which its plan is checked.
PLANS = {
    "AdamW": ("large batch", []),
    "QLoRA": ("large batch", ["model.quantization=nf4", "model.lora.rank=16"]),
    "adamw_8bit": ("large batch", ["train.optimizer=adamw_8bit"]),
    "adamw_bf16": ("large batch", ["train.optimizer=adamw_bf16"]),
    "hybrid": ("hybrid", []),
}


class Stages:
    def __init__(self, report: Report, scratch: Path, seconds: float, new_worker: Callable[..., Worker]) -> None:
        self.report, self.scratch, self.seconds, self.new_worker = report, scratch, seconds, new_worker
        self.ours, self.theirs = new_worker("ours"), new_worker("theirs")
        self.machine: Figures = {}
        self.liger: dict[str, bool] = {}  # for each race in which the sides agree, whether TRL did so with Liger

    def run(self, rehearsal: bool) -> None:
        self.theirs.start(f"{_THEIRS}:warm_up")
        with self.stage("machine", _AGREED_BY) as (figures, until):
            figures |= self.ours.call(until, "benchmarks.gpu.machine:describe")
            self.machine, figures["result"] = figures, figures["device"]
            if figures["device"] == "cpu" and not rehearsal:
                raise Failure("PyTorch finds no GPU. `make gpu-rehearsal` runs these stages on a CPU.")
        if not self.report.passed("machine"):
            self.report.not_run.append("All other stages.")
            return
        self.note_missing_kernels()
        races = {race.name: race for race in (REHEARSED_RACES if rehearsal else RACES)}
        testers = self.start_tests()
        for race in races.values():
            self.prepare(race)
        self.finish_tests(testers)
        for race in races.values():
            self.race(race)
        self.theirs.stop()
        later = {f"{name} profile": (name, partial(self.profile, races[name])) for name in PROFILED}
        later["DPO without graphs"] = "DPO", partial(self.without_graphs, races["DPO"])
        for name, (race_name, settings) in PLANS.items():
            later[f"plan for {name}"] = race_name, partial(self.plan, races[race_name], settings)
        for name, (race_name, work) in later.items():
            if self.needs(f"{race_name} inputs", name) and self.has_time_for(name, later):
                with self.stage(name, _DONE_BY) as (figures, until):
                    work(figures, until)

    @contextmanager
    def stage(self, name: str, share: float) -> Iterator[tuple[Figures, float]]:
        """A stage's figures, and the time by which it must end."""
        with self.report.stage(name) as figures:
            yield figures, self.report.started + share * self.seconds

    def needs(self, stage: str, what: str) -> bool:
        if not self.report.passed(stage):
            self.report.not_run.append(f"The {what}, for want of the stage '{stage}'.")
        return self.report.passed(stage)

    def note_missing_kernels(self) -> None:
        if missing := [name for name in ("fla-core", "causal-conv1d") if name not in self.machine["versions"]]:
            self.report.not_run.append(f"TRL with {' and '.join(missing)}, which would speed up its delta nets.")
        if "liger-kernel" not in self.machine["versions"]:
            self.report.not_run.append("TRL with Liger's kernels, which are not installed.")
        if self.machine["device"] == "cpu":
            self.report.not_run.append("Any GPU kernel, ours or Liger's: a rehearsal's figures say nothing of a GPU.")
        carried, own = self.report.stages.get("wheels", {}).get("cuda"), self.machine["versions"].get("cuda")
        if carried and own and carried.split(".")[0] != own.split(".")[0]:
            self.report.not_run.append(f"bitsandbytes' kernels, which need `make wheels GPU_CUDA={own}`.")
        if not self.machine["bf16"]:
            self.report.not_run.append("The races in bf16, which this GPU lacks. They run in fp32.")

    def start_tests(self) -> list[Worker]:
        count = min(max(self.machine["cores"] // 2, 1), 8)
        # Their kernels are small, and each pool of compilers would import torch again.
        alone = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        testers = [self.new_worker(f"tests-{share}", **alone) for share in range(count)]
        for share, tester in enumerate(testers):
            folder = tester.log.with_suffix("")
            tester.start(f"{suite.__name__}:run", TESTS, share, count, f"{folder}.jsonl", str(folder))
        return testers

    def finish_tests(self, testers: list[Worker]) -> None:
        with self.stage("tests", _AGREED_BY) as (figures, until):
            tests, problems = figures.setdefault("tests", {}), []
            for tester in testers:
                try:
                    if tester.result(until) not in (0, 1):  # 1 says that tests failed, and those are named
                        problems.append(tester.output()[-3000:])
                except Failure as failure:
                    problems.append(str(failure))
                tester.stop()
                tests |= suite.outcomes(tester.log.with_suffix(".jsonl"))
            passed = sum(test["outcome"] == "passed" for test in tests.values())
            skipped = sum(test["outcome"] == "skipped" for test in tests.values())
            figures["result"] = f"Of {len(tests)}, {passed} passed and {skipped} were skipped."
            for name, test in tests.items():
                if test["outcome"] == "skipped":
                    self.report.not_run.append(f"{name}: {test['reason']}.")
                elif test["outcome"] != "passed":
                    problems.append(f"{name}: {test['outcome']}")
            if problems or not passed:
                raise Failure("\n".join(problems) or "No test ran.")

    def workload(self, race: Race, rows: str = "rows", **changes: Any) -> dict[str, Any]:
        model, file = str(self.scratch / race.model), str(self.scratch / race.name / f"{rows}.jsonl")
        workload = Workload(race.mode, model, file, race.batch_size, race.max_length, self.machine["bf16"])
        return asdict(workload) | {"lora_rank": race.lora_rank, "new_tokens": race.new_tokens} | changes

    def prepare(self, race: Race) -> None:
        """Write a race's inputs, and check that the sides agree. If they do not with Liger, they may without."""
        with self.stage(f"{race.name} inputs", _AGREED_BY) as (figures, until):
            figures |= {name: getattr(race, name) for name in ("mode", "model", "rows", "batch_size", "lora_rank")}
            figures |= self.ours.call(until, f"{_OURS}:write_inputs", self.workload(race), race.rows, race.scale)
        if not self.needs(f"{race.name} inputs", f"{race.name} agreement"):
            return
        has_liger = "liger-kernel" in self.machine["versions"]
        for liger in (True, False) if has_liger else (False,):
            name = f"{race.name} agreement{'' if liger else ' without Liger'}"
            with self.stage(name, _AGREED_BY) as (figures, until):
                self.agree(race, liger, figures, until)
                self.liger[race.name] = liger
            if self.report.passed(name):
                return
            self.theirs.stop()  # Liger's changes to transformers last
            if not self.ours.alive:  # the fault was not Liger's
                return

    def agree(self, race: Race, liger: bool, figures: Figures, until: float) -> None:
        if self.theirs.job:
            self.theirs.result(until)
        replays = race.mode == "grpo"  # TRL then trains on our samples
        side_by_side = self.machine.get("memory_gb", _ROOM_FOR_BOTH_GB) >= _ROOM_FOR_BOTH_GB and not replays
        for precision in ["fp32"] * race.in_fp32_too + ["bf16"] if self.machine["bf16"] else ["fp32"]:
            settings: Figures = {"batch_size": 2, "lr": _CHECKED_LR, "shuffle": False, "bf16": precision == "bf16"}
            settings |= {"same_samples": str(self.scratch / "samples.jsonl"), "new_tokens": 16} if replays else {}
            workload = self.workload(race, "check", **settings)
            exact = workload | {"bf16": False}  # TRL's bf16 passes miss its smallest updates
            their_job = (f"{_THEIRS}:run", exact, asdict(Tuning(8 if replays else 1, liger=liger)))
            if side_by_side:
                self.theirs.start(*their_job)
            ours = self.run_ours(until, "run", workload)
            theirs = self.theirs.result(until) if side_by_side else self.theirs.call(until, *their_job)
            if theirs is None:
                raise Failure("TRL ran out of memory on a single pair.")
            gap = curves_gap(race.mode, ours, theirs)
            figures[precision] = {"gap": gap, "preftune": ours, "TRL": theirs}
            figures["result"] = f"{figures.get('result', '')} They differ by {gap:.3%} in {precision}.".strip()
            if not gap < AGREEMENT[precision]:
                raise Failure(f"The sides' losses or gradient norms differ by more than {AGREEMENT[precision]:.1%}.")

    def run_ours(self, until: float, job: str, *arguments: Any) -> Figures:
        return self.ours.call(until, f"{_OURS}:{job}", *arguments) | {"warnings": our_warnings(self.ours.output())}

    def profile(self, race: Race, figures: Figures, until: float) -> None:
        figures |= self.run_ours(until, "profile", self.workload(race))
        figures["result"] = f"A step is {figures['busy_ms']:.0f} ms in {figures['launches']} kernels."

    def without_graphs(self, race: Race, figures: Figures, until: float) -> None:
        """The host's time for a step, as on several ranks."""
        figures |= self.run_ours(until, "run_without_graphs", self.workload(race), ["train.max_steps=16"])
        figures["result"] = f"A step takes {1e3 * figures['step_seconds'] / len(figures['losses']):.0f} ms."

    def race(self, race: Race) -> None:
        if race.name not in self.liger:
            self.report.not_run.append(f"The {race.name} race, since the sides were not seen to agree.")
        elif self.has_time_for(f"{race.name} race", [f"{other.name} race" for other in RACES]):
            with self.stage(f"{race.name} race", _DONE_BY) as (figures, until):
                self.run_race(race, figures, until)

    def run_race(self, race: Race, figures: Figures, until: float) -> None:
        figures["preftune"] = ours = self.run_ours(until, "run", self.workload(race))
        trials: list[Figures] = figures.setdefault("TRL", [])
        longest = 0.0

        def seconds(tuning: Tuning) -> float | None:
            nonlocal longest
            started, is_extra = self.report.elapsed, "speed" in figures
            if is_extra and started + 1.3 * longest > race.tuned_by * self.seconds:
                self.report.not_run.append(f"A {race.name} run of TRL with {tuning}, for want of time.")
                return None
            try:
                trial = self.theirs.call(until, f"{_THEIRS}:run", self.workload(race), asdict(tuning))
            except Failure as failure:
                if not is_extra:
                    raise
                self.report.not_run.append(f"A {race.name} run of TRL with {tuning}, which failed: {failure}"[-1500:])
                return None
            trials.append({"settings": str(tuning), "fits": bool(trial)} | (trial or {}))
            figures.update(comparison(ours, trials))
            self.report.write()
            longest = max(longest, self.report.elapsed - started)
            return trial and training_seconds(trial)

        start = Tuning(race.first_micro_batch, grouped=race.mode in GROUPED, liger=self.liger[race.name])
        search(start, Workload(**self.workload(race)), seconds)
        if "speed" not in figures:
            raise Failure("TRL finished no run.")

    def has_time_for(self, name: str, alike: Iterable[str]) -> bool:
        """Whether 1.5 times the quickest of the stages like this one would fit, or else whether any time is left."""
        taken = [self.report.stages[title]["seconds"] for title in alike if title in self.report.stages]
        if self.report.elapsed + 1.5 * min(taken, default=0) > _DONE_BY * self.seconds:
            self.report.not_run.append(f"The {name}, for want of time.")
            return False
        return True

    def plan(self, race: Race, settings: list[str], figures: Figures, until: float) -> None:
        figures["settings"] = settings
        figures |= self.run_ours(until, "plan", self.workload(race), [*settings, "train.max_steps=2"])
        planned, measured = figures["planned"]["peak_gb"], figures["measured_gb"]
        figures["result"] = f"It plans {planned:.2f} GB against {measured:.2f} ({planned / measured - 1:+.0%})."

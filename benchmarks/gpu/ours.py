"""preftune's jobs: the inputs of both sides, a run, its profile and its plan. Runs go through the real command."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import train
from benchmarks import rows, synthetic
from benchmarks.gpu.machine import measured
from benchmarks.profile import kernel_times, profiled, time_by_kind, timed
from benchmarks.sides import Workload, overrides, read_run
from pipeline import fit, job
from pipeline.evaluation import examples
from trainers.models.files import ModelFiles
from trainers.scoring import executor
from trainers.training import loop
from trainers.training.sequence_trainer import SequenceTrainer

_CHECKED_ROWS = 6
_LONGEST_KERNELS = 25


def write_inputs(workload: dict[str, Any], count: int, scale: float) -> dict[str, Any]:
    """Write the model, which its folder's name stands for, the rows, and beside them the first ones as check.jsonl."""
    work = Workload(**workload)
    model, file = Path(work.model), Path(work.file)
    if not model.exists():
        synthetic.write_model(model.name, model, "cuda" if torch.cuda.is_available() else "cpu")
    file.parent.mkdir(exist_ok=True)
    files, made_up = ModelFiles(str(model), "the model"), synthetic.write_pairs(file, 3 * count, scale)
    drawn = rows.draw_pairs(
        [made_up], count, files.tokenizer(), work.max_length - work.new_tokens * (work.mode == "grpo")
    )
    others = {"sft": rows.targets(drawn.rows), "grpo": [{"prompt": row["prompt"]} for row in drawn.rows]}
    rows.write_rows(file, table := others.get(work.mode, drawn.rows))
    rows.write_rows(file.with_name("check.jsonl"), table[:_CHECKED_ROWS])
    return {
        "parameters": files.weights(torch.float32, empty=True).num_parameters(),
        "prompt_tokens": sum(len(example.prompt) for example in drawn.examples),
        "reply_tokens": sum(len(reply.ids) for example in drawn.examples for reply in example.responses),
    }


def _command(workload: dict[str, Any], settings: Sequence[str], folder: Path) -> dict[str, Any]:
    """The summary of `train.py`, with empty caches. It writes no report, and no model, which outlasts the steps."""
    folders = [f"run_dir='{folder / 'run'}'", f"cache_dir='{folder / 'cache'}'"]
    arguments = ["train.py", *overrides(Workload(**workload)), *folders, *settings]
    with (
        patch.object(sys, "argv", arguments),
        patch.object(fit, "save_results", lambda *_: None),
        patch.object(job, "try_write_report", lambda _: None),
    ):
        train.main()
    return json.loads((folder / "run" / "summary.json").read_text())


def run(workload: dict[str, Any], settings: Sequence[str] = ()) -> dict[str, Any]:
    seconds = {"reference": 0.0}
    with TemporaryDirectory() as scratch, patch.object(loop, "StepCost", wraps=loop.StepCost) as costs:
        with measured() as figures, timed(examples, "score_reference", "reference", seconds):
            summary = _command(workload, settings, Path(scratch))
        curves = read_run(Workload(**workload), Path(scratch) / "run")
    times = {"reference_seconds": seconds["reference"], "step_seconds": summary["work"]["seconds"]}
    times["median_step_seconds"] = median_low(call.args[-1] for call in costs.call_args_list)
    return times | figures | curves | {"layout": summary["layout"], "estimate": summary.get("memory")}


def run_without_graphs(workload: dict[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    with patch.object(executor, "captured_body", lambda scorer: None):
        return run(workload, settings)


def profile(workload: dict[str, Any]) -> dict[str, Any]:
    """Where the second step's time on the device goes: by kind of operation, and in the longest kernels."""
    profiler, on_gpu = torch.profiler.profile(), torch.cuda.is_available()
    with patch.object(SequenceTrainer, "queue", profiled(SequenceTrainer.queue, profiler)):
        run(workload, ["train.max_steps=2"])
    events = profiler.key_averages()
    kernels = kernel_times(events, on_gpu)
    if not kernels:
        sys.exit("The profiler recorded no kernel. On a GPU it needs CUPTI, and the right to use it.")
    longest = sorted(kernels, reverse=True)[:_LONGEST_KERNELS]
    return {
        "busy_ms": sum(time for time, _, _ in kernels) / 1e3,
        "launches": sum(count for _, count, _ in kernels),
        "ms_by_kind": {kind: time / 1e3 for kind, time in time_by_kind(events, on_gpu).most_common()},
        "longest": [f"{time / 1e3:.2f} ms in {count} calls of {name[:150]}" for time, count, name in longest],
    }


def plan(workload: dict[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    """What `task=plan` says of a run, and how far that is from the run's peak. No other process may use the GPU."""
    with TemporaryDirectory() as scratch:
        planned = _command(workload, [*settings, "task=plan"], Path(scratch))["plan"]
    figures, context = run(workload, settings), 0.0
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        context = (total - free - torch.cuda.memory_reserved()) / 1e9
    return {"planned": planned, "measured_gb": figures["peak_gb"] + context, "run": figures}

"""How near `task=plan` comes to the peak that a run really has: python -m benchmarks.memory

Each case is planned, and then trained for a few steps of DPO in a process of its own. On a CPU the peak is its
resident memory. On a GPU it is the most that PyTorch reserved, which leaves out the CUDA context.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.sides import ROOT, run_process
from benchmarks.synthetic import HYBRID, MODELS, SMOLLM2, write_model, write_pairs

CASES = {
    "adamw": [],
    "adamw_8bit": ["train.optimizer=adamw_8bit"],
    "adamw_bf16": ["train.optimizer=adamw_bf16"],
    "lora": ["model.lora.rank=16"],
    "qlora": ["model.lora.rank=16", "model.quantization=nf4"],
}
MOST_ERROR = 0.15


def compare(overrides: list[str], scratch: Path) -> tuple[float, float, str]:
    """The planned and the measured peak in GB, and the phase that the plan has it in."""
    with TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        summary_file = folder / "run" / "summary.json"
        arguments = ["train.py", *overrides, f"run_dir='{summary_file.parent}'", f"cache_dir='{folder}'"]
        subprocess.run([sys.executable, *arguments, "task=plan"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        plan = json.loads(summary_file.read_text())["plan"]
        _, resident = run_process(arguments, folder / "log", folder)
        summary = json.loads(summary_file.read_text())
    return plan["peak_gb"], summary["speed"].get("peak_gpu_gb", resident), plan["phase"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMOLLM2, HYBRID], help=f"hub ids, folders or any of {MODELS}")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    options, worst = parser.parse_args(), 0.0
    print("| Model | Case | Phase | Planned | Measured | Error |\n|---|---|---|---|---|---|")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        data = ["data=local", f"data.path='{write_pairs(scratch / 'pairs.jsonl', 64)}'", "data.eval_fraction=0"]
        for model in options.models:
            path = write_model(model, scratch / model) if model in MODELS else model
            for case in options.cases:
                overrides = [f"model.path='{path}'", *data, "train.max_steps=2", *CASES[case], *options.set]
                planned, measured, phase = compare(overrides, scratch)
                worst = max(worst, abs(error := planned / measured - 1))
                print(
                    f"| {model} | {case} | {phase} | {planned:.2f} GB | {measured:.2f} GB | {error:+.0%} |", flush=True
                )
    if worst > MOST_ERROR:
        sys.exit(f"The plan is off by {worst:.0%}, more than {MOST_ERROR:.0%}.")


if __name__ == "__main__":
    main()

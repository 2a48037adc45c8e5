"""Every feature's seconds, through the command, through Python and in TRL, at a small size and at ten times that.

The command and TRL are whole processes with empty caches. Python is a call in this process, which has done its
imports, as in a notebook. The default model is small, so that the time around the matrix products shows.
"""

import argparse
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import preftune
from benchmarks import rows, synthetic
from benchmarks.rows import Row
from benchmarks.sides import ROOT, Tuning, Workload, ask_trl, checksum, overrides
from conf.schema import Config, Lora, Model
from trainers.models.files import ModelFiles
from trainers.models.precision import compute_precision

_LONG_ROW, _QUESTION = 8000, "what is the time of day\n"
_LAST_STEP = "PREFTUNE_BENCH_LAST_STEP"
_tunings: dict[str, Tuning] = {}


@dataclass(frozen=True)
class Feature:
    table: Callable[[Sequence[Row]], Sequence[Row]] = list  # its rows, from as many pairs
    workload: dict[str, Any] = field(default_factory=dict)  # how it differs from DPO
    settings: tuple[str, ...] = ()  # further overrides
    peer: str | None = "train"  # TRL's action in benchmarks/peer.py, if it has the feature
    size: int = 8  # the small size, in rows or in questions


_ROUNDS = ("mode.rounds=2", "mode.samples=4", "sampling.max_new_tokens=32", "reward=function")
FEATURES = {
    "SFT": Feature(rows.targets, {"mode": "sft"}),
    "DPO": Feature(),
    "KTO": Feature(rows.labelled, {"mode": "kto"}),
    "reward model": Feature(workload={"mode": "reward"}),
    "ranked lists": Feature(lambda pairs: rows.ranked(pairs, len(pairs)), {"batch_size": 1}, size=2),
    "LoRA": Feature(workload={"lora_rank": 16}),
    "QLoRA": Feature(workload={"lora_rank": 16, "nf4": True}),
    "iterative rounds": Feature(
        lambda pairs: [{"prompt": pair["prompt"]} for pair in pairs],
        {"mode": "iterative"},
        (*_ROUNDS, f"reward.function={checksum.__module__}:{checksum.__name__}"),
        peer=None,
    ),
    "evaluation": Feature(settings=("task=eval", "train.show_replies=0"), peer="evaluate"),
    "inspection": Feature(settings=("task=inspect",), peer=None, size=500),
    "plan": Feature(settings=("task=plan",), peer=None, size=500),
    "chat": Feature(peer=None, size=1),
    "export": Feature(workload={"lora_rank": 16}, settings=("train.max_steps=1",), peer=None),
    "resuming": Feature(workload={"batch_size": 2}, settings=("callbacks=[benchmarks.features:stop]",), peer="resume"),
    "rows of 8,000 tokens": Feature(
        lambda pairs: synthetic.long_targets(len(pairs), _LONG_ROW),
        {"mode": "sft", "batch_size": 1, "max_length": 8192},
        size=1,
    ),
}


def stop(step: int, metrics: Any, model: Any) -> None:
    """A callback that interrupts the run at the step that the environment names."""
    if str(step) == os.environ.get(_LAST_STEP):
        signal.raise_signal(signal.SIGINT)


def timed_process(arguments: Sequence[str], typed: str = "", **environment: str) -> tuple[float, float]:
    """Its seconds, and the longest time for which it printed nothing."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    times, output = [time.perf_counter()], b""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, **pipes) as process:
        assert process.stdin and process.stdout
        process.stdin.write(typed.encode())
        process.stdin.close()
        while text := os.read(process.stdout.fileno(), 1 << 16):
            output += text
            times.append(time.perf_counter())
    if process.returncode and not environment:
        sys.exit(f"This failed: python {' '.join(arguments)}\n{output.decode()[-3000:]}")
    times.append(time.perf_counter())
    return times[-1] - times[0], max(later - earlier for earlier, later in pairwise(times))


@dataclass
class Case:
    """A feature at one size, in a scratch folder of its own."""

    name: str
    size: int
    workload: Workload
    folder: Path

    def arguments(self) -> list[str]:
        """The overrides of the timed call. Whatever that call needs is made here, in place of earlier results."""
        shutil.rmtree(ours := self.folder / "ours", ignore_errors=True)
        model, run = f"model.path='{self.workload.model}'", f"run_dir='{ours / 'run'}'"
        if self.name == "chat":
            return ["task=chat", model, "sampling.max_new_tokens=64"]
        arguments = [*overrides(self.workload), *FEATURES[self.name].settings, run, f"cache_dir='{ours / 'cache'}'"]
        if self.name == "evaluation":
            arguments.append(f"model.reference='{self.workload.model}'")
        if self.name == "iterative rounds":
            arguments.append(f"mode.prompts={self.size // 2}")
        if self.name in ("export", "resuming"):
            self._begin(arguments, ours)
        return ["task=export", run] if self.name == "export" else arguments

    def _begin(self, arguments: list[str], ours: Path) -> None:
        """Train an adapter to export, or half of the steps to resume."""
        if (begun := self.folder / "begun").exists():
            shutil.copytree(begun, ours)
            return
        halfway = {_LAST_STEP: str(self.size // self.workload.batch_size // 2)} if self.name == "resuming" else {}
        timed_process(["train.py", *arguments], **halfway)
        if halfway and not any((ours / "run" / "checkpoints").iterdir()):
            sys.exit("The run to resume left no checkpoint.")
        shutil.copytree(ours, begun)

    def command(self) -> tuple[float, float]:
        return timed_process(["train.py", *self.arguments()], _QUESTION * self.size * (self.name == "chat"))

    def python(self) -> float | None:
        if self.name == "chat":
            return None
        arguments = self.arguments()
        call = {"evaluation": preftune.evaluate, "inspection": preftune.inspect}.get(self.name, preftune.train)
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            call(*(argument for argument in arguments if argument not in ("task=eval", "task=inspect")))
        return time.perf_counter() - started

    def trl(self, table: Sequence[Row]) -> float | None:
        if not (action := FEATURES[self.name].peer):
            return None
        workload = self.workload
        if self.name == "ranked lists":
            pairs = rows.all_pairs(table)
            file = str(rows.write_rows(self.folder / "pairs.jsonl", pairs))
            workload = replace(workload, file=file, batch_size=len(pairs) // len(table))
        tuning = self._tuning(workload)
        (folder := self.folder / "trl").mkdir()

        def ask(action: str) -> float:
            request = [action, asdict(workload), asdict(tuning), str(folder / "cache"), str(folder)]
            return timed_process(["-m", "benchmarks.peer", json.dumps(request)])[0]

        if action == "resume":
            ask("begin")
        return ask(action)

    def _tuning(self, workload: Workload) -> Tuning:
        """TRL's fastest settings in trials on the feature's first case. Evaluation has no use for stored scores."""
        if self.name not in _tunings and workload.batch_size > 1:
            start = Tuning(2 if workload.mode == "kto" else 1)
            trials, *_ = ask_trl("search", workload, start, self.folder / "trials")
            _tunings[self.name] = Tuning(**trials[0][0])
        best = _tunings.get(self.name, Tuning())
        return replace(best, precomputed=False) if self.name == "evaluation" else best


def measure(name: str, size: int, files: ModelFiles) -> str:
    """One row of the table."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    feature = FEATURES[name]
    config = Config(model=Model(lora=Lora(rank=feature.workload.get("lora_rank", 0))))
    bf16 = compute_precision(config, device, files) == torch.bfloat16
    with TemporaryDirectory() as scratch:
        made_up = synthetic.write_pairs(Path(scratch) / "made-up.jsonl", 2 * size + 8)
        table = feature.table(rows.draw_pairs([made_up], size, files.tokenizer(), 512).rows)
        file = str(rows.write_rows(Path(scratch) / "rows.jsonl", table))
        workload = replace(Workload("dpo", files.path, file, 8, 1024, bf16), **feature.workload)
        case = Case(name, size, workload, Path(scratch))
        (command, silence), python, trl = case.command(), case.python(), case.trl(table)
    figures = (
        "" if value is None else f"{value:.1f}" for value in (command, python, trl, trl and trl / command, silence)
    )
    return f"| {name} | {size:,} | {' | '.join(figures)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="random-small", help=f"a hub id, a folder or {', '.join(synthetic.MODELS)}")
    parser.add_argument("--only", nargs="+", choices=FEATURES, help="the features to time; none: all")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="multiples of the small size")
    args = parser.parse_args(arguments)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as scratch:
        path = synthetic.model_path(args.model, Path(scratch))
        print("| Feature | Size | Command (s) | Python (s) | TRL (s) | TRL over the command | Longest silence (s) |")
        print("|---" * 7 + "|")
        for name in args.only or FEATURES:
            for scale in args.scales:
                size = scale * FEATURES[name].size
                print(measure(name, size, ModelFiles(path, "--model")), flush=True)


if __name__ == "__main__":
    main()

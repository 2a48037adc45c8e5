"""One piece of training, and running it in a process of its own on either side."""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parent.parent
AGREEMENT = {"fp32": 2e-3, "bf16": 5e-2}  # the largest relative gap between the sides' losses and gradient norms
GROUPED = ("dpo", "sft")  # by length. TRL refuses that for KTO, and sorts GRPO's samples itself.
WITHOUT_REFERENCE = ("sft", "reward", "distill")
SAMPLING = ("grpo", "distill")


@dataclass(frozen=True)
class Workload:
    """What both sides must do alike. The optimizer is AdamW at a constant rate, clipped at 1, without dropout."""

    mode: str
    model: str
    file: str
    batch_size: int  # rows of the file in an optimizer step
    max_length: int
    bf16: bool
    beta: float = 0.1
    lr: float = 1e-5
    shuffle: bool = True
    stands_for: int = 0  # in a trial, the rows of the run that is to be timed
    samples: int = 8  # in GRPO, to each row
    new_tokens: int = 64  # at most, in each of them
    turns: int = 1  # of each of them. With more, the model has the tools of benchmarks.agent.
    same_samples: str | None = None  # a file in which our side leaves its samples, for TRL's to train on
    lora_rank: int = 0  # on every linear layer of the blocks
    nf4: bool = False
    teacher: str | None = None  # in distillation
    images: bool = False  # whether each row has one. It is one tile, and the tower and the projector are frozen.

    @property
    def sequences(self) -> int:
        """What TRL's micro-batches of one step add up to."""
        return self.batch_size * (self.samples if self.mode == "grpo" else 1)


def checksum(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """GRPO's reward on both sides. It costs nothing and tells any two replies apart, so no group can be skipped."""
    return [zlib.crc32(repr(completion).encode()) / 2**32 for completion in completions]


@dataclass(frozen=True)
class Tuning:
    """What TRL may choose for its speed."""

    micro_batch: int = 1
    grouped: bool = False  # by length
    precomputed: bool = False  # its reference scores
    packed: bool = False  # SFT only
    liger: bool = False  # Liger's kernels, which need a GPU
    continuous: bool = False  # GRPO only: transformers' continuous batching, in place of `generate`
    fp32: bool = False  # where the workload is in bf16

    def __str__(self) -> str:
        return ", ".join([f"micro-batch {self.micro_batch}", *(k for k, on in asdict(self).items() if on is True)])


@dataclass
class Measured:
    seconds: float  # of the whole process
    peak_gb: float  # resident memory, or on a GPU the most that PyTorch reserved there
    step_seconds: float
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    sampled_tokens: int = 0
    equal_groups: float = 0  # the share of GRPO's groups whose rewards are all the same


def largest_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Relative to theirs. It is infinite if any number is not finite."""
    gaps = [abs(a / b - 1) if b else math.inf for a, b in zip(ours, theirs, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def curves_gap(mode: str, *sides: dict[str, Any]) -> float:
    """Between our `losses` and `norms` and theirs. GRPO's loss is about 0, so its gap is taken as an absolute one."""
    return largest_gap(*([loss + (mode == "grpo") for loss in side["losses"]] + side["norms"] for side in sides))


def run_process(arguments: list[str], log: Path, cache: Path) -> tuple[float, float]:
    """Its seconds and its peak resident memory in GB. It sees one GPU at most, and no earlier run's kernels."""
    settings = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    settings |= {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"), "TRITON_CACHE_DIR": str(cache / "triton")}
    with log.open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"This failed: python {' '.join(arguments)}\n{log.read_text()[-3000:]}")
    if usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:  # a child inherits its parent's peak
        print("  The next run's resident memory is an upper bound: the benchmark itself used as much.", file=sys.stderr)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def overrides(workload: Workload) -> list[str]:
    return [
        *(f"mode={workload.mode}", f"model.path='{workload.model}'", "data=local", f"data.path='{workload.file}'"),
        *("data.eval_fraction=0", f"data.max_length={workload.max_length}", f"data.shuffle={workload.shuffle}"),
        *(f"train.batch_size={workload.batch_size}", f"train.lr={workload.lr}", "train.schedule=constant"),
        *("train.final_state=false", "train.measure_drift=false"),  # as TRL saves no optimizer, and measures nothing
        *("train.epochs=1", "data.sources.local.chat=false", "data.overlong=truncate"),  # and as it reads the rows
        *(["mode.balance=false"] if workload.mode == "kto" else []),
        f"train.precision={'bf16' if workload.bf16 else 'fp32'}",
        *([] if workload.mode in WITHOUT_REFERENCE else [f"mode.beta={workload.beta}"]),
        *([f"model.lora.rank={workload.lora_rank}", "model.save_merged=false"] if workload.lora_rank else []),
        *(["+data.processor_options.do_image_splitting=false"] if workload.images else []),
        *(["model.quantization=nf4"] if workload.nf4 else []),
        *(_sampling_overrides(workload) if workload.mode in SAMPLING else []),
    ]


def _sampling_overrides(workload: Workload) -> list[str]:
    reward = ["reward=function", f"reward.function={__name__}:{checksum.__name__}"]
    if workload.teacher:
        reward = [f"teacher.path='{workload.teacher}'"]
    if workload.turns > 1:
        tools = ",".join(f"benchmarks.agent:{name}" for name in ("forecast", "find_trains", "book_room"))
        reward += [f"agent.tools=[{tools}]", f"agent.max_turns={workload.turns}"]
    return [*reward, f"mode.samples={workload.samples}", f"sampling.max_new_tokens={workload.new_tokens}"]


def run_preftune(workload: Workload, cache: Path) -> Measured:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        arguments = ["train.py", *overrides(workload), f"run_dir='{folder}'", f"cache_dir='{cache}'"]
        seconds, resident = run_process(arguments, log := Path(scratch) / "log", cache)
        for line in our_warnings(log.read_text()):
            print(f"  preftune: {line}", file=sys.stderr)
        summary = json.loads((folder / "summary.json").read_text())
        figures = read_run(workload, folder)
    return Measured(seconds, summary["speed"].get("peak_gpu_gb", resident), summary["work"]["seconds"], **figures)


def our_warnings(output: str) -> list[str]:
    """Such as of a fast path that is not used."""
    return [line for line in output.splitlines() if line.startswith("Warning")]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def sampling_figures(workload: Workload, steps: Sequence[dict[str, Any]], prefix: str = "") -> dict[str, Any]:
    """The `sampled_tokens` and the `equal_groups` of either side's logged steps."""
    lengths = sum(step[f"{prefix}completions/mean_length"] for step in steps)
    equal = sum(step.get(f"{prefix}frac_reward_zero_std", 0) for step in steps) / len(steps)
    return {"sampled_tokens": round(lengths * workload.batch_size * workload.samples), "equal_groups": equal}


def read_run(workload: Workload, folder: Path) -> dict[str, Any]:
    """The `losses`, the gradient `norms` and any `sampling_figures` of one of our runs. It passes on its samples."""
    lines = read_lines(folder / "metrics.jsonl")
    if workload.same_samples:
        shutil.copy(folder / "samples.jsonl", workload.same_samples)
    curves = {"losses": [line["train/loss"] for line in lines], "norms": [line["train/grad_norm"] for line in lines]}
    return curves | (sampling_figures(workload, lines, "train/") if workload.mode in SAMPLING else {})


def ask_trl(action: str, workload: Workload, tuning: Tuning, cache: Path) -> tuple[Any, float, float]:
    """What `benchmarks.peer` answers, then its seconds and its memory."""
    with TemporaryDirectory() as scratch:
        request = json.dumps([action, asdict(workload), asdict(tuning), str(cache), scratch])
        cost = run_process(["-m", "benchmarks.peer", request], Path(scratch) / "log", cache)
        return json.loads((Path(scratch) / "answer.json").read_text()), *cost


def run_trl(workload: Workload, tuning: Tuning, cache: Path) -> Measured:
    answer, seconds, resident = ask_trl("train", workload, tuning, cache)
    return Measured(seconds, answer.pop("peak_gpu_gb") or resident, **answer)

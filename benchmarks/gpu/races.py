"""The races of `make gpu`: their work, the settings that TRL tries, and the ratios."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.gpu.report import Figures
from benchmarks.sides import Tuning, Workload


@dataclass(frozen=True)
class Race:
    name: str
    mode: str
    model: str  # of `benchmarks.synthetic`
    rows: int
    batch_size: int
    first_micro_batch: int  # TRL's
    tuned_by: float  # the share of the whole time after which TRL tries no further setting
    lora_rank: int = 0
    in_fp32_too: bool = False  # whether the sides are also compared in fp32, where rounding can hide no difference
    max_length: int = 512
    new_tokens: int = 256
    scale: float = 1.0  # of HH's lengths


# The most telling come first.
RACES = (
    Race("DPO", "dpo", "random-0.6b", 512, 8, 8, tuned_by=0.6, in_fp32_too=True),
    Race("hybrid", "dpo", "random-hybrid-0.8b", 128, 8, 8, tuned_by=0.7),
    Race("GRPO", "grpo", "random-0.6b", 16, 8, 16, tuned_by=0.78, max_length=768),
    Race("SFT", "sft", "random-0.6b", 512, 8, 8, tuned_by=0.82),
    Race("LoRA", "dpo", "random-1b", 384, 8, 8, tuned_by=0.9, lora_rank=16),
    Race("large batch", "dpo", "random-1b", 384, 64, 16, tuned_by=0.98),
)
_SHRUNK: dict[str, Any] = {"rows": 8, "batch_size": 4, "first_micro_batch": 2, "max_length": 64, "new_tokens": 16}
REHEARSED_RACES = tuple(
    replace(race, model="random-hybrid-tiny" if "hybrid" in race.model else "random-tiny", scale=0.05, **_SHRUNK)
    for race in RACES
)


def search(start: Tuning, workload: Workload, seconds: Callable[[Tuning], float | None]) -> None:
    """Try TRL's settings: a precomputed reference or continuous batching, and other micro-batches while they gain.

    `seconds` gives None for a run that does not fit or finds no time. A whole step that fits is not divided.
    """
    times: dict[Tuning, float] = {}

    def gains(tuning: Tuning) -> bool:
        best, taken = min(times.values(), default=None), seconds(tuning)
        if taken is not None:
            times[tuning] = taken
        return taken is not None and (best is None or taken < best)

    def walk(start: Tuning, factor: float) -> bool:
        """Returns whether any step gained."""
        size, gained = start.micro_batch, False
        while 1 <= (size := int(size * factor)) <= workload.sequences:
            if gains(replace(start, micro_batch=size)):
                gained = True
            else:
                break
        return gained

    while start.micro_batch and not gains(start):
        start = replace(start, micro_batch=start.micro_batch // 2)
    others = {"dpo": replace(start, precomputed=True), "grpo": replace(start, continuous=True)}
    if times and workload.mode in others:
        gains(others[workload.mode])
    # In GRPO, sampling takes nearly all the time.
    is_divided = times and start.micro_batch < workload.sequences and workload.mode != "grpo"
    if is_divided and not walk(best := min(times, key=times.__getitem__), 2):
        walk(best, 0.5)


def training_seconds(run: Figures) -> float:
    """In GRPO, for each sampled token."""
    return (run["reference_seconds"] + run["step_seconds"]) / run.get("sampled_tokens", 1)


def comparison(ours: Figures, trials: list[Figures]) -> Figures:
    """Our speed over that of TRL's fastest run, and our memory over that of its fastest with a live reference."""
    runs = sorted((trial for trial in trials if trial["fits"]), key=training_seconds)
    if not runs:
        return {}
    fastest, live = runs[0], next(run for run in runs if not run["reference_seconds"])
    speed, memory = training_seconds(fastest) / training_seconds(ours), ours["peak_gb"] / live["peak_gb"]
    result = f"{speed:.2f} times the speed of TRL ({fastest['settings']}), in {memory:.2f} of its memory."
    with_loading = min(run["run_seconds"] for run in runs) / ours["run_seconds"]
    return {"speed": speed, "speed_with_loading": with_loading, "memory": memory, "result": result}

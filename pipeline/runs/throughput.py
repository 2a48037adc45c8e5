"""What a run's steps cost in time and memory."""

import psutil
import torch

from pipeline.runs.run import Run
from pipeline.runs.summary import Metrics, Speed, Work
from trainers.training.loop import StepCost


def record_step_cost(run: Run, step: int, cost: StepCost) -> Metrics:
    """Add a step to the summary's totals, and return its own speed and memory."""
    work = run.summary.work or Work()
    work.examples += cost.examples
    work.pairs += cost.pairs
    work.tokens += cost.tokens
    work.seconds += cost.seconds
    used = _memory_bytes(run.ranks.device)
    peak = used / 1e9 if run.ranks.device.type == "cuda" else None
    speed = Speed(work.examples / work.seconds, work.pairs / work.seconds, work.tokens / work.seconds, peak)
    run.summary.steps, run.summary.work, run.summary.speed = step, work, speed
    return {"tokens_per_second": cost.tokens / cost.seconds, "memory_gb": run.ranks.largest(used) / 1e9}


def _memory_bytes(device: torch.device) -> int:
    """This rank's current memory, or on a CUDA GPU its reserved peak, as allocated memory omits that of graphs."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss

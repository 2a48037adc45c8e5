"""Which GPU a vLLM server is to use, and how much of it."""

import math
import os
from dataclasses import replace

import torch

from data.errors import UserError
from pipeline.runs.run import Run
from pipeline.setup.memory import DataProfile, workload_builder
from pipeline.setup.run_data import RunData
from trainers.memory.choice import estimate_run
from trainers.memory.devices import gigabytes
from trainers.memory.lengths import Lengths
from trainers.sampling.serving import ANOTHER_GPU, SPARE, Serving


def placed(serving: Serving, run: Run, data: RunData) -> Serving:
    """Give a colocated server a share of the trainer's GPU, and any other on this machine a GPU of its own."""
    colocate, gpus = run.config.sampling.colocate, _gpus(run)
    if not gpus or not (colocate or serving.is_local):
        return serving
    trainers = int(os.environ.get("LOCAL_WORLD_SIZE", run.ranks.size))
    if not colocate:
        return replace(serving, devices=",".join(gpus[trainers:]) or ANOTHER_GPU)
    return replace(serving, devices=",".join(gpus[:trainers]), share=_share(run, data, serving.weight_bytes))


def _gpus(run: Run) -> list[str]:
    """The GPUs that this process sees, as CUDA_VISIBLE_DEVICES names them. The local ranks train on the first ones."""
    count = torch.cuda.device_count() if run.ranks.device.type == "cuda" else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))


def _share(run: Run, data: RunData, weight_bytes: int) -> float:
    """The part of the GPU's memory that the trainer leaves between steps, less a margin for the estimate's error."""
    config, trains = run.config, run.config.task == "train"
    if trains:
        profile = DataProfile.of_prompts(config, data)
    else:
        profile = DataProfile(data.vocabulary, Lengths.at_most(config.data, 1, 1), 0, 0, [])
    workload = workload_builder(run, profile)(config)
    # While a reward model scores, the GPU holds just that and what stays between steps.
    between = estimate_run(replace(workload, reward=max(workload.reward, 1)))
    unused = () if trains else ("optimizer", "reference", "CUDA graphs")
    parts = between.phases["rewards"]
    held = sum(size for name, size in parts.items() if name not in unused)
    if trains and workload.device.ranks > 1 and not workload.sharded and "CUDA graphs" not in parts:
        held += workload.model.trained_bytes  # DDP's buckets
    memory = workload.device.memory
    if (room := memory - held - weight_bytes) <= 0:
        raise UserError(
            f"With sampling.colocate, this run keeps about {gigabytes(held)} on {workload.device} while vLLM samples, "
            f"which leaves no room for vLLM's {gigabytes(weight_bytes)} of weights. Set model.lora.rank=16, with that "
            "model.quantization=nf4, or give the server another GPU, or set sampling.engine=builtin."
        )
    return math.floor(100 * (memory - held - min(SPARE * memory, room / 4)) / memory) / 100

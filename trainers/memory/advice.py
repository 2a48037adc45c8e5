"""The cheapest settings with which a run would fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from importlib.util import find_spec
from typing import Any

from conf.schema import Config
from data.errors import UserError
from trainers.memory.choice import estimate_run
from trainers.memory.estimate import Workload

Changes = dict[str, Any]  # by the config's dotted keys
WorkloadOf = Callable[[Config], Workload]  # the same run under another config

MARGIN = 0.05  # of the memory
_RANK = 16
_MIN_LENGTH = 512  # a lower `data.max_length` leaves too little of most examples
_MAX_GPUS = 1024


@dataclass(frozen=True)
class Advice:
    overrides: list[str]
    peak: float


def is_marginal(peak: float, memory: float) -> bool:
    """Whether a peak fits by less than the estimate's possible error."""
    return bool((1 - MARGIN) * memory < peak <= memory)


def advise(workload: Workload, workload_of: WorkloadOf) -> Advice | None:
    """Settings that fit with the margin to spare, or else that barely fit. None if there is nothing to change."""
    memory = workload.device.memory
    advice = _first_within(workload, workload_of, (1 - MARGIN) * memory) or _first_within(workload, workload_of, memory)
    return advice if advice and advice.overrides else None


def _first_within(workload: Workload, workload_of: WorkloadOf, memory: float) -> Advice | None:
    """The first settings that fit in this much memory, without any unnecessary change.

    Settings that keep the result come first, then other training methods, then shorter examples, then more GPUs.
    """

    def peak(changes: Changes) -> float:
        with suppress(UserError):  # for example, a LoRA rank that differs from the saved adapter's
            return estimate_run(_changed(workload, changes, workload_of)).peak
        return float("inf")

    free = _keeping_the_result(workload)
    for costly in _changing_the_result(workload):
        changes = free | costly
        if costly.get("model.quantization", "none") != "none":  # quantized weights cannot be sharded
            changes = {key: value for key, value in changes.items() if key != "parallel"}
            changes |= {"parallel": "ddp"} if workload.config.shards else {}
        if peak(changes) <= memory:
            for key in reversed([key for key in free if key in changes and key not in costly]):
                fewer = {name: value for name, value in changes.items() if name != key}
                changes = fewer if peak(fewer) <= memory else changes
            return Advice([f"{key}={'null' if v is None else v}" for key, v in changes.items()], peak(changes))
    return None


def _keeping_the_result(workload: Workload) -> Changes:
    config, changes = workload.config, Changes()
    if config.train.micro_tokens:
        changes["train.micro_tokens"] = None
    if config.train.layout == "padded":
        changes["train.layout"] = "auto"
    if config.train.gradient_checkpointing is False:
        changes["train.gradient_checkpointing"] = "auto"
    if workload.sampling_batches and config.sampling.batch_tokens:
        changes["sampling.batch_tokens"] = None
    if workload.shards < workload.device.ranks and not workload.model.quantized:
        changes["parallel"] = "fsdp"
    return changes


def _changing_the_result(workload: Workload) -> Iterator[Changes]:
    config, device, methods = workload.config, workload.device, list(_methods(workload))
    yield from methods
    length = config.data.max_length
    least = max(_MIN_LENGTH, 2 * config.sampling.max_new_tokens if config.mode.is_online else 0)
    while config.data.overlong != "drop" and (length := length // 2) >= least:
        prompt = {"data.max_prompt_length": length // 2} if (config.data.max_prompt_length or 0) >= length else {}
        yield from (method | {"data.max_length": length} | prompt for method in methods)
    count = device.ranks
    while device.kind == "cuda" and config.task == "plan" and (count := 2 * count) <= _MAX_GPUS:
        sharded = {"plan.gpus": count, "parallel": "fsdp"}
        sharded |= {"model.quantization": "none"} if config.model.quantization != "none" else {}
        yield from (method | sharded for method in methods if "model.quantization" not in method)


def _methods(workload: Workload) -> Iterator[Changes]:
    """Training methods, each further from the requested one."""
    config = workload.config
    yield (changes := Changes())
    if workload.device.kind == "cuda" and config.train.precision == "fp32":
        yield (changes := {"train.precision": "auto"})
    if not config.model.lora.rank:
        order = ["adamw", "adamw_8bit", "adamw_bf16"]
        has_8_bits = workload.device.kind != "mps" and find_spec("bitsandbytes")
        smaller = [name for name in order[order.index(config.train.optimizer) + 1 :] if has_8_bits or "8" not in name]
        allowed = [name for name in smaller if (config.train.precision, name) != ("fp16", "adamw_bf16")]
        yield from (changes | {"train.optimizer": name} for name in allowed)
        yield (changes := changes | {"model.lora.rank": _RANK})
    order = ["none", "int8", "nf4"]
    kinds = order[order.index(config.model.quantization) + 1 :]
    yield from (changes | {"model.quantization": kind} for kind in kinds)
    if workload.device.kind == "cpu" and config.model.save_dtype == "fp32":  # the merged model is the peak
        smallest = changes | ({"model.quantization": "nf4"} if kinds else {})
        yield from (method | {"model.save_dtype": "bf16"} for method in (changes, smallest))


def _changed(workload: Workload, changes: Changes, workload_of: WorkloadOf) -> Workload:
    config = deepcopy(workload.config)
    for key, value in changes.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, value)
    return replace(
        workload_of(config),
        device=workload.device.with_ranks(changes["plan.gpus"]) if "plan.gpus" in changes else workload.device,
        lengths=workload.lengths.cut(config.data) if "data.max_length" in changes else workload.lengths,
    )

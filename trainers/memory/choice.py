"""Choosing the fastest ways to train, score and sample that fit by the estimate."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from conf.schema import Config
from trainers.memory.checkpointing import TILE_TOKENS, Checkpointing
from trainers.memory.estimate import (
    MAX_ROWS,
    Decisions,
    Estimate,
    MemorySetting,
    SamplingBatch,
    SamplingBudget,
    Workload,
)
from trainers.runtime.memory import is_low_memory

CPU_TOKENS = (768, 384, 192)  # matrix products are hardly faster with more
_CPU_AGENT_TOKENS = (3072, 1536, *CPU_TOKENS)  # each part of a divided group computes the list of tools again
GPU_TOKENS = (8192, 4096, 2048, 1024)
_LAST_RESORT = (512, 256, 128)  # so few tokens leave a GPU idle, which costs more than checkpointing does
_SPARE = 0.1  # of the memory, for the estimate's error
_ALIKE = 1.02
_GRAPHS_SHARE = {False: 0.8, True: 0.45}  # of the free memory, by whether the run samples, which may take half
_HOST_BOUND = 7e12  # trained weights times a micro-batch's tokens, which take an H100 about as long as its host


def decide(workload: Workload, setting: MemorySetting | None = None) -> Decisions:
    """All of a run's decisions, around the given setting for its steps or else the fastest that fits."""
    setting = setting or for_steps(workload)
    others = Decisions(setting, for_scoring(workload, setting), captures(workload, setting), sampling_budget(workload))
    return replace(others, keeps_reward=_keeps_reward(workload, others))


def estimate_run(workload: Workload) -> Estimate:
    return workload.estimate(decide(workload))


def for_steps(workload: Workload) -> MemorySetting:
    return choose(workload, lambda setting: workload.of_steps(setting, captures(workload, setting)))


def for_scoring(workload: Workload, setting: MemorySetting) -> MemorySetting:
    """The setting before any step. Without a backward pass, it takes twice the tokens to keep a GPU busy."""
    larger, config = replace(setting, micro_tokens=2 * setting.micro_tokens), workload.config
    is_free = workload.device.kind == "cuda" and not (config.train.micro_tokens or config.mode.is_online)
    return larger if is_free and 2 * workload.of_scoring(larger).peak <= workload.device.memory else setting


def captures(workload: Workload, setting: MemorySetting) -> bool:
    """Whether training has room for CUDA graphs, whose memory stays taken during evaluation and sampling."""
    mode = workload.config.mode
    capturable = _seems_capturable(workload) if workload.capturable is None else workload.capturable
    if not capturable or workload.sharded or setting.checkpointing.blocks or mode.router_weight:
        return False
    if workload.config.model.lora.dropout:  # a graph would not draw the masks that a resumed run draws
        return False
    # DDP reduces gradients during the backward pass, and graphs after it. That pays only if the host is the limit.
    if workload.device.ranks > 1 and sum(workload.model.trained) * workload.step_load(setting).tokens > _HOST_BOUND:
        return False
    return workload.with_graphs(setting) <= _GRAPHS_SHARE[mode.is_online] * workload.free_in_steps


def _seems_capturable(workload: Workload) -> bool:
    """What `can_capture` would probably say of the loaded model."""
    model = workload.model
    has_kernel = workload.device.is_ampere and model.packed and model.precision == 2 and not model.eager_attention
    passes_states = all(block.passes_state for block in model.blocks if block.convolved)
    return has_kernel and passes_states and workload.config.train.optimizer != "adamw_bf16"


def _keeps_reward(workload: Workload, others: Decisions) -> bool:
    """Whether reward models that score every step fit beside all else, even if the sampler uses its whole budget."""
    config, device = workload.config, workload.device
    if not (workload.reward and config.mode.samples_each_step and device.kind == "cuda"):
        return False
    fullest = SamplingBatch(MAX_ROWS * device.ranks, config.mode.samples, int(workload.lengths.prompts.max()))
    workload = replace(workload, sampling_batches=[fullest] if config.sampling.engine == "builtin" else [])
    return bool(workload.estimate(replace(others, keeps_reward=True)).peak <= (1 - _SPARE) * device.memory)


def sampling_budget(workload: Workload) -> SamplingBudget:
    """Half of the memory that the run leaves free. A copy of the weights may take up to half of that."""
    config, room, copy = workload.config, workload.free_in_sampling / 2, workload.weight_copy
    is_faster = workload.device.kind == "cpu" or bool(config.model.lora.rank)
    is_faithful = not (workload.model.quantized or workload.in_fp16)  # fp16 would round an adapter's small changes away
    copies = is_faster and is_faithful and not is_low_memory(config) and 2 * copy <= room
    return SamplingBudget(max(1, int((room - copies * copy) / workload.budget_token)), copies)


def checkpointings(config: Config, device: str) -> list[Checkpointing]:
    """The checkpointing settings that `train.gradient_checkpointing` allows, from the fastest to the smallest."""
    wanted = config.train.gradient_checkpointing
    if wanted is False:
        return [Checkpointing()]
    tile = None if config.mode.router_weight else TILE_TOKENS  # the router loss needs one router call per pass
    found = [Checkpointing(blocks=wanted is True), Checkpointing(True), Checkpointing(True, tile)]
    if device == "cuda":  # any other device shares the host's memory
        found.append(Checkpointing(True, tile, offload=True))
    return list(dict.fromkeys(found))


def memory_settings(config: Config, device: str) -> Iterator[MemorySetting]:
    """The memory settings that the config allows, the fastest first."""
    given, on_cpu = config.train.micro_tokens, _CPU_AGENT_TOKENS if config.agent else CPU_TOKENS
    usual = on_cpu if device == "cpu" else GPU_TOKENS
    allowed = checkpointings(config, device)
    yield from (
        MemorySetting(tokens, checkpointing) for checkpointing in allowed for tokens in ([given] if given else usual)
    )
    if not given:
        yield from (MemorySetting(tokens, each) for each in allowed for tokens in _LAST_RESORT if tokens < usual[-1])


def choose(workload: Workload, estimate: Callable[[MemorySetting], Estimate]) -> MemorySetting:
    """The fastest setting that leaves 10% of memory free, or half of what the smallest setting leaves if that is less.

    If no setting fits, this is the fastest of those that need the least memory.
    """
    device, peaks = workload.device, {}
    for setting in memory_settings(workload.config, device.kind):
        found = estimate(setting)
        if device.host is None or found.host <= device.host or not setting.checkpointing.offload:
            peaks[setting] = found.peak
            if found.peak <= (1 - 2 * _SPARE) * device.memory:  # smaller settings cannot change the choice
                break
    least = min(peaks.values())
    room = device.memory - least
    enough = device.memory - min(_SPARE * device.memory, room / 2) if room >= 0 else _ALIKE * least
    return next(setting for setting, peak in peaks.items() if peak <= enough)

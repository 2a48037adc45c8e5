"""Choosing the fastest micro-batch and checkpointing that fit."""

from collections.abc import Callable, Iterator

from conf.schema import Config
from trainers.memory.checkpointing import TILE_TOKENS, Checkpointing
from trainers.memory.estimate import Estimate, MemorySetting, Workload

CPU_TOKENS = (768, 384, 192)  # matrix products are hardly faster with more
GPU_TOKENS = (8192, 4096, 2048, 1024)
_LAST_RESORT = (512, 256, 128)  # so few tokens leave a GPU idle, which costs more than checkpointing does
_SPARE = 0.1  # of the memory, for the estimate's error
_ALIKE = 1.02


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
    given, usual = config.train.micro_tokens, CPU_TOKENS if device == "cpu" else GPU_TOKENS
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

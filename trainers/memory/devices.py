"""How much memory a rank has: on this machine, or on GPUs that a plan names."""

import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from trainers.kernels.linear import is_ampere

_NODE_GPUS = 8  # the most in one node, where a plan names the GPUs
_MPS_CEILING = 1.7  # PyTorch's default, as a multiple of what Metal recommends


@dataclass(frozen=True)
class Device:
    """Sizes are in bytes, for one rank. They are totals, not free memory, so that a resumed run chooses the same."""

    kind: str  # cpu, cuda or mps
    memory: float
    limit: float  # including swap and borrowed host memory: no run can use more
    ranks: int = 1
    neighbours: int = 1  # the ranks that share the host's memory, this one included
    host: float | None = None  # this rank's part of the host's memory, if it is known
    is_ampere: bool = False  # whether it is a GPU of that generation or a later one

    def with_ranks(self, ranks: int) -> "Device":
        """So many GPUs like this one, on the fewest nodes."""
        nodes = math.ceil(ranks / max(_NODE_GPUS, self.neighbours))
        return replace(self, ranks=ranks, neighbours=math.ceil(ranks / nodes))

    def __str__(self) -> str:
        name = {"cpu": "CPU", "cuda": "GPU", "mps": "Mac's GPU"}[self.kind]
        if self.ranks == 1:
            return f"{'a' if self.kind == 'cuda' else 'this'} {name} with {gigabytes(self.memory)}"
        return f"{self.ranks} {'GPUs' if self.kind == 'cuda' else 'processes'} with {gigabytes(self.memory)} each"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e9:.2f} GB"


def named_gpus(count: int, gb: float, is_ampere: bool = True) -> Device:
    return Device("cuda", gb * 1e9, gb * 1e9, is_ampere=is_ampere).with_ranks(count)


def this_device(device: torch.device, ranks: int) -> Device:
    neighbours = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    host = min([psutil.virtual_memory().total, *cgroup_limits()]) / neighbours
    if device.type == "cpu":
        memory, limit = host, host + _swap() / neighbours
    elif device.type == "mps":
        memory = torch.mps.recommended_max_memory()
        limit = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _MPS_CEILING)) * memory or host + _swap()
    else:
        memory = torch.get_device_module(device).get_device_properties(device).total_memory
        # Windows' driver lends a GPU up to half of the host's memory, which is about what WSL sees.
        lends = platform.system() == "Windows" or "microsoft" in platform.release().lower()
        limit = memory + host * lends
    kind = device.type if device.type in ("cpu", "mps") else "cuda"
    return Device(kind, memory, limit, ranks, neighbours, host, is_ampere(device))


def _swap() -> float:
    """Linux has a fixed swap space. Other systems grow theirs on the disk."""
    return psutil.swap_memory().total if platform.system() == "Linux" else shutil.disk_usage(Path.home()).free


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, as containers and Slurm set them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):  # a container sees its own group as the top one
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    yield int((root / "sys/fs/cgroup" / mount / folder / name).read_text())

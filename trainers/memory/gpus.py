"""The kinds of GPU that a plan knows."""

import re
from dataclasses import dataclass

from data.errors import UserError


@dataclass(frozen=True)
class Gpu:
    """The rates are the maker's peaks, without sparsity, for the SXM form where there is one."""

    title: str
    gb: float  # what PyTorch finds on it, in units of 1e9 bytes
    tflops: float  # of 16-bit products that are summed in fp32
    fp32_tflops: float
    bandwidth: float  # of its memory, in GB/s
    link: float  # to another GPU of its node, in GB/s in each direction: NVLink, or else PCIe
    is_ampere: bool = True  # or later


GPUS = {
    "t4": Gpu("T4", 15.6, 65, 8.1, 320, 16, is_ampere=False),
    "v100": Gpu("V100 16GB", 16.9, 125, 15.7, 900, 150, is_ampere=False),
    "v100-32": Gpu("V100 32GB", 34.0, 125, 15.7, 900, 150, is_ampere=False),
    "l4": Gpu("L4", 23.6, 121, 30.3, 300, 32),
    "a10g": Gpu("A10G", 23.6, 70, 35, 600, 32),
    "rtx3090": Gpu("RTX 3090", 25.2, 71, 35.6, 936, 32),
    "rtx4090": Gpu("RTX 4090", 25.2, 165, 82.6, 1008, 32),
    "l40s": Gpu("L40S", 47.7, 362, 91.6, 864, 32),
    "a100": Gpu("A100 40GB", 42.3, 312, 19.5, 1555, 300),
    "a100-80": Gpu("A100 80GB", 85.0, 312, 19.5, 2039, 300),
    "h100": Gpu("H100", 85.0, 989, 67, 3350, 450),
    "h200": Gpu("H200", 150.1, 989, 67, 4800, 450),
    "b200": Gpu("B200", 191.5, 2250, 75, 7700, 900),
}


def named_gpu(name: str) -> Gpu:
    """By its key or its title, in any case and with any punctuation."""
    for key, gpu in GPUS.items():
        if _plain(name) in (_plain(key), _plain(gpu.title)):
            return gpu
    raise UserError(f"plan.gpu={name} is unknown. Choose from: {', '.join(GPUS)}. For any other, set only plan.gpu_gb.")


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]|rtx|gb$", "", name.lower())


def installed_gpu(name: str, memory: float) -> Gpu | None:
    """The kind of a device with this name from its driver. A slice of a GPU, or a smaller variant, has none."""
    alike = (gpu for gpu in GPUS.values() if re.search(rf"\b{re.sub(r' ..GB$', '', gpu.title)}\b", name))
    return next((gpu for gpu in alike if abs(memory / 1e9 / gpu.gb - 1) < 0.05), None)

"""The GPUs that can be faked, and where each departs from the others in PyTorch's C++."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.counts.tally import PRODUCTS


@dataclass(frozen=True)
class Card:
    """The device's properties, under PyTorch's names. Only Inductor reads those with defaults, which are an H100's."""

    name: str
    major: int
    minor: int
    total_memory: int
    gcnArchName: str = ""
    multi_processor_count: int = 132
    regs_per_multiprocessor: int = 65536
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    L2_cache_size: int = 50 << 20

    def require_support(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Raise for an operation that the card refuses. So does a bf16 product that it would emulate slowly."""
        if "flash_attention" in name and (self.major < 8 or inputs[0].dtype == torch.float32):
            raise RuntimeError("FlashAttention needs 16 bits, on an Ampere or later.")
        if self.major >= 8 or not any(part.dtype == torch.bfloat16 for part in inputs):
            return
        if name in PRODUCTS and outputs[0].dtype == torch.float32:
            raise RuntimeError("A bf16 product with an out_dtype needs an Ampere or later.")
        if name in PRODUCTS or "attention" in name or "grouped_mm" in name:
            raise RuntimeError(f"A {self.name} has no bf16 kernel for {name}.")

    def reads_offsets(self, name: str, inputs: list[Tensor]) -> bool:
        """Whether this is a grouped product that loops over the experts, for which the host reads their offsets."""
        if name == "_grouped_mm":
            return self.major not in (9, 10) or inputs[0].dtype != torch.bfloat16
        return name.startswith("grouped_mm_fallback")  # transformers takes it before Ampere


H100, A100, T4 = Card("H100", 9, 0, 80 << 30), Card("A100", 8, 0, 80 << 30), Card("T4", 7, 5, 15 << 30)

"""The conventions of the count: what is an operation, and how many bytes it moves. benchmarks/README.md states them."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

FLOPS, BANDWIDTH = 650e12, 2.8e12  # what an H100 sustains in a second, in bf16 products and in bytes
THIN = 64  # a product with so short a side takes the time of its traffic
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_GATHERS = {"index_select", "embedding", "gather", "index"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


@dataclass
class Tally:
    operations: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)  # in bytes, outside attention and large products
    flops: int = 0
    waits: list[str] = field(default_factory=list)  # why and where the host would wait for the device

    def add(self, name: str, inputs: list[Tensor], outputs: list[Tensor], kernels: int = 1) -> None:
        if name in _NO_KERNEL:
            return
        self.operations[name] += kernels
        moved = inputs + outputs
        if name in PRODUCTS:
            left, right = inputs[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
            if min(*left.shape[-2:], right.shape[-1]) > THIN:
                return
            name = "thin products"
        elif "attention" in name:
            return
        elif name in _GATHERS:  # only the rows that it picks
            moved = outputs * 2
        elif name == "index_add_":
            moved = inputs[-1:] * 3
        self.traffic[name] += sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in moved)


class Memory:
    """The bytes of the tensors that are alive, and the most that they have been."""

    def __init__(self) -> None:
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}

    def hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

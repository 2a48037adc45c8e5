"""Writing a checkpoint's tensors while the steps go on: a copy to host memory, and then a thread.

torch's `async_save` would copy a replicated model on every rank, and needs a gloo group. Here the ranks plan the
checkpoint as usual, and each copies only the tensors that it was given to write.
"""

from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp

from data.locks import require_held
from trainers.distributed.ranks import Ranks
from trainers.memory.devices import this_device

_SHARE_FOR_COPY = 0.5  # of the host's free memory


def has_room_for_copy(size: int, ranks: Ranks, step_peak: float) -> bool:
    """Whether the host can hold this rank's part of a checkpoint of `size` bytes, beside a step's peak memory."""
    device = this_device(ranks.device, ranks.size)
    used = max(psutil.Process().memory_info().rss, 0 if device.kind == "cuda" else step_peak)
    free = min(psutil.virtual_memory().available / device.neighbours, (device.host or 0) - used)
    return size / ranks.size <= _SHARE_FOR_COPY * free


class DeferredWriter(dcp.FileSystemWriter):
    """With this writer, `dcp.save` only plans and, with `copies`, copies. Any thread may then write the files."""

    def __init__(self, folder: Path, *, copies: bool, has_room: bool) -> None:
        # torch holds a file's tensors on the host until the file ends. Copying ahead would call CUDA from the thread.
        super().__init__(folder, single_file_per_rank=has_room, per_thread_copy_ahead=0)
        self.folder, self.copies, self.is_cancelled = folder, copies, False

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> torch.futures.Future[Any]:
        self._plan, self._tensors = plan, {item.index: planner.resolve_data(item) for item in plan.items}
        if self.copies:
            self._tensors = {index: tensor.to("cpu", copy=True) for index, tensor in self._tensors.items()}
        (nothing_yet := torch.futures.Future[Any]()).set_result([])
        return nothing_yet

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        self._metadata = metadata

    def write_tensors(self) -> Any:
        """Write this rank's files, and return what `write_index` needs to know of them."""
        require_held(self.folder)
        return super().write_data(self._plan, self).wait()  # type: ignore[arg-type]  # it only calls `resolve_data`

    def resolve_data(self, item: dcp.WriteItem) -> torch.Tensor:
        if self.is_cancelled:
            raise futures.CancelledError
        return self._tensors.pop(item.index)

    def write_index(self, written: list[Any]) -> None:
        """On rank 0, given every rank's result of `write_tensors`."""
        super().finish(self._metadata, written)


class BackgroundWrite:
    """The one checkpoint of a run that is being written, if there is one."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._future: futures.Future[None] | None = None
        self._writer: DeferredWriter | None = None

    def start(self, write: Callable[[], None], writer: DeferredWriter) -> None:
        """Call `write` in a thread. All ranks call this, once the last write has been waited for."""
        pool = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writer, self._future = writer, pool.submit(write)
        pool.shutdown(wait=False)

    def check(self) -> None:
        """Raise the write's error if it has failed, without waiting. All ranks call this, and raise together."""
        if self._future and not self.ranks.largest(int(not self._future.done())):
            self.wait()

    def wait(self) -> None:
        """Wait until the checkpoint is complete, or raise its error. A rank may call this alone."""
        if future := self._future:
            futures.wait([future])
            self._future = self._writer = None
            future.result()

    def cancel(self) -> None:
        """Give up a checkpoint that is not complete, and remove its files."""
        if self._future and self._writer:
            self._writer.is_cancelled = True
            futures.wait([self._future])
            self._future = self._writer = None

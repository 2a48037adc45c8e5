"""Temporarily restores a model's earlier weights, without loading the model again."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from trainers.runtime.rounding import local


class TrainedWeights:
    """A snapshot, in CPU memory, of this rank's shard of a model's trainable weights."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._stored = [weight.to("cpu", copy=True) for weight in self._current_weights()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Swap the snapshot into the model for the duration of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for at, weight in enumerate(self._current_weights()):
            current = weight.to("cpu", copy=True)
            weight.copy_(self._stored[at])
            self._stored[at] = current

    def _current_weights(self) -> list[Tensor]:
        return [local(weight) for weight in self.model.parameters() if weight.requires_grad]

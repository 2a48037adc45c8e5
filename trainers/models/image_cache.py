"""What a frozen vision tower has made of the latest images. All the models of a run share it."""

from collections import OrderedDict
from dataclasses import dataclass, field

from torch import Tensor

from data.images import Image

Key = tuple[str, Image]  # a hash of the tower and its precision, and the image


@dataclass(frozen=True)
class Encoding:
    """What the language model gets for one image."""

    places: Tensor  # [features] the offsets of the tokens that the tower's features replace, on the CPU
    features: Tensor  # [layers, features, width] the embeddings, and then what any first blocks add to their states
    positions: Tensor | None  # [3, tokens] with multimodal RoPE, from the image's first token, on the CPU

    @property
    def shift(self) -> int:
        """What the image adds to the rotary positions of all later tokens, beyond its number of tokens."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.positions.shape[1]


@dataclass
class ImageCache:
    """Holds at most `limit` bytes on the host, and forgets the least recently used image first."""

    limit: float = 0
    size: int = 0
    _entries: OrderedDict[Key, Encoding] = field(default_factory=OrderedDict)

    def get(self, key: Key) -> Encoding | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: Key, encoding: Encoding) -> None:
        self._entries[key] = Encoding(encoding.places, encoding.features.cpu(), encoding.positions)
        self.size += encoding.features.nbytes
        while self.size > self.limit:
            self.size -= self._entries.popitem(last=False)[1].features.nbytes

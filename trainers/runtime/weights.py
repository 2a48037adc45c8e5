"""A hash of weights, wherever they are."""

import json
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

_COPIED_BYTES = 1 << 24


def digest_weights(weights: Iterable[Tensor], settings: object = None) -> str:
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    buffer = torch.empty(_COPIED_BYTES, dtype=torch.uint8)  # fresh memory for each weight would cost page faults
    for weight in weights:
        for part in weight.detach().contiguous().view(-1).view(torch.uint8).split(len(buffer)):
            digest.update((part if part.is_cpu else buffer[: len(part)].copy_(part)).numpy().data)
    return digest.hexdigest()

"""Handling a large model a block at a time, so that the host never holds all of its weights.

A model's parts are its blocks and the remainder: the embeddings, the head and any towers.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainers.models.structure import blocks

MAX_WHOLE_WEIGHTS = 10**9


def merges_by_block(weights: int) -> bool:
    """Whether a model with this many weights is merged, saved and checked a block at a time."""
    return weights > MAX_WHOLE_WEIGHTS


def separate_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The blocks that share no weight. Any others count as part of the remainder."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    return [block for block in blocks(model) if all(uses[weight] == 1 for weight in block.parameters())]


def tensors_of(part: nn.Module, without: Collection[nn.Module] = ()) -> list[Tensor]:
    """The parameters and buffers of a part, except those of some parts within it."""
    others = {tensor for inner in without for tensor in tensors_of(inner)}
    return [tensor for tensor in (*part.parameters(), *part.buffers()) if tensor not in others]


def release(part: nn.Module) -> None:
    """Free a part's tensors, even if they are still referenced."""
    for tensor in tensors_of(part):
        tensor.data = tensor.data.new_empty(0)


@contextmanager
def keeping_data(part: nn.Module) -> Iterator[None]:
    """A context after which a part's tensors have their old data again, on their old device."""
    before = {tensor: tensor.data for tensor in tensors_of(part)}
    try:
        yield
    finally:
        for tensor, data in before.items():
            tensor.data = data

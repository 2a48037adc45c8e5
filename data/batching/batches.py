"""Micro-batches: examples as packed or padded tensors.

Both kinds list the responses example by example, so chosen and rejected responses alternate. A padded batch has one row
for each path of each response.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from data.batching.forest import Forest, build_forest
from data.examples import Example, Response
from data.images import has_images

T = TypeVar("T")
_OPEN_BINS = 64  # only the latest micro-batches are tried, so that planning takes linear time


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. A copy to a CUDA GPU goes through pinned memory and is asynchronous.

    Other copies block, because on a Mac an asynchronous copy may read its source after the source has been freed.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class HoldsTensors:
    """A dataclass whose tensors move together."""

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        moved = {name: to_device(tensor, device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)  # type: ignore[type-var]


@dataclass
class Batch(HoldsTensors):
    input_ids: Tensor  # packed: [1, tokens]; padded: [paths, longest]
    predictors: Tensor  # [scored] the index in the flattened input that predicts each scored token
    targets: Tensor  # [scored] the scored tokens
    owners: Tensor  # [scored] the response that each scored token belongs to
    ends: Tensor  # [responses] the index of the last input token on each response's main path
    paths: list[np.ndarray]  # for each response, the input indices of its prompt and its main path
    # Only with images: the tokens of each row, or of each segment's whole path.
    sequences: list[list[int]] | None = field(default=None, kw_only=True)


@dataclass
class PackedBatch(Batch):
    forest: Forest
    position_ids: Tensor  # [1, tokens] each token's depth in the forest
    needed: Tensor  # the distinct indices in `predictors` and `ends`
    states: Tensor | None = None  # [1, tokens or more, width] the final hidden states, if they are known already


@dataclass
class PaddedBatch(Batch):
    attention_mask: Tensor  # [paths, longest]


def pad(
    rows: Sequence[Sequence[int] | np.ndarray], value: int, length: int | None = None, side: str = "right"
) -> Tensor:
    """Stack rows into one tensor, padded to `length` or to the longest row."""
    length = max(map(len, rows)) if length is None else length
    table = np.full((len(rows), length), value, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        start = 0 if side == "right" else length - len(row)
        line[start : start + len(row)] = row
    return torch.from_numpy(table)


def pad_mask(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    """The attention mask that goes with `pad`."""
    return pad([[1] * len(row) for row in rows], 0, side=side)


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    """Concatenate the groups. For (chosen, rejected) pairs, this interleaves the two sides."""
    return [item for group in groups for item in group]


def _trained(path: Response) -> np.ndarray:
    return np.arange(len(path.ids)) if path.mask is None else np.flatnonzero(path.mask)


def _inputs(examples: Sequence[Example], whole: bool) -> list[list[int]]:
    """The input ids of each path, prompt included. Unless `whole`, they stop before the last trained token."""

    def needed(path: Response) -> list[int]:
        return path.ids if whole else path.ids[: _trained(path).max(initial=0)]

    return [(path.context(e.prompt) + needed(path)) or e.prompt[:1] for e in examples for path in e.paths]


def _scored(
    examples: Sequence[Example], paths: list[np.ndarray]
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[np.ndarray]]:
    """A batch's `predictors`, `targets`, `owners`, `ends` and `paths`, from the input indices of every path."""
    predictors, targets, owners, main_paths = [], [], [], []
    remaining = iter(paths)
    responses = [(example.prompt, response) for example in examples for response in example.responses]
    for number, (prompt, response) in enumerate(responses):
        indices = list(islice(remaining, len(response.paths)))
        main_paths.append(indices[0])
        for path, row_indices in zip(response.paths, indices, strict=True):
            trained = _trained(path)
            predictors.append(row_indices[len(path.context(prompt)) - 1 + trained])
            targets.append(np.asarray(path.ids)[trained])
            owners.append(np.full(len(trained), number))

    def joined(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).long()

    return joined(predictors), joined(targets), joined(owners), joined([path[-1:] for path in main_paths]), main_paths


def packed_batch(examples: Sequence[Example], whole: bool = False, multiple: int = 1) -> PackedBatch:
    """The row and its `needed` indices are padded to a `multiple`."""
    forest, row, indices = build_forest(_inputs(examples, whole))
    predictors, targets, owners, ends, paths = _scored(examples, indices)
    forest = forest.padded_to(len(row) + -len(row) % multiple)
    is_needed = torch.zeros(forest.size, dtype=torch.bool).index_fill_(0, torch.cat([predictors, ends]), True)
    is_needed[(~is_needed).nonzero()[: -int(is_needed.sum()) % multiple]] = True
    ids, positions = pad([row], 0, forest.size), torch.from_numpy(forest.positions)[None]
    batch = PackedBatch(ids, predictors, targets, owners, ends, paths, forest, positions, is_needed.nonzero()[:, 0])
    return replace(batch, sequences=forest.sequences(row + [0] * multiple)) if has_images(row) else batch


def padded_batch(examples: Sequence[Example], whole: bool = False) -> PaddedBatch:
    sequences = _inputs(examples, whole)
    ids = pad(sequences, 0)  # padding is masked and follows the text, so any id will do
    indices = [number * ids.shape[1] + np.arange(len(sequence)) for number, sequence in enumerate(sequences)]
    with_images = sequences if any(map(has_images, sequences)) else None
    return PaddedBatch(ids, *_scored(examples, indices), pad_mask(sequences), sequences=with_images)


def make_batch(examples: Sequence[Example], packed: bool, whole: bool = False, multiple: int = 1) -> Batch:
    """Build a micro-batch. With `whole`, the inputs include tokens that predict nothing, which a reward model needs."""
    return packed_batch(examples, whole, multiple) if packed else padded_batch(examples, whole)


def batch_tokens(examples: Sequence[Example], packed: bool) -> int:
    """An upper bound on the tokens that the model computes for these examples as one batch."""
    if packed:
        return sum(example.packed_tokens for example in examples)
    longest = max(len(example.prompt) + example.longest_response for example in examples)
    return longest * sum(len(example.paths) for example in examples)


@dataclass
class _Bin:
    """A micro-batch that is being filled."""

    members: list[int] = field(default_factory=list)
    tokens: int = 0
    rows: int = 0
    longest: int = 0


def plan_micro_batches(examples: Sequence[Example], packed: bool, budget: int, ranks: int = 1) -> list[list[list[int]]]:
    """For each rank, its micro-batches as lists of indices into `examples`.

    Longest first, each example goes to the rank with the fewest tokens, and joins that rank's first micro-batch that
    stays within the budget. An example over the budget gets a micro-batch of its own.
    """
    costs = [batch_tokens([example], packed) for example in examples]
    rows = [len(example.paths) for example in examples]
    longest = [len(example.prompt) + example.longest_response for example in examples]
    bins_by_rank: list[list[_Bin]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for at in sorted(range(len(examples)), key=lambda at: -costs[at]):
        rank = loads.index(min(loads))
        loads[rank] += costs[at]
        for micro in bins_by_rank[rank][-_OPEN_BINS:]:
            padded = (micro.rows + rows[at]) * max(micro.longest, longest[at])
            if (micro.tokens + costs[at] if packed else padded) <= budget:
                break
        else:
            micro = _Bin()
            bins_by_rank[rank].append(micro)
        micro.members.append(at)
        micro.tokens += costs[at]
        micro.rows += rows[at]
        micro.longest = max(micro.longest, longest[at])
    return [[micro.members for micro in bins] for bins in bins_by_rank]

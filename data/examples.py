"""The unit of training: one prompt with its responses, as tokens."""

import json
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import pyarrow as pa

from data.images import Image, cut_point, images_in, with_images

_IMAGES = "image_tokens"  # the first key of a row's context, if it has images


@dataclass
class Response:
    """The trained tokens after a prompt. The response's score is the sum over these tokens.

    They usually lie on one path, which continues the prompt. If a template rewrites earlier turns, the last turn is on
    this main path, and each earlier turn is on a branch, after the context that generation saw for it.
    """

    ids: list[int]
    mask: list[bool] | None = None  # which tokens are trained; None for all
    back: int = 0  # how many of the prompt's last tokens the path replaces
    branches: list["Response"] = field(default_factory=list)  # a branch has no branches of its own

    @property
    def paths(self) -> list["Response"]:
        """The main path, followed by the branches."""
        return [self, *self.branches]

    @property
    def trained(self) -> int:
        return sum(len(path.ids) if path.mask is None else sum(path.mask) for path in self.paths)

    @property
    def length(self) -> int:
        """How many tokens the longest path extends beyond the prompt."""
        return max(len(path.ids) - path.back for path in self.paths) if self.branches else len(self.ids) - self.back

    def context(self, prompt: list[int]) -> list[int]:
        """The prompt tokens that precede the main path."""
        return prompt[: cut_point(prompt, max(0, len(prompt) - self.back))] if self.back else prompt

    def cut(self, length: int) -> "Response":
        """Truncate every path to at most `length` tokens beyond the prompt."""
        end, branches = cut_point(self.ids, length + self.back), [branch.cut(length) for branch in self.branches]
        return Response(self.ids[:end], self.mask and self.mask[:end], self.back, branches)

    def flat(self) -> "Response":
        """The response as one list of ids and one mask, for storing or hashing.

        If it has branches or replaces prompt tokens, each path starts with `-1 - back`, which is never a token id.
        """
        if not self.back and not self.branches:
            return self
        ids = [token for path in self.paths for token in (-1 - path.back, *path.ids)]
        return Response(ids, [on for path in self.paths for on in (False, *(path.mask or [True] * len(path.ids)))])

    @classmethod
    def from_flat(cls, ids: list[int], mask: list[bool] | None) -> "Response":
        if not mask or ids[0] >= 0:
            return cls(ids, mask)
        starts, paths = [at for at, token in enumerate(ids) if token < 0], []
        for start, end in pairwise([*starts, len(ids)]):
            paths.append(cls(ids[start + 1 : end], mask[start + 1 : end], -1 - ids[start]))
        return replace(paths[0], branches=paths[1:])


@dataclass
class Example:
    prompt: list[int]
    responses: list[Response]
    pairs: list[tuple[int, int]] = field(default_factory=list)  # (chosen, rejected) positions in responses
    label: bool | None = None
    truncated: bool = False
    response_truncated: bool = field(default=False, compare=False)  # counted in the statistics, but not stored
    teacher_context: list[int] = field(default_factory=list)  # what only a teacher reads; not stored

    @property
    def longest_response(self) -> int:
        return max((response.length for response in self.responses), default=0)

    @property
    def paths(self) -> list[Response]:
        return [path for response in self.responses for path in response.paths]

    @property
    def packed_tokens(self) -> int:
        return len(self.prompt) + sum(len(path.ids) for path in self.paths)

    @property
    def images(self) -> list[Image]:
        """Each of its images once, in order."""
        sequences = (self.prompt, *(path.ids for path in self.paths))
        return list(dict.fromkeys(image for ids in sequences for _, image in images_in(ids)))

    def to_row(self, context: dict[str, Any] | None = None) -> dict[str, Any]:
        responses = [response.flat() for response in self.responses]
        if any(images := list(map(images_in, [self.prompt, *(response.ids for response in responses)]))):
            context = {_IMAGES: images} | (context or {})
        return {
            "prompt_ids": self.prompt,
            "response_ids": [response.ids for response in responses],
            "response_masks": [response.mask for response in responses],
            "pairs": self.pairs,
            "label": self.label,
            "truncated": self.truncated,
        } | ({"context": json.dumps(context, default=str)} if context else {})

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Example":
        sequences = [row["prompt_ids"], *row["response_ids"]]
        if (row.get("context") or "").startswith(f'{{"{_IMAGES}"'):
            sequences = list(map(with_images, sequences, json.loads(row["context"])[_IMAGES]))
        responses = list(map(Response.from_flat, sequences[1:], row["response_masks"]))
        pairs = [(chosen, rejected) for chosen, rejected in row["pairs"]]
        return cls(sequences[0], responses, pairs, row["label"], row["truncated"])


SCHEMA = pa.schema(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.list_(pa.int32())),
        "response_masks": pa.list_(pa.list_(pa.bool_())),
        "pairs": pa.list_(pa.list_(pa.int32())),
        "label": pa.bool_(),
        "truncated": pa.bool_(),
        "context": pa.string(),  # JSON with the places of any images and, for sampling, the prompt and other columns
    }
)

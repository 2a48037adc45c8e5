"""The lengths of the examples that a run will see, and the largest micro-batch that they give."""

from dataclasses import dataclass, replace

import numpy as np

from conf.schema import Data
from trainers.kernels.delta import CHUNK as DELTA_CHUNK


@dataclass(frozen=True)
class PassSize:
    """What the memory of one pass depends on."""

    tokens: float
    keys: float  # attention and whole-row mixers read a prompt again for each further completion
    scored: float  # tokens that reach the head
    cells: float  # pairs of a query and a key
    masked: float  # the pairs that need a mask, because their queries start later than their keys
    chunked: float = 0  # the tokens with the padding of a GPU's delta rule, which fills each segment's last chunk


@dataclass(frozen=True)
class Lengths:
    """Each array has an entry for each example, in the order in which steps take them."""

    prompts: np.ndarray
    completions: np.ndarray  # the tokens of all its completions
    longest: np.ndarray  # the tokens of its longest completion
    counts: np.ndarray  # the number of its completions

    @classmethod
    def alike(cls, prompt: int, completion: int, count: int, examples: int) -> "Lengths":
        return cls(*(np.full(examples, value) for value in (prompt, completion * count, completion, count)))

    @classmethod
    def of_groups(cls, prompts: np.ndarray, completion: int, count: int) -> "Lengths":
        """Prompts of these lengths, each with `count` completions of the same length."""
        return replace(cls.alike(0, completion, count, len(prompts)), prompts=prompts)

    @classmethod
    def at_most(cls, data: Data, count: int, examples: int) -> "Lengths":
        """The worst case under `data.max_length`: a prompt of one token, so that the completions share nothing."""
        return cls.alike(1, data.max_length - 1, count, examples)

    def cut(self, data: Data) -> "Lengths":
        """These examples, truncated to a lower `data.max_length`."""
        prompts = np.minimum(self.prompts, np.maximum(data.min_prompt_length, data.max_length - self.longest))
        longest = np.minimum(self.longest, data.max_length - prompts)
        return replace(
            self, prompts=prompts, longest=longest, completions=np.minimum(self.completions, longest * self.counts)
        )

    def divided(self, budget: float, packed: bool) -> "Lengths":
        """The largest part of each group, if a group's completions may go to several micro-batches."""
        if packed:  # a part may always hold as many completion tokens as prompt tokens
            fitting = np.maximum(budget - self.prompts, self.prompts) // np.maximum(self.longest, 1)
        else:
            fitting = budget // (self.prompts + self.longest)
        counts = np.clip(fitting, 1, self.counts).astype(np.int64)
        return replace(self, counts=counts, completions=np.minimum(self.completions, counts * self.longest))

    def tokens(self, packed: bool = True) -> np.ndarray:
        return self.prompts + self.completions if packed else self.counts * (self.prompts + self.longest)

    def largest_step(self, batch_size: int, packed: bool) -> int:
        """The tokens of the largest step, as one micro-batch."""
        starts = np.arange(0, len(self.prompts), batch_size)
        if packed:
            return int(np.add.reduceat(self.tokens(), starts).max())
        rows, longest = np.add.reduceat(self.counts, starts), np.maximum.reduceat(self.prompts + self.longest, starts)
        return int((rows * longest).max())

    def load(self, budget: float, packed: bool) -> PassSize:
        """The largest example, and as many average ones beside it as the budget holds."""
        columns = self._sizes(packed)
        at = (tokens := columns[0]).argmax()
        beside = max(0.0, budget - tokens[at]) / tokens.sum()
        return PassSize(*(float(column[at] + beside * column.sum()) for column in columns))

    def average(self, examples: float, packed: bool) -> PassSize:
        return PassSize(*(float(examples * column.mean()) for column in self._sizes(packed)))

    def _sizes(self, packed: bool) -> tuple[np.ndarray, ...]:
        """The fields of `PassSize`, for each example."""
        tokens, path = self.tokens(packed).astype(float), (self.prompts + self.longest).astype(float)
        if packed:
            further = np.maximum(self.counts - 1, 0)
            keys, masked = tokens + further * self.prompts, self.completions * further / (further + 1) * path
        else:
            keys, masked = tokens, tokens * path
        each = self.completions / np.maximum(self.counts, 1)
        chunks = np.ceil(self.prompts / DELTA_CHUNK) + self.counts * np.ceil(each / DELTA_CHUNK)
        return tokens, keys, self.completions, tokens * path, masked, DELTA_CHUNK * chunks if packed else tokens

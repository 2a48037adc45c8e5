"""Each mode's collator: a global batch of examples becomes the work of one optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from data.examples import Example
from data.tokens.truncation import cut_responses

T = TypeVar("T")


@dataclass(frozen=True)
class Counts:
    """The sizes of a whole step, over all ranks. Losses divide by these."""

    examples: int
    pairs: int
    tokens: int  # the trained tokens
    preferred_tokens: int  # the trained tokens of chosen and of desirable completions

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Counts":
        tokens = sum(response.trained for example in examples for response in example.responses)
        preferred = [example.responses[chosen] for example in examples for chosen, _ in example.pairs]
        preferred += [example.responses[0] for example in examples if example.label]
        pairs = sum(len(example.pairs) for example in examples)
        return cls(len(examples), pairs, tokens, sum(response.trained for response in preferred))


@dataclass
class Step:
    examples: list[Example]
    # KTO only: each prompt with another example's response, scored without gradient.
    mismatched: list[Example] = field(default_factory=list)

    @property
    def scored(self) -> list[Example]:
        return self.examples + self.mismatched


def rotate(items: Sequence[T]) -> list[T]:
    """Shift the items left by one, so that the first comes last."""
    return [*items[1:], *items[:1]]


def collate(examples: list[Example], max_length: int) -> Step:
    """A step of the examples alone, which is all that most losses need."""
    return Step(examples)


def collate_kto(examples: list[Example], max_length: int) -> Step:
    """Add each prompt with the next example's response, for the KL estimate. A single example gets no mismatch."""
    if len(examples) < 2:
        return Step(examples)
    mismatched = [
        cut_responses(Example(example.prompt, following.responses), max_length)
        for example, following in zip(examples, rotate(examples), strict=True)
    ]
    return Step(examples, mismatched)

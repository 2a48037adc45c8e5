"""What sampling produces: an episode is one attempt at one row, and a turn is one call of the model in it."""

import json
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, Literal

from data.examples import Example, Response
from data.records import Record


@dataclass
class Prompt:
    """A dataset row to sample from."""

    index: int  # in its corpus
    ids: list[int]
    record: Record  # the prompt as text or messages
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for rewards
    source: str = ""  # the dataset's name

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Prompt":
        context = json.loads(row["context"])
        return cls(
            row["index"], row["prompt_ids"], Record.from_stored(context["record"]), context["columns"], row["source"]
        )


@dataclass(frozen=True)
class ModelInput:
    """Everything that the model is conditioned on in one call."""

    ids: list[int]


@dataclass
class Turn:
    input: ModelInput
    ids: list[int] = field(default_factory=list)  # as sampled, with the stop token if there was one
    logprobs: list[float] = field(default_factory=list)  # the sampler's, at its temperature; empty if it gives none
    finish_reason: Literal["stop", "length"] | None = None  # None while the turn is being sampled

    @property
    def finished(self) -> bool:
        """Whether the model ended the turn itself."""
        return self.finish_reason == "stop"


@dataclass
class Episode:
    row: Prompt
    turns: list[Turn]
    text: str = ""  # the completion as rewards read it, with its reasoning markers
    reward: float | None = None  # None until it is scored, and if no reward term applies
    terms: dict[str, float] = field(default_factory=dict)  # each term's value, before its weight
    extra: dict[str, Any] = field(default_factory=dict)  # what reward functions gave to `log_extra`

    @property
    def prompt_ids(self) -> list[int]:
        return self.turns[0].input.ids

    @property
    def completion_ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    @property
    def logprobs(self) -> list[float]:
        return [value for turn in self.turns for value in turn.logprobs]

    @property
    def finished(self) -> bool:
        return self.turns[-1].finished

    @property
    def score(self) -> float:
        """The reward of an episode that is known to have one."""
        assert self.reward is not None
        return self.reward

    def for_prompt(self, row: Prompt) -> "Episode":
        """The same single-turn completion after another prompt."""
        (turn,) = self.turns
        return replace(self, row=row, turns=[replace(turn, input=ModelInput(row.ids))])

    def to_response(self) -> Response:
        """The sampled tokens as paths in the prefix forest. Each turn follows the input that the sampler saw."""
        branches = []
        for turn in self.turns[1:]:
            shared = len(commonprefix([self.prompt_ids, turn.input.ids]))
            context = turn.input.ids[shared:]
            mask = [False] * len(context) + [True] * len(turn.ids)
            branches.append(Response(context + turn.ids, mask, back=len(self.prompt_ids) - shared))
        return Response(self.turns[0].ids, branches=branches)

    def to_example(self, label: bool | None = None) -> Example:
        return Example(self.prompt_ids, [self.to_response()], label=label)

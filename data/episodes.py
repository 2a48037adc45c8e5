"""What sampling produces: an episode is one attempt at one row, and a turn is one call of the model in it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import Any, Literal

from data.examples import Example, Response
from data.images import images_in, with_images
from data.records import Content, Record, Turns


@dataclass
class Prompt:
    """A dataset row to sample from."""

    index: int  # in its corpus
    ids: list[int]
    record: Record  # the prompt as text or messages
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for rewards
    source: str = ""  # the dataset's name
    teacher_context: list[int] = field(default_factory=list)  # what only a teacher reads

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Prompt":
        context = json.loads(row["context"])
        ids, record = Example.from_row(row).prompt, Record.from_stored(context["record"])
        return cls(row["index"], ids, record, context["columns"], row["source"])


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

    @property
    def without_stop(self) -> list[int]:
        return self.ids[:-1] if self.finished else self.ids


@dataclass
class Trace:
    """What happened in an agent's episode, beside its tokens."""

    prompt: Content  # the row's, with whatever the environment has added
    messages: Turns = field(default_factory=list)  # all of them, in the order in which they came
    start: int = 0  # how many of them the model's first call had
    tools: list[dict[str, Any]] | None = None  # those of the last call
    calls: int = 0  # of tools, the malformed ones included
    errors: int = 0  # calls that raised, timed out or were malformed
    malformed: int = 0
    ending: str | None = None  # why the episode was cut short
    failure: str | None = None  # what the user's code raised outside a tool. Such an episode gets no reward.
    rewards: dict[str, float | None] = field(default_factory=dict)  # from the environment or the agent's function
    holder: tuple[int, int] | None = None  # the rank and the key of its environment, until it has been scored

    @property
    def completion(self) -> Turns:
        return self.messages[self.start :]


@dataclass
class Episode:
    row: Prompt
    turns: list[Turn]
    text: str = ""  # the last completion as rewards read it, with its reasoning markers
    reward: float | None = None  # None until it is scored, and if no reward term applies
    terms: dict[str, float] = field(default_factory=dict)  # each term's value, before its weight
    extra: dict[str, Any] = field(default_factory=dict)  # what reward functions gave to `log_extra`
    trace: Trace | None = None  # an agent's episode has one, and may have no turn at all

    @property
    def prompt(self) -> Content:
        return self.trace.prompt if self.trace else self.row.record.prompt

    @property
    def context(self) -> Content:
        """All that came before the last completion."""
        if not self.trace:
            return self.prompt
        replies = [at for at, message in enumerate(self.trace.messages) if message["role"] == "assistant"]
        return self.trace.messages[: max(self.trace.start, *replies, 0)]

    @property
    def prompt_ids(self) -> list[int]:
        return self.turns[0].input.ids if self.turns else self.row.ids

    @property
    def completion_ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    @property
    def logprobs(self) -> list[float]:
        return [value for turn in self.turns for value in turn.logprobs]

    @property
    def finished(self) -> bool:
        is_cut = self.trace and (self.trace.ending or self.trace.failure)
        return bool(self.turns) and self.turns[-1].finished and not is_cut

    @property
    def is_clipped(self) -> bool:
        """Whether its last turn ran out of tokens, which is not the only way for an agent's to be unfinished."""
        return bool(self.turns) and not self.turns[-1].finished and not (self.trace and self.trace.ending)

    @property
    def score(self) -> float:
        """The reward of an episode that is known to have one."""
        assert self.reward is not None
        return self.reward

    def for_prompt(self, row: Prompt) -> "Episode":
        """The same single-turn completion after another prompt."""
        (turn,) = self.turns
        return replace(self, row=row, turns=[replace(turn, input=ModelInput(row.ids))])

    def to_response(self, prompt: list[int] | None = None) -> Response:
        """The sampled tokens as paths after a prompt, by default its own. Each turn follows the input that it had.

        A turn whose input continues the turn before it extends that turn's path.
        """
        paths: list[tuple[list[int], list[bool]]] = []
        for turn in self.turns:
            if not paths or turn.input.ids[: len(paths[-1][0])] != paths[-1][0]:
                paths.append(([], []))
            mask = paths[-1][1] + [False] * (len(turn.input.ids) - len(paths[-1][1])) + [True] * len(turn.ids)
            paths[-1] = turn.input.ids + turn.ids, mask
        prompt, responses = prompt or self.prompt_ids, []
        for ids, mask in paths:
            shared = len(commonprefix([prompt, ids[: mask.index(True)]]))
            responses.append(
                Response(ids[shared:], None if all(mask[shared:]) else mask[shared:], len(prompt) - shared)
            )
        return replace(responses[0], branches=responses[1:]) if responses else Response([])

    def to_example(self, label: bool | None = None) -> Example:
        return replace(group_example([self]), label=label)


def group_example(episodes: Sequence[Episode], pairs: Sequence[tuple[int, int]] = ()) -> Example:
    """One row's episodes as an example. Their prompts may differ, as an environment may add to each."""
    prompt = list(commonprefix([episode.prompt_ids for episode in episodes])) or episodes[0].prompt_ids
    responses = [episode.to_response(prompt) for episode in episodes]
    return Example(prompt, responses, list(pairs), teacher_context=episodes[0].row.teacher_context)


def in_groups(episodes: list[Episode], size: int) -> list[list[Episode]]:
    return [episodes[first : first + size] for first in range(0, len(episodes), size)]


def turns_of(prompt: list[int], response: Response, *, is_cut: bool = False) -> list[Turn]:
    """A response's runs of trained tokens, as if they had been sampled. `to_response` makes it again from these."""
    turns = []
    for path in (*response.branches, response):
        ids = path.context(prompt)
        for is_trained, run in groupby(zip(path.mask or [True] * len(path.ids), path.ids, strict=True), itemgetter(0)):
            tokens = [token for _, token in run]
            turns += [Turn(ModelInput(ids), tokens, finish_reason="stop")] * is_trained
            ids = ids + tokens
    if is_cut:
        turns[-1].finish_reason = "length"
    return turns


def images_of_episodes(episodes: Sequence[Episode]) -> list[Any] | None:
    """What storing the episodes as JSON loses, if anything: which of their prompts' tokens are which image."""
    images = [images_in(ids) for ids in _prompts(episodes)]
    return images if any(images) else None


def restore_images(episodes: Sequence[Episode], images: list[Any] | None) -> None:
    for ids, own in zip(_prompts(episodes), images or (), strict=False):
        ids[:] = with_images(ids, own)


def _prompts(episodes: Sequence[Episode]) -> list[list[int]]:
    return [ids for episode in episodes for ids in (episode.row.ids, *(turn.input.ids for turn in episode.turns))]

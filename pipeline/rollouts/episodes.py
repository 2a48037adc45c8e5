"""Prompts and the replies drawn for them, with the work shared between the ranks."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from data.examples import Example, Response
from data.records import Content, Record
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import progress
from pipeline.rollouts.samplers import server_for
from pipeline.runs.run import Run
from trainers.rewards.functions import as_json
from trainers.rewards.reasoning import Reasoning, begun_turn, reasoning_of
from trainers.sampling.sampler import BuiltinSampler, Sample, Sampler
from trainers.scoring.loaded import LoadedModel

TRAINING, HELD_OUT = 0, 1  # the streams of random numbers


@dataclass
class Prompt:
    index: int  # its row in the corpus
    ids: list[int]
    record: Record
    columns: dict[str, Any]
    source: str

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Prompt":
        context = json.loads(row["context"])
        return cls(row["index"], row["prompt_ids"], Record(**context["record"]), context["columns"], row["source"])


@dataclass
class Rollout:
    """One sample, as a line of samples.jsonl."""

    index: int  # of its prompt
    prompt: Content
    reply: str
    prompt_ids: list[int]
    reply_ids: list[int]  # as drawn
    finished: bool
    reward: float | None = None
    terms: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # what the reward functions gave to `log_extra`
    log_probs: list[float] = field(default_factory=list, compare=False)  # the sampler's, which are not stored

    def line(self) -> dict[str, Any]:
        left_out = ("log_probs",) if self.extra else ("log_probs", "extra")  # the first release's lines have none
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @property
    def continuation(self) -> str:
        """The reply in a row of data, where it follows the prompt."""
        return Reasoning().continuing(self.prompt, self.reply)

    @property
    def score(self) -> float:
        assert self.reward is not None
        return self.reward

    def example(self, label: bool | None = None) -> Example:
        return Example(self.prompt_ids, [Response(self.reply_ids)], label=label)


def rollout_of(prompt: Prompt, sample: Sample, tokenizer: Tokenizer) -> Rollout:
    """The sample with its text, which holds the markers of its reasoning, also one that the prompt ends with."""
    said, reasoning = as_json(prompt.record.prompt), reasoning_of(tokenizer)
    is_text, begun = isinstance(said, str), begun_turn(said)
    opening = reasoning.opened_by(prompt.ids, tokenizer, begun)
    text = opening + reasoning.decode(sample, tokenizer, prompt.ids if is_text or begun or opening else ())
    return Rollout(prompt.index, said, text, prompt.ids, sample.ids, sample.finished, log_probs=sample.log_probs)


def sample_rollouts(
    run: Run, model: LoadedModel, prompts: Sequence[Prompt], count: int, stream: Sequence[int]
) -> list[Rollout]:
    """`count` samples for each prompt, in order, on every rank. `stream` keeps one draw apart from another."""
    ranks, tokenizer, server = run.ranks, model.vocabulary.tokenizer, server_for(run, model)
    sampler: Sampler = server or BuiltinSampler(model.scorer, run.config.sampling, model.stop_ids(), len(tokenizer))
    sampler.sync(model)
    ids, seeds = [prompt.ids for prompt in prompts], _seeds(run, prompts, stream)
    mine = slice(None) if server else slice(ranks.rank, None, ranks.size)
    with progress("Sampling", len(ids[mine])) as bar:
        drawn = sampler.sample(ids[mine], count, seeds[mine], bar)
        if not server:
            shares = ranks.gather(drawn)
            drawn = [shares[at % ranks.size][at // ranks.size] for at in range(len(prompts))]
    return _rollouts(prompts, drawn, tokenizer)


def start_rollouts(
    run: Run, model: LoadedModel, prompts: Sequence[Prompt], count: int, stream: Sequence[int]
) -> Callable[[], list[Rollout]]:
    """Begin `sample_rollouts` with the model's present weights. The function that it returns waits for the samples.

    All ranks must call both. Only a server draws in the background, so that the model may train meanwhile.
    """
    if not (server := server_for(run, model)):
        rollouts = sample_rollouts(run, model, prompts, count, stream)
        return lambda: rollouts
    server.sync(model)
    wait = server.start([prompt.ids for prompt in prompts], count, _seeds(run, prompts, stream))
    return lambda: _rollouts(prompts, wait(), model.vocabulary.tokenizer)


def _seeds(run: Run, prompts: Sequence[Prompt], stream: Sequence[int]) -> list[list[int]]:
    return [[run.config.seed, *stream, at] for at in range(len(prompts))]


def _rollouts(prompts: Sequence[Prompt], drawn: list[list[Sample]], tokenizer: Tokenizer) -> list[Rollout]:
    return [rollout_of(prompt, sample, tokenizer) for prompt, own in zip(prompts, drawn, strict=True) for sample in own]

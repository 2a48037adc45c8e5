"""Sampling a run's episodes, in its own processes or on a vLLM server."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

from data.batching.batches import flatten
from data.corpus.prepare import ExampleSpec
from data.episodes import Episode, ModelInput, Prompt, Turn
from data.tokens.completion_text import completion_text
from data.tokens.dialogue import DialogueFormat
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import progress
from pipeline.rollouts.grader import Grader
from pipeline.rollouts.outcomes import check_episodes
from pipeline.rollouts.server import connect
from pipeline.runs.run import Run
from pipeline.setup.data import prepare_data, prompt_spec, rendering_of, vocabulary_of
from pipeline.setup.memory import reward_bytes
from pipeline.setup.run_data import RunData
from trainers.agents.session import Batch, Session
from trainers.models.precision import compute_precision
from trainers.models.roles import policy_files
from trainers.sampling.sampler import BuiltinSampler, Sampler, SampleRequest
from trainers.sampling.turn_queue import TurnService
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")

TRAINING, HELD_OUT = 0, 1  # the first numbers of the random streams
_AT_ONCE = 256  # an agent's episodes for each rank


@dataclass(frozen=True)
class _Order:
    """`count` episodes for each prompt."""

    prompts: Sequence[Prompt]
    count: int
    seeds: Sequence[Sequence[int]]  # one for each prompt
    greedy: bool

    def __getitem__(self, part: slice) -> "_Order":
        return replace(self, prompts=self.prompts[part], seeds=self.seeds[part])


class Rollouts:
    """All ranks call its methods, and all get every episode. Making it refuses a server that is missing or unfit."""

    def __init__(self, run: Run, data: RunData) -> None:
        self.run, self._has_played = run, False
        self._held: Sampler | None = None
        self._form = (
            DialogueFormat(data.rendering.tokenizer, data.rendering.settings, data.rendering.stops, run.today)
            if run.agent
            else None
        )
        self.server = connect(run, data) if run.config.sampling.engine == "vllm" else None

    def sample(
        self,
        model: LoadedModel,
        prompts: Sequence[Prompt],
        count: int,
        stream: Sequence[int],
        grade: Callable[[list[Episode]], None] | None = None,
        *,
        greedy: bool = False,
        first: int = 0,
    ) -> list[Episode]:
        """`count` episodes for each prompt, in order. `stream` and a prompt's number, from `first`, seed its episodes.

        An environment is kept until its episode is scored, and a run makes no more of them than a training batch needs.
        So episodes with environments go to `grade` a batch at a time. Any others are left unscored.
        """
        config, agent, order = self.run.config, self.run.agent, self._order(prompts, count, stream, greedy, first)
        with progress("Sampling", len(prompts)) as bar, self._sampler_for(model) as sampler:
            if not agent:
                return _complete(sampler, order, model.vocabulary.tokenizer, bar)()
            most = (
                config.train.batch_size * config.mode.samples if agent.environments else _AT_ONCE * self.run.ranks.size
            )
            episodes, size = list[Episode](), max(1, most // count)
            for start in range(0, len(prompts), size):
                episodes += (part := self._play(sampler, order[start : start + size], bar)())
                if grade and agent.environments:
                    grade(part)
        return episodes

    def submit(
        self, model: LoadedModel, prompts: Sequence[Prompt], count: int, stream: Sequence[int], *, greedy: bool = False
    ) -> Callable[[], list[Episode]]:
        """Begin a training batch with the model's present weights, and return a function that waits for it."""
        order, tokenizer = self._order(prompts, count, stream, greedy), model.vocabulary.tokenizer
        with self._sampler_for(model) as sampler:
            return self._play(sampler, order) if self.run.agent else _complete(sampler, order, tokenizer)

    @contextmanager
    def holding(self, model: LoadedModel) -> Iterator[None]:
        """Give the sampler this model's weights once for all the calls in the block, which must not change them."""
        with self._sampler_for(model) as self._held:
            try:
                yield
            finally:
                self._held = None

    def _order(
        self, prompts: Sequence[Prompt], count: int, stream: Sequence[int], greedy: bool, first: int = 0
    ) -> _Order:
        seeds = [[self.run.config.seed, *stream, first + at] for at in range(len(prompts))]
        return _Order(prompts, count, seeds, greedy)

    def _play(
        self, sampler: Sampler, order: _Order, on_progress: OnProgress | None = None
    ) -> Callable[[], list[Episode]]:
        """Begin an agent's episodes."""
        agent, form, count = self.run.agent, self._form, order.count

        def start(rows: Sequence[int], service_for: Callable[[int], TurnService]) -> Callable[[], list[list[Episode]]]:
            assert agent and form
            batch = Batch(self.run.config, form, service_for(len(rows) * count))
            sessions = [
                Session(batch, number, order.prompts[at], [*order.seeds[at], sample])
                for number, (at, sample) in enumerate(product(rows, range(count)))
            ]
            finish = agent.start(sessions)

            def results() -> list[list[Episode]]:
                finish(on_progress and (lambda done: on_progress(done * len(order.prompts) / len(sessions))))
                return [[own.episode for own in sessions[at : at + count]] for at in range(0, len(sessions), count)]

            return results

        def checked() -> list[Episode]:
            episodes = flatten(wait())
            check_episodes(self.run, episodes, are_first=not self._has_played)
            self._has_played = True
            return episodes

        wait = sampler.play(len(order.prompts), start, greedy=order.greedy)
        return checked

    @cached_property
    def _reward_bytes(self) -> int:
        config, device = self.run.config, self.run.ranks.device
        return reward_bytes(config, compute_precision(config, device))

    @contextmanager
    def _sampler_for(self, model: LoadedModel) -> Iterator[Sampler]:
        if self._held:
            yield self._held
            return
        server, files = self.server, model.builder.files
        if server and (files == policy_files(self.run.config) or server.serving.can_hold(model.scorer.model.config)):
            server.sync(model)
            yield server
            return
        if server:
            log.warning(
                f"{files.path} differs in shape from the server's model, so the built-in sampler is used for it."
            )
        with closing(BuiltinSampler(self.run.config.sampling, self.run.ranks, self._reward_bytes)) as sampler:
            sampler.start()
            sampler.sync(model)
            yield sampler


def _complete(
    sampler: Sampler, order: _Order, tokenizer: Tokenizer, on_progress: OnProgress | None = None
) -> Callable[[], list[Episode]]:
    """Begin episodes of one turn."""
    pairs = zip(order.prompts, order.seeds, strict=True)
    requests = [SampleRequest(ModelInput(row.ids), order.count, seed, order.greedy) for row, seed in pairs]
    wait = sampler.submit(requests, on_progress)
    return lambda: [
        episode_of(row, turn, tokenizer) for row, own in zip(order.prompts, wait(), strict=True) for turn in own
    ]


def prepare_rollouts(run: Run, spec: ExampleSpec | None = None) -> tuple[RunData, Rollouts, Grader]:
    """The prompts, the sampler and the rewards. The rewards come first, so that a wrong one is refused at once."""
    vocabulary = vocabulary_of(run)
    grader = Grader(run, rendering_of(run, vocabulary))
    data = prepare_data(run, spec or prompt_spec(run.config), vocabulary)
    grader.rewards.expect_columns(chain(data.train.other_columns(), data.held_out.other_columns()))
    return data, Rollouts(run, data), grader


def episode_of(row: Prompt, turn: Turn, tokenizer: Tokenizer) -> Episode:
    return Episode(row, [turn], completion_text(turn, row.record.prompt, tokenizer))

"""Sampling a run's episodes, in its own processes or on a vLLM server."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain

from data.episodes import Episode, ModelInput, Prompt, Turn
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import progress
from pipeline.rollouts.grader import Grader
from pipeline.rollouts.server import connect
from pipeline.runs.run import Run
from pipeline.setup.data import prepare_data, prompt_spec, rendering_of
from pipeline.setup.memory import reward_bytes
from pipeline.setup.run_data import RunData
from trainers.models.builder import compute_precision
from trainers.models.files import policy_files
from trainers.models.vocabulary import load_vocabulary
from trainers.rewards.reasoning import prefill_of, reasoning_of
from trainers.sampling.sampler import BuiltinSampler, Sampler, SampleRequest
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")

TRAINING, HELD_OUT = 0, 1  # the first numbers of the random streams


class Rollouts:
    """All ranks call its methods, and all get every episode. Making it refuses a server that is missing or unfit."""

    def __init__(self, run: Run, data: RunData) -> None:
        self.run = run
        self.server = connect(run, data) if run.config.sampling.engine == "vllm" else None

    def sample(
        self, model: LoadedModel, prompts: Sequence[Prompt], count: int, stream: Sequence[int], *, greedy: bool = False
    ) -> list[Episode]:
        """`count` unscored episodes for each prompt, in order. `stream` selects the random numbers."""
        with progress("Sampling", len(prompts)) as bar:
            return self.submit(model, prompts, count, stream, bar, greedy=greedy)()

    def submit(
        self,
        model: LoadedModel,
        prompts: Sequence[Prompt],
        count: int,
        stream: Sequence[int],
        on_progress: OnProgress | None = None,
        *,
        greedy: bool = False,
    ) -> Callable[[], list[Episode]]:
        """Begin `sample` with the model's present weights, and return a function that waits for the episodes."""
        seed, tokenizer = self.run.config.seed, model.vocabulary.tokenizer
        requests = [
            SampleRequest(ModelInput(row.ids), count, [seed, *stream, at], greedy) for at, row in enumerate(prompts)
        ]
        with self._sampler_for(model) as sampler:
            sampler.sync(model)
            wait = sampler.submit(requests, on_progress)
        return lambda: [
            episode_of(row, turn, tokenizer) for row, own in zip(prompts, wait(), strict=True) for turn in own
        ]

    @cached_property
    def _reward_bytes(self) -> int:
        config, device = self.run.config, self.run.ranks.device
        return reward_bytes(config, compute_precision(config, device))

    @contextmanager
    def _sampler_for(self, model: LoadedModel) -> Iterator[Sampler]:
        server, files = self.server, model.builder.files
        if server and (files == policy_files(self.run.config) or server.serving.can_hold(model.scorer.model.config)):
            yield server
            return
        if server:
            log.warning(
                f"{files.path} differs in shape from the server's model, so the built-in sampler is used for it."
            )
        with closing(BuiltinSampler(self.run.config.sampling, self.run.ranks, self._reward_bytes)) as sampler:
            sampler.start()
            yield sampler


def prepare_rollouts(run: Run) -> tuple[RunData, Rollouts, Grader]:
    """The prompts, the sampler and the rewards. The rewards come first, so that a wrong one is refused at once."""
    vocabulary = load_vocabulary(run.config)
    grader = Grader(run, rendering_of(run, vocabulary))
    data = prepare_data(run, prompt_spec(run.config), vocabulary)
    grader.rewards.expect_columns(chain(data.train.other_columns(), data.held_out.other_columns()))
    return data, Rollouts(run, data), grader


def episode_of(row: Prompt, turn: Turn, tokenizer: Tokenizer) -> Episode:
    """A one-turn episode. Its text holds its reasoning markers, also an opening one that the prompt ends with."""
    prompt, reasoning = row.record.prompt, reasoning_of(tokenizer)
    begun = prefill_of(prompt)
    opening = reasoning.opened_by(row.ids, tokenizer, begun)
    text = reasoning.decode(turn, tokenizer, after_input=bool(isinstance(prompt, str) or begun or opening))
    return Episode(row, [turn], opening + text)

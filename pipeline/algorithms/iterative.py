"""Iterative training: each round samples, scores, makes training examples of the samples, and trains on those.

A round's samples and reference scores are kept in its folder, so a restart repeats no finished work. If they are
damaged, the run falls back to a checkpoint whose weights can produce them again.
"""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
from datasets import Dataset

from conf.schema import Config
from data.batching.loader import GlobalLoader
from data.episodes import Episode, Prompt
from data.errors import StopTraining, UserError
from data.examples import SCHEMA
from data.tokens.completion_text import markers_of
from pipeline.algorithms.base import Phase, Round, Steps
from pipeline.algorithms.online import Online
from pipeline.algorithms.processors import RoundExamples, make_examples
from pipeline.algorithms.tagging import Tagger
from pipeline.evaluation.sampled import SampleEvaluator
from pipeline.process.console import progress, say
from pipeline.rollouts.files import read_samples, unless_outdated, write_samples
from pipeline.rollouts.outcomes import EpisodeDisplay, agent_metrics
from pipeline.rollouts.rollouts import TRAINING
from pipeline.runs import migrate
from pipeline.runs.run import Run
from pipeline.runs.state import RoundState, TrainState
from pipeline.runs.stored import ROUNDS, SAMPLES, round_folder
from pipeline.runs.summary import RoundSummary
from pipeline.setup.fork import Fork
from pipeline.setup.memory import DataProfile
from pipeline.setup.models import Models, reference_counts
from pipeline.setup.objective import checked_objective, weigh_classes
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import Schedule
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores, is_intact, score_reference
from trainers.training.checkpoints import Checkpoint
from trainers.training.sequence_trainer import SequenceTrainer

log = logging.getLogger("preftune")


class Iterative(Online):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.min_batch_size = checked_objective(config).min_batch_size

    def check_size(self, examples: int) -> None:
        """A round's batch shrinks to the examples that the round has."""

    def prepare(self, run: Run) -> RunData:
        data = super().prepare(run)
        self.tagger = Tagger(self.config, data.rendering) if self.config.mode.processor == "csft" else None
        for evaluator in self.evaluators:
            if isinstance(evaluator, SampleEvaluator):
                evaluator.rewrite_prompts = lambda prompts, state: self._as_asked(prompts, state.progress)
        return data

    def plan(self, run: Run, data: RunData, fork: Fork) -> DataProfile:
        self.last, self._first_step = fork.rounds + self.config.mode.rounds, fork.step
        if most := self.config.train.max_steps:
            self.max_steps = fork.step + most * self.config.mode.rounds
        return DataProfile.of_prompts(self.config, data)

    def missing_for(self, checkpoint: Checkpoint) -> str | None:
        """A checkpoint inside a round needs what the weights of that round's start produced."""
        saved = TrainState.parse(checkpoint.state)
        assert saved.progress
        if saved.round:
            return None
        number, prompts = saved.number + 1, self._next_prompts(saved.progress)[1]
        episodes = self._stored_samples(number, self._as_asked(prompts, saved.progress))
        if all(episode.reward is None for episode in episodes):  # a round that trained had a reward for some
            return f"its {_samples_file(number)} is incomplete"
        scored_by_lost_weights = self.config.mode.reference == "previous" and number > 1
        if scored_by_lost_weights and not self.run.ranks.on_main(lambda: is_intact(self._scores_folder(number))):
            return f"its scores in {round_folder(number)}/reference are incomplete"
        return None

    def first_state(self, fork: Fork) -> TrainState:
        tag = fork.state.progress.tag if fork.state and fork.state.progress else None
        progress = RoundState(fork.rounds, fork.step, fork.position, tag)
        return TrainState(fork.step, progress=progress, round=RoundSummary(fork.rounds))

    def phases(self, models: Models, state: TrainState) -> Iterator[Phase]:
        assert state.progress
        self.models, self._show = models, EpisodeDisplay(self.run)
        self.run.require_space(models.policy.scorer.model, self.last - state.number, with_optimizer=False)
        self.run.ranks.on_main(lambda: self._discard_rounds_after(state.number + 1))
        return self._rounds(state.progress, resumed=state.round is None)

    def _rounds(self, state: RoundState, *, resumed: bool) -> Iterator[Phase]:
        while state.rounds < self.last:
            phase = self._round(state, resumed=resumed)
            assert phase.round
            state, resumed = phase.round.progress, False
            yield phase

    def _round(self, state: RoundState, *, resumed: bool) -> Phase:
        """The round after `state`. If it is `resumed`, it has begun to train, and its stored files are used."""
        run, mode, number = self.run, self.config.mode, state.rounds + 1
        loader, prompts = self._next_prompts(state)
        if not prompts:
            raise self._stop(state, "Every prompt is mastered.")
        say(f"\nRound {number} of {self.last}: {len(prompts):,} prompts, {mode.samples} samples each.", "bold")
        episodes = self._scored_samples(state, prompts, resumed=resumed)
        mastered = []
        if mode.mastered is not None:
            unmastered = {e.row.index for e in episodes if e.reward is None or e.reward <= mode.mastered}
            mastered = [prompt.index for prompt in prompts if prompt.index not in unmastered]
        for index in mastered:
            loader.exclude_index(index)
        reward = fmean(episode.reward for episode in episodes if episode.reward is not None)
        episodes, tag = self.tagger.tag_with_rewards(prompts, episodes) if self.tagger else (episodes, None)
        made = make_examples(episodes, self.config, markers_of(self.data.vocabulary.tokenizer))
        run.write_lines(f"{round_folder(number)}/pairs.jsonl", made.lines)
        nothing_to_learn = not made.examples and len(mastered) == len(prompts)
        steps = None if nothing_to_learn else self._steps(state, made, resumed=resumed)
        summary = RoundSummary(number, len(prompts), len(episodes), len(mastered), reward, len(made.examples))
        summary.dropped, summary.notes = dict(made.dropped), dict(+made.notes)
        after = RoundState(number, state.steps + (steps.count if steps else 0), loader.state_dict(), tag)
        metrics = (run.summary.logged or {}) | {"round": number, "reward": reward, "examples": len(made.examples)}
        return Phase(steps, Round(summary, after, metrics | agent_metrics(episodes)))

    def _next_prompts(self, state: RoundState) -> tuple[GlobalLoader, list[Prompt]]:
        """The prompts of the round after `state`, and the loader that has given them."""
        config, train = self.config, self.data.train
        excluded = set(state.prompts.get("excluded_indices", ()))
        left = sum(index not in excluded for index in train.column("index"))
        size = max(1, min(config.mode.prompts, left))
        loader = GlobalLoader(train.table, size, config.seed, shuffle=config.data.shuffle)
        if state.prompts:
            loader.load_state_dict(state.prompts)
            if size < config.mode.prompts:  # one batch is all that is left
                loader.reshuffle()
        rows: dict[int, dict[str, Any]] = {}
        while left and not rows:  # a weighted mix repeats rows, and a repeat may be mastered by now
            rows = {row["index"]: row for row in next(loader)["examples"] if row["index"] not in excluded}
        return loader, [Prompt.from_row(row) for row in rows.values()]

    def _as_asked(self, prompts: list[Prompt], state: RoundState | None) -> list[Prompt]:
        """Conditional SFT asks for the highest reward of the last round, by tagging the prompts with it."""
        if not (self.tagger and state and state.tag is not None):
            return prompts
        return [self.tagger.tag(prompt, state.tag) for prompt in prompts]

    def _scored_samples(self, state: RoundState, prompts: list[Prompt], *, resumed: bool) -> list[Episode]:
        """Stored samples are scored again, since the reward may have been fixed, unless training on them has begun."""
        run, number, asked = self.run, state.rounds + 1, self._as_asked(prompts, state)
        file, episodes = _samples_file(number), self._stored_samples(number, asked)
        if not (episodes if resumed else unless_outdated(run, episodes)):
            count, grade = self.config.mode.samples, partial(self.grader.grade, step=state.steps)
            episodes = self.rollouts.sample(self.models.policy, asked, count, (TRAINING, number), grade)
            write_samples(run, file, episodes)
        if not resumed:
            kept = f"The samples are kept in {run.folder / file}."
            try:
                logged = self.grader.score(episodes, state.steps, rows=prompts)
            except UserError as error:
                raise type(error)(f"{error}\n{kept}") from None
            write_samples(run, file, episodes)
            if all(episode.reward is None for episode in episodes):
                raise self._dead_end(
                    state,
                    f"No sample of round {number} has a reward ({self.grader.why_unscored()}). "
                    f"Raise mode.prompts, or use a reward that applies to these rows. {kept}",
                )
            run.summary.logged = logged or None  # a checkpoint inside the round keeps them
        self._show(f"round {number}", episodes)
        shown = [{"prompt": str(e.prompt), "reply": e.text, "reward": e.reward} for e in episodes[:100]]
        run.tracker.table(state.steps, "samples", shown)
        return episodes

    def _steps(self, state: RoundState, made: RoundExamples, *, resumed: bool) -> Steps:
        run, config, count, number = self.run, self.config, len(made.examples), state.rounds + 1
        reasons = ", ".join(f"{prompts:,} with {reason}" for reason, prompts in made.dropped.items())
        if count < self.min_batch_size:
            raise self._dead_end(
                state,
                f"Round {number} has no usable pair or example. Of its prompts: {reasons or 'too few were drawn'}. "
                "Raise mode.samples, mode.prompts or sampling.temperature, or use a reward that tells these "
                f"completions apart. The samples are kept in {run.folder / 'rounds' / str(number)}.",
            )
        if reasons:
            say(f"Prompts left out: {reasons}.")
        size = min(count, config.train.batch_size)
        config = replace(config, train=replace(config.train, batch_size=size))
        table = pa.Table.from_pylist([example.to_row() for example in made.examples], SCHEMA)
        rows = Dataset(table.append_column("index", pa.array(range(count))))
        drop_last = config.train.drop_last or migrate.drops_partial_batch(
            run.summary, count % size, self.min_batch_size
        )
        schedule = Schedule(rows, weigh_classes(run, rows), config, config.seed + 1000 * number, drop_last)
        made.notes["examples in each epoch's last, partial batch, which is left out"] += schedule.left_over
        if (untrained := count - schedule.steps * size) > 0:
            reason = "examples beyond train.max_steps" if config.train.max_steps else "examples in a partial batch"
            made.dropped[reason] += untrained
            log.warning(f"Round {number} leaves out {untrained:,} {reason}, of its {count:,}.")
        reference = self._reference_scores(number, schedule, resumed=resumed)
        trainer = SequenceTrainer(self.models.policy.executor, schedule.objective, reference, config.train)
        return Steps(trainer, schedule.loader(), schedule.steps, config, schedule.lengths())

    def _reference_scores(self, number: int, schedule: Schedule, *, resumed: bool) -> ReferenceScores:
        if not schedule.objective.uses_reference:
            return ReferenceScores()
        previous = self.config.mode.reference == "previous" and number > 1
        is_policy = previous or (number == 1 and self.config.model.reference is None)

        def score(model: LoadedModel) -> ReferenceScores:
            folder = self._scores_folder(number)
            with progress("Reference", schedule.example_count) as bar:
                # The last round's weights are gone once training has begun, so then only stored scores will do.
                return score_reference(model.executor, schedule.examples, folder, bar, stored_only=previous and resumed)

        scores = score(self.models.policy) if is_policy else self.models.reference.use(score)
        if not resumed:
            self.run.summary.reference = reference_counts(scores, self.run.summary.reference)
        return scores

    def _dead_end(self, state: RoundState, reason: str) -> Exception:
        """A round cannot train. That is a failure at first, and the end of the run once it has learned something."""
        return self._stop(state, reason) if state.steps > self._first_step else UserError(reason)

    def _stop(self, state: RoundState, reason: str) -> StopTraining:
        log.warning(
            f"The run ends after round {state.rounds}, and keeps what it has learned. {reason}\n"
            f"To train on with other settings, set continue_from={self.run.folder} and another run_dir."
        )
        return StopTraining(reason)

    def _stored_samples(self, number: int, asked: list[Prompt]) -> list[Episode]:
        count, tokenizer = self.config.mode.samples, self.data.vocabulary.tokenizer
        return read_samples(self.run, _samples_file(number), asked, count, tokenizer)

    def _scores_folder(self, number: int) -> Path:
        return self.run.folder / round_folder(number) / "reference"

    def _discard_rounds_after(self, number: int) -> None:
        """Later rounds' files came from weights that the run has rolled back."""
        for folder in self.run.folder.glob(f"{ROUNDS}/*"):
            if folder.name.isdecimal() and int(folder.name) > number:
                shutil.rmtree(folder)


def _samples_file(number: int) -> str:
    return f"{round_folder(number)}/{SAMPLES}"

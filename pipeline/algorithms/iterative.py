"""`mode=iterative`: rounds of draw, sample, score, reduce, train and evaluate.

A checkpoint ends each round, and a round's samples and reference scores are kept in its folder, so a
restart repeats no finished stage. If they are damaged, it goes back to weights that can give them again.
"""

import logging
from dataclasses import dataclass, replace
from statistics import fmean

import pyarrow as pa
from datasets import Dataset

from data.errors import UserError
from data.examples import SCHEMA
from pipeline.algorithms.processors import Reduction, reduce_samples
from pipeline.algorithms.round_files import RoundFiles, samples_file
from pipeline.evaluation.samples import Evaluator, HeldOutData, began_in_first_release, prepare_sampling
from pipeline.process.console import progress, say
from pipeline.rollouts.episodes import TRAINING, Prompt, Rollout, sample_rollouts
from pipeline.rollouts.files import write_samples
from pipeline.rollouts.rewards import score_rollouts, why_unscored
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState, RoundState, parse_state
from pipeline.runs.summary import RoundSummary
from pipeline.saving.best import judge_step, recall_best, require_evaluations
from pipeline.saving.results import keep_final_state, save_results
from pipeline.setup.loop import run_steps, signals_held
from pipeline.setup.models import Reference, load_policy, reference_counts
from pipeline.setup.schedule import Plan, checked_objective, weigh_classes
from pipeline.setup.start import Origin
from trainers.losses.objectives import make_objective
from trainers.rewards.rewards import Rewards
from trainers.runtime.memory import free_memory
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores, score_reference
from trainers.training.checkpoints import Checkpoint
from trainers.training.loop import Trainer
from trainers.training.optimizer import require_optimizer

log = logging.getLogger("preftune")


def train_rounds(run: Run) -> None:
    config = run.config
    checked_objective(config)  # a wrong loss or reward is refused before any weights load
    require_optimizer(config.train, run.ranks.device)
    data, rewards = prepare_sampling(run)
    require_evaluations(config, len(data.held_out))
    origin = Origin.of(run)
    rewards.max_steps = config.train.max_steps and origin.step + config.train.max_steps * config.mode.rounds
    files = RoundFiles(run, data)
    say(f"Reward: {', '.join(config.reward.terms)}.")
    checkpoint = run.start(files.lacks)
    restarted, last = checkpoint is not None, origin.rounds.rounds + config.mode.rounds
    recall_best(run, restarted=restarted)
    evaluator = Evaluator(run, HeldOutData.of_prompts(run, data), rewards)
    policy, _ = load_policy(run, data.vocabulary, evaluator.use_reference)
    rounds = Rounds(run, files, policy, Reference(run, policy), rewards, evaluator, origin.rounds, last)
    if checkpoint:
        checkpoint = rounds.restore(checkpoint)
    run.require_room(policy.scorer.model, last - rounds.state.rounds, with_optimizer=False)
    if not restarted:
        origin.restore(policy)
        run.summary.steps, run.summary.rounds = origin.step, []
        run.summary.reference = reference_counts(evaluator.reference)
        rounds.evaluate(RoundSummary(origin.rounds.rounds))
    files.discard_after(rounds.state.rounds + 1)
    try:
        while rounds.state.rounds < last and not run.summary.ended_early:
            rounds.run_round(checkpoint)
            checkpoint = None
    except NothingToLearn as reason:
        run.summary.ended_early = str(reason)
        log.warning(
            f"The run ends after round {rounds.state.rounds}, and keeps what it has learned. {reason}\n"
            f"To train on with other settings, set continue_from={run.folder} and another run_dir."
        )
    with signals_held(run):
        keep_final_state(run, CheckpointState(rounds.state.steps, run.summary, progress=rounds.state), policy, None)
        save_results(run, policy)


class NothingToLearn(Exception):
    """A round cannot train, for the reason given."""


@dataclass
class Rounds:
    run: Run
    files: RoundFiles
    policy: LoadedModel
    reference: Reference
    rewards: Rewards
    evaluator: Evaluator
    state: RoundState
    last: int  # the number of the last round

    def restore(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Go back to a checkpoint, and return it if its round has steps left."""
        run, saved = self.run, parse_state(checkpoint.state)
        assert saved.progress
        self.state = saved.progress
        if saved.round is None:
            return checkpoint
        checkpoint.load(self.policy.scorer.model)
        say(f"Going on from {checkpoint.folder}.")
        if evaluated := [entry for entry in run.earlier.rounds or [] if entry.round == self.state.rounds]:
            run.summary.replies, run.summary.by_length = run.earlier.replies, run.earlier.by_length
            self._record(evaluated[0])
        else:
            self.evaluate(saved.round)
        return None

    def run_round(self, checkpoint: Checkpoint | None) -> None:
        """Run one round, or the rest of the one that `checkpoint` was saved in."""
        run, mode, number = self.run, self.run.config.mode, self.state.rounds + 1
        loader, prompts = self.files.draw_prompts(self.state)
        if not prompts:
            raise NothingToLearn("Every prompt is mastered.")
        say(
            f"\nRound {number} of {self.last}: {len(prompts):,} prompts, {mode.samples} samples each.",
            "bold",
        )
        rollouts = self._sample(number, prompts, scored=checkpoint is not None)
        mastered = []
        if mode.mastered is not None:
            unmastered = {r.index for r in rollouts if r.reward is None or r.reward <= mode.mastered}
            mastered = [prompt.index for prompt in prompts if prompt.index not in unmastered]
        for index in mastered:
            loader.exclude_index(index)
        reward = fmean(rollout.reward for rollout in rollouts if rollout.reward is not None)
        rollouts, tag = self._tagged(prompts, rollouts)
        reduction = reduce_samples(rollouts, run.config)
        run.write_lines(f"rounds/{number}/pairs.jsonl", reduction.lines)
        nothing_to_learn = not reduction.examples and len(mastered) == len(prompts)
        training = None if nothing_to_learn else self._prepare(number, reduction, resumed=checkpoint is not None)
        examples = len(reduction.examples)
        steps = training[1].steps if training else 0
        entry = RoundSummary(number, len(prompts), len(rollouts), len(mastered), reward, examples, steps)
        entry.dropped, entry.notes = dict(reduction.dropped), dict(+reduction.notes)
        with signals_held(run) as stop_signal:
            if training:
                run_steps(run, *training, checkpoint, stop_signal, rounds=self.state)
            step = self.state.steps + steps
            figures = (run.summary.logged or {}) | {"round": number, "reward": reward, "examples": examples}
            self.state = RoundState(number, step, loader.state_dict(), tag)
            run.log(step, prefixed("round", figures), more=True)
            saved = CheckpointState(step, run.summary, stage="evaluation", progress=self.state, round=entry)
            run.save(saved, self.policy.scorer.model, None)
        del training  # its optimizer makes room for the reference
        free_memory()
        self.evaluate(entry)

    def evaluate(self, entry: RoundSummary) -> None:
        run, number = self.run, entry.round
        is_reference = number == 0 and run.config.model.reference is None
        prompts = self.files.as_asked(self.evaluator.held_out.prompts, self.state)
        file = f"rounds/{number}/replies.jsonl"
        metrics = self.evaluator.measure(
            self.policy, self.reference, number, file, is_reference=is_reference, prompts=prompts
        )
        run.log(self.state.steps, prefixed("eval", metrics))
        if "reward" in metrics:
            say(f"Round {number}: held-out reward {metrics['reward']:.4f} at a KL of {metrics['kl']:.2f} nats.")
        self._record(replace(entry, eval=metrics))

    def _record(self, entry: RoundSummary) -> None:
        summary = self.run.summary
        summary.rounds, summary.eval = [*(summary.rounds or []), entry], entry.eval
        judge_step(self.run, self.policy.scorer.model, self.state.steps, entry.eval, is_last=entry.round == self.last)
        self.run.write_summary()

    def _sample(self, number: int, prompts: list[Prompt], *, scored: bool) -> list[Rollout]:
        """The round's scored samples.

        Stored ones are scored anew, as the reward may have been mended, unless training on them has begun.
        """
        run, file = self.run, samples_file(number)
        asked = self.files.as_asked(prompts, self.state)
        rollouts = self.files.samples(number, asked)
        if not rollouts:
            rollouts = sample_rollouts(run, self.policy, asked, run.config.mode.samples, (TRAINING, number))
            write_samples(run, file, rollouts)
        if not scored:
            kept = f"The samples are kept in {run.folder / file}."
            try:
                logged = score_rollouts(run, self.rewards, prompts, rollouts)
            except UserError as error:
                raise type(error)(f"{error}\n{kept}") from None
            write_samples(run, file, rollouts)
            if all(rollout.reward is None for rollout in rollouts):
                raise self._dead_end(
                    f"No sample of round {number} has a reward ({why_unscored(run)}). "
                    f"Raise mode.prompts, or use a reward that applies to these rows. {kept}"
                )
            run.summary.logged = logged or None  # a checkpoint inside the round keeps them
        shown = [{"prompt": str(r.prompt), "reply": r.reply, "reward": r.reward} for r in rollouts[:100]]
        run.tracker.table(self.state.steps, "samples", shown)
        return rollouts

    def _dead_end(self, reason: str) -> Exception:
        """Why a round cannot train. Once there is something to lose, that is the run's end and no failure."""
        return (NothingToLearn if self.state.steps > self.run.summary.first_step else UserError)(reason)

    def _tagged(self, prompts: list[Prompt], rollouts: list[Rollout]) -> tuple[list[Rollout], float | None]:
        """For conditional SFT, the samples with each one's reward written into its prompt, and the highest written."""
        if not (tagger := self.files.tagger):
            return rollouts, None
        by_index, tagged = {prompt.index: prompt for prompt in prompts}, list(rollouts)
        scored = [at for at, rollout in enumerate(rollouts) if rollout.reward is not None]
        stated = tagger.stated([rollouts[at].score for at in scored])
        for at, reward in zip(scored, stated, strict=True):
            prompt = tagger.tag(by_index[rollouts[at].index], reward)
            tagged[at] = replace(rollouts[at], prompt=prompt.record.prompt, prompt_ids=prompt.ids)
        return tagged, max(stated)

    def _prepare(self, number: int, reduction: Reduction, *, resumed: bool) -> tuple[Trainer, Plan]:
        """The trainer and the plan for a round's examples."""
        run, config, count = self.run, self.run.config, len(reduction.examples)
        reasons = ", ".join(f"{prompts:,} with {reason}" for reason, prompts in reduction.dropped.items())
        least_batch = make_objective(config.mode).least_batch
        if count < least_batch:
            raise self._dead_end(
                f"Round {number} has no usable pair or example. Of its prompts: {reasons or 'too few were drawn'}. "
                "Raise mode.samples, mode.prompts or sampling.temperature, or use a reward that tells these replies "
                f"apart. The samples are kept in {run.folder / 'rounds' / str(number)}."
            )
        if reasons:
            say(f"Prompts left out: {reasons}.")
        if count < config.train.batch_size:
            config = replace(config, train=replace(config.train, batch_size=count))
        table = pa.Table.from_pylist([example.to_row() for example in reduction.examples], SCHEMA)
        table = table.append_column("index", pa.array(range(count)))
        rows = Dataset(table)
        objective = weigh_classes(run, rows)
        # Older runs resume as they began: the first release left out any partial batch, the second a lone KTO example.
        drops_lone = not run.summary.defaults_version and count % config.train.batch_size < least_batch
        drop_last = config.train.drop_last or began_in_first_release(run) or drops_lone
        plan = Plan(rows, objective, config, config.seed + 1000 * number, drop_last)
        reduction.notes["examples in each epoch's last, partial batch, which is left out"] += plan.left_over
        if (untrained := count - plan.steps * config.train.batch_size) > 0:
            reason = "examples beyond train.max_steps" if config.train.max_steps else "examples in a partial batch"
            reduction.dropped[reason] += untrained
            log.warning(f"Round {number} leaves out {untrained:,} {reason}, of its {count:,}.")
        reference = self._reference(number, plan, resumed=resumed)
        return Trainer(self.policy.executor, plan.objective, reference, config.train), plan

    def _reference(self, number: int, plan: Plan, *, resumed: bool) -> ReferenceScores:
        """The reference's scores for a round's plan, which are stored in the round's folder."""
        run, config = self.run, self.run.config
        if not plan.objective.uses_reference:
            return ReferenceScores()
        previous = config.mode.reference == "previous" and number > 1
        own = previous or (number == 1 and config.model.reference is None)

        def score(model: LoadedModel) -> ReferenceScores:
            folder = self.files.scores_folder(number)
            with progress("Reference", plan.example_count) as bar:
                # The last round's weights are gone once training has begun, so then only stored scores will do.
                return score_reference(model.executor, plan.examples, folder, bar, stored_only=previous and resumed)

        reference = score(self.policy) if own else self.reference.use(score)
        if not resumed:
            run.summary.reference = reference_counts(reference, run.summary.reference)
        return reference

"""Training, for every algorithm: prepare the data, load the policy and the reference, and run the loop.

An algorithm says what to train on, and with which loss. Resuming, evaluating, the best model, callbacks, signals and
saving all happen here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.optim import Optimizer

from data.errors import Halted, StopTraining, UserError
from pipeline.algorithms.base import Algorithm, Phase, Round, Steps
from pipeline.callbacks import Callbacks
from pipeline.evaluation.benchmarks import BenchmarkEvaluator
from pipeline.evaluation.drift import DriftEvaluator
from pipeline.evaluation.evaluator import Evaluator
from pipeline.process.abandoning import save_if_stuck
from pipeline.process.console import progress, say
from pipeline.process.launch import Abandoned, Interrupted, defer_signals
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.runs.throughput import record_step_cost
from pipeline.saving.best import require_evaluations, restore_best, update_best
from pipeline.saving.results import save_final_state, save_results
from pipeline.setup.fork import Fork
from pipeline.setup.memory import choose_micro_batching, record_micro_batching, require_memory
from pipeline.setup.models import Models, load_models
from pipeline.setup.run_data import RunData
from trainers.runtime.memory import free_memory
from trainers.scoring.loaded import LoadedModel


def fit(run: Run, algorithm: Algorithm) -> None:
    # Data. No weights are loaded until everything that can be checked without them has been.
    callbacks = Callbacks(run.config.callbacks or [], run.ranks)
    data = algorithm.prepare(run)
    require_evaluations(run.config, len(data.held_out))
    fork = Fork.of(run)
    require_memory(run, algorithm.plan(run, data, fork))
    checks = _general_evaluators(run, data, algorithm.last)

    def use_reference(reference: LoadedModel, fingerprint: str) -> None:
        algorithm.use_reference(reference, fingerprint)
        for evaluator in checks:
            evaluator.use_reference(reference, fingerprint)

    # Policy and reference. A run starts as late as it can, so that a refused one leaves its folder as it was.
    algorithm.load_rewards()
    if run.config.mode.is_online:  # the reference's samples are written to the folder
        run.start(algorithm.missing_for)
    models = load_models(run, data.vocabulary, use_reference, keep_reference=algorithm.keeps_reference)
    run.start(algorithm.missing_for)
    restore_best(run)
    algorithm.evaluators += checks

    # Loop.
    with _completing_checkpoints(run):
        Loop(run, algorithm, models, fork, callbacks).train()


def _general_evaluators(run: Run, data: RunData, last: int) -> list[Evaluator]:
    """What shows whether the model got worse at other things, in any mode."""
    config = run.config
    found: list[Evaluator] = [BenchmarkEvaluator(run, last)] if config.benchmarks else []
    measures_drift = config.train.measure_drift and not config.mode.trains_reward_model
    return [*found, DriftEvaluator(run, data.rendering)] if measures_drift else found


@contextmanager
def _completing_checkpoints(run: Run) -> Iterator[None]:
    """Let a checkpoint that is being written in the background complete, whatever ends the block early."""
    try:
        with save_if_stuck(lambda _: run.writing.wait()):
            yield
    except BaseException as error:
        try:
            with defer_signals() as received:
                if isinstance(error, Interrupted):  # so that the next Ctrl-C counts as the second
                    received.append(error.signal_number)
                run.writing.wait()
        except (UserError, RuntimeError) as failure:  # the latter if the first node is gone
            error.add_note(str(failure))
        finally:
            run.writing.cancel()
        raise


class Loop:
    def __init__(self, run: Run, algorithm: Algorithm, models: Models, fork: Fork, callbacks: Callbacks) -> None:
        self.run, self.algorithm, self.models, self.fork, self.callbacks = run, algorithm, models, fork, callbacks
        self.model = models.policy.scorer.model
        self.state = TrainState.parse(run.checkpoint.state) if run.checkpoint else algorithm.first_state(fork)
        self._saved_step = self.state.step
        self._received_signal: Callable[[], int] = int

    def train(self) -> None:
        phases = iter(self.algorithm.phases(self.models, self.state))
        if not self.run.checkpoint:
            self._begin()
        elif self.state.round:
            self._resume_between_rounds()
        while phase := self._next(phases):
            with self._signals_held():
                if phase.steps:
                    self._take_steps(phase.steps)
                if not phase.round:
                    self._finish(phase.steps.trainer.optimizer if phase.steps else None)
                    return
                self._end_round(phase.round, phase.steps)
            self._evaluate()
        with self._signals_held():
            self._finish(None)

    def _begin(self) -> None:
        summary = self.run.summary
        self.fork.restore(self.models.policy)
        summary.steps = self.state.step
        metrics = self._evaluate()
        summary.eval_before = None if self.state.round else metrics
        self.run.write_summary()

    def _resume_between_rounds(self) -> None:
        run = self.run
        assert run.checkpoint
        run.checkpoint.load(self.model)
        say(f"Resuming from {run.checkpoint.folder}.")
        if evaluated := [entry for entry in run.last_attempt.rounds or [] if entry.round == self.state.number]:
            run.summary.replies, run.summary.by_length = run.last_attempt.replies, run.last_attempt.by_length
            self._record(evaluated[0].eval)
        else:
            self._evaluate()

    def _next(self, phases: Iterator[Phase]) -> Phase | None:
        summary = self.run.summary
        if summary.ended_early and self.state.round:  # a stop inside a phase still needs that phase restored
            return None
        try:
            return next(phases, None)
        except StopTraining as reason:
            summary.ended_early = str(reason)
            return None

    def _take_steps(self, steps: Steps) -> None:
        run, trainer, config = self.run, steps.trainer, self.run.config.train
        first = self.state.progress.steps if self.state.progress else self.fork.step
        last = first + steps.count
        choose_micro_batching(run, trainer.executor, steps.config, steps.lengths, steps.count, steps.rewards)
        self._restore(steps, first, last)
        if run.summary.ended_early:
            return
        if dithering := self.models.policy.dithering:
            dithering.spread()
        every = config.save_every
        run.require_space(self.model, last // every - self.state.step // every if every else 0, with_optimizer=True)
        with progress("Step", last, self.state.step) as bar, self._saved_if_halted(trainer.optimizer):
            for metrics, cost in trainer.train(steps.source, steps.count, prefetch=not steps.is_on_policy):
                step = first + trainer.steps_done
                metrics = steps.source_metrics() | metrics
                run.require_metric("train", metrics)
                logged = prefixed("train", metrics | record_step_cost(run, step, cost))
                self.state = TrainState(step, trainer.loader_state, logged, progress=self.state.progress)
                record_micro_batching(run, trainer.executor)
                shown = next(name for name in ("reward", "loss", "epoch") if name in metrics)
                bar(note=f"{shown} {metrics[shown]:.4f}  {cost.tokens / cost.seconds:,.0f} tokens/s")
                if step == last or self._is_due(config.log_every):
                    run.log(step, logged, more=True)
                run.writing.check()
                # The step is saved before it is evaluated, so that a signal does not have to wait for that.
                if self._is_due(config.save_every):
                    self._save_step(trainer.optimizer, wait=False)
                self._leave_if_signalled(trainer.optimizer)
                self._end_step(trainer.optimizer, is_last=step == last)
                if run.summary.ended_early:
                    return

    def _restore(self, steps: Steps, first: int, last: int) -> None:
        """Bring the trainer and its data to where the state says. The state of a new round leaves both as they are."""
        trainer, state, checkpoint = steps.trainer, self.state, self.run.checkpoint
        trainer.steps_done, trainer.inherited_steps = state.step - first, self.fork.optimizer_steps
        trainer.loader_state = state.loader
        if state.loader:
            steps.source.load_state_dict(state.loader)
        if checkpoint and trainer.steps_done:
            checkpoint.load(self.model, trainer.optimizer)
            say(f"Resuming from {checkpoint.folder}.")
            if not state.is_step_done:
                self._end_step(trainer.optimizer, is_last=state.step == last)
        elif self.fork.optimizer_steps:
            self.fork.restore(self.models.policy, trainer.optimizer)

    def _end_step(self, optimizer: Optimizer, *, is_last: bool) -> None:
        """Evaluate if that is due, and call the callbacks. Rounds are evaluated at their end instead."""
        run, step, has_rounds = self.run, self.state.step, self.state.progress is not None
        evaluates = not has_rounds and (is_last or self._is_due(run.config.train.eval_every))
        held_out = prefixed("eval", self._evaluate(more=True)) if evaluates else {}
        added, stop = Metrics(), None
        if self.state.step_metrics:  # a checkpoint may lack them
            added, stop = self.callbacks(step, self.state.step_metrics | held_out, self.models.policy.scorer)
        run.log(step, added, more=True)
        if stop and not (is_last and self.state.number + has_rounds >= self.algorithm.last):  # else it ends anyway
            run.summary.ended_early = stop
            say(f"The run ends after step {step:,}. {stop}")
            run.log(step, {} if self._is_due(run.config.train.log_every) else self.state.step_metrics, more=True)
            if not (evaluates or has_rounds):
                self._evaluate()
        self.state.is_step_done = True
        if not (is_last and has_rounds):  # a round's last line waits for the round's own metrics
            run.flush_metrics()
        if not (is_last or run.summary.ended_early):
            self._leave_if_signalled(optimizer)

    def _end_round(self, ended: Round, steps: Steps | None) -> None:
        step = self.state.step
        summary = replace(ended.summary, steps=steps.trainer.steps_done if steps else 0)
        self.state = TrainState(step, progress=replace(ended.progress, steps=step), round=summary)
        self.run.log(step, prefixed("round", ended.metrics), more=True)
        self.run.save(self.state, self.model, None)
        if steps:
            steps.trainer.optimizer.state.clear()  # it makes room for the reference
        free_memory()

    def _evaluate(self, *, more: bool = False) -> Metrics:
        state, metrics = self.state, Metrics()
        for evaluator in self.algorithm.evaluators:
            metrics = evaluator.measure(self.models, state, metrics)
        self.run.log(state.step, prefixed("eval", metrics), more=more)
        if "reward" in metrics:
            when = f"{'Round' if state.round else 'Step'} {state.number}"
            say(f"{when}: held-out reward {metrics['reward']:.4f} at a KL of {metrics['kl']:.2f} nats.")
        if "teacher_kl" in metrics:
            say(f"Step {state.step}: held-out KL to the teacher {metrics['teacher_kl']:.4f} nats per token.")
        self._record(metrics)
        return metrics

    def _record(self, metrics: Metrics) -> None:
        run, state = self.run, self.state
        run.summary.eval = metrics
        if state.round:
            run.summary.rounds = [*(run.summary.rounds or []), replace(state.round, eval=metrics)]
        else:
            run.summary.eval_step = state.step
        reason = update_best(run, self.model, state.step, metrics)
        if reason and state.number < self.algorithm.last and not run.summary.ended_early:
            run.summary.ended_early = reason
            say(f"The run ends after step {state.step:,}. {reason}")
        run.write_summary()

    def _finish(self, optimizer: Optimizer | None) -> None:
        save_final_state(self.run, replace(self.state, round=None), self.models.policy, optimizer)
        for evaluator in self.algorithm.evaluators:
            evaluator.finish(self.models, self.state)
        save_results(self.run, self.models.policy)

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.state.step % every == 0

    def _save_step(self, optimizer: Optimizer, *, wait: bool = True) -> None:
        self.run.writing.wait()
        if self.state.step > self._saved_step:
            self._saved_step = self.state.step
            self.run.save(self.state, self.model, optimizer, wait=wait)

    def _leave_if_signalled(self, optimizer: Optimizer) -> None:
        if number := self._received_signal():
            self._save_step(optimizer)
            say(f"Saved step {self._saved_step}. {self.run.how_to_resume}")
            raise Interrupted(number)

    @contextmanager
    def _signals_held(self) -> Iterator[None]:
        """Make signals wait for the end of the block, or for `_leave_if_signalled`."""
        with defer_signals() as received:
            self._received_signal = lambda: self.run.ranks.largest(max(received, default=0))
            try:
                yield
            except Interrupted:
                if received and self.run.ranks.size == 1:  # after a second Ctrl-C, nothing is waited for
                    self.run.writing.cancel()
                raise
            if number := self._received_signal():
                raise Interrupted(number)

    @contextmanager
    def _saved_if_halted(self, optimizer: Optimizer) -> Iterator[None]:
        """Save the last step if a reward, a server or a callback fails, or if a signal cuts a reward short."""

        def save(error: BaseException) -> None:
            if self.state.step_metrics or self.run.checkpoint:
                self._save_step(optimizer)
                advice = self.run.how_to_resume if isinstance(error, Interrupted) else ""
                say(f"Saved step {self._saved_step}. {advice}".strip())

        try:
            with save_if_stuck(save):
                yield
        except (Halted, Abandoned) as error:
            save(error)
            raise

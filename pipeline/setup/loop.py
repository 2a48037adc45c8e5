"""The loop stage: around each step, validate, log, save, and leave if a signal asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psutil
import torch

from data.batching.collators import Step
from data.errors import Halted
from pipeline.process.abandoning import saving_if_stuck
from pipeline.process.console import progress, say
from pipeline.process.launch import Abandoned, Interrupted, signals_deferred
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState, RoundState, parse_state
from pipeline.runs.summary import Speed, Work
from pipeline.setup.memory import fit_steps, note_split
from pipeline.setup.schedule import Schedule
from trainers.distributed.ranks import Ranks
from trainers.distributed.sharding import is_sharded
from trainers.losses.objectives import Metrics
from trainers.rewards.reasoning import reasoning_of
from trainers.sampling.sampler import BuiltinSampler
from trainers.scoring.loaded import LoadedModel
from trainers.training.checkpoints import Checkpoint
from trainers.training.loop import Loop, StepCost

_SHOWN_TOKENS = 128  # of a greedy reply, unless the user sets a limit


@contextmanager
def signals_held(run: Run) -> Iterator[Callable[[], int]]:
    """Make signals wait for the block's end. The block can ask whether any rank has had one, and save first."""
    with signals_deferred() as received:

        def stop_signal() -> int:
            return run.ranks.largest(max(received, default=0))

        yield stop_signal
        if number := stop_signal():
            raise Interrupted(number)


def greedy_replies(run: Run, policy: LoadedModel, held_out: Step) -> list[tuple[str, str]]:
    """The first held-out prompts, each with a reply. A sharded model may not fit one device, so it gives none."""
    config, tokenizer = run.config, policy.vocabulary.tokenizer
    prompts = [example.prompt for example in held_out.examples[: config.train.show_replies]]
    if not prompts or config.mode.trains_reward_model or is_sharded(policy.scorer):
        return []
    room = min(config.sampling.max_new_tokens, config.data.max_length - max(map(len, prompts)))
    if "sampling.max_new_tokens" not in config.typed:
        room = min(room, _SHOWN_TOKENS)
    settings = replace(config.sampling, temperature=0, max_new_tokens=room)
    sampler = BuiltinSampler(policy.scorer, settings, policy.stop_ids(), len(tokenizer))
    drawn = sampler.sample(prompts, 1, [[0]] * len(prompts))
    texts = [reasoning_of(tokenizer).decode(sample, tokenizer) for (sample,) in drawn]
    return list(zip(map(tokenizer.decode, prompts), texts, strict=True))


def run_steps(
    run: Run,
    trainer: Loop[Any, Any, Any],
    plan: Schedule,
    checkpoint: Checkpoint | None,
    stop_signal: Callable[[], int],
    validate: Callable[[], Metrics] | None = None,
    rounds: RoundState | None = None,
) -> None:
    """Take the plan's steps, numbered on from the finished `rounds` or from the run that this one goes on from.

    They end early if an evaluation gives the summary a reason to.
    """
    config, loader, model = run.config.train, plan.loader(), trainer.executor.scorer.model
    first, saved = rounds.steps if rounds else run.summary.first_step, 0

    def due(every: int) -> bool:
        return every > 0 and (first + trainer.done) % every == 0

    def end_step() -> None:
        if validate and (trainer.done == plan.steps or due(config.eval_every)):
            run.log(first + trainer.done, prefixed("eval", validate()))
            if trainer.done < plan.steps and not run.summary.ended_early:
                leave_if_signalled()
        elif trainer.done < plan.steps:  # a round's last line waits for the round's own metrics
            run.flush_metrics()

    def save() -> None:
        nonlocal saved
        if trainer.done > saved:
            step, stage, saved = first + trainer.done, "training" if rounds else None, trainer.done
            run.save(CheckpointState(step, run.summary, trainer.loader_state, stage, rounds), model, trainer.optimizer)

    def leave_if_signalled() -> None:
        if stop := stop_signal():
            save()
            say(f"Saved step {first + saved}. {run.how_to_go_on}")
            raise Interrupted(stop)

    def save_and_say(error: BaseException) -> None:
        if trainer.done:
            save()
            say(f"Saved step {first + saved}. {run.how_to_go_on if isinstance(error, Interrupted) else ''}".strip())

    @contextmanager
    def saved_if_halted() -> Iterator[None]:
        try:
            with saving_if_stuck(save_and_say):
                yield
        except (Halted, Abandoned) as error:
            save_and_say(error)
            raise

    fit_steps(run, trainer.executor, plan)
    if checkpoint:
        state = parse_state(checkpoint.state)
        checkpoint.load(model, trainer.optimizer)
        loader.load_state_dict(state.loader)
        trainer.loader_state = state.loader
        trainer.done = saved = state.step - first
        say(f"Going on from {checkpoint.folder}.")
        end_step()  # a step is saved before it is evaluated, so that a signal need not wait for that
    if run.summary.ended_early:
        return
    every = config.save_every
    saves = (first + plan.steps) // every - (first + trainer.done) // every if every else 0
    run.require_room(model, saves, with_optimizer=True)
    with progress("Step", first + plan.steps, first + trainer.done) as bar, saved_if_halted():
        for metrics, cost in trainer.train(loader, plan.steps):
            step = first + trainer.done
            speed = _count_step(run, step, cost)
            note_split(run, trainer.executor)
            run.require_metric("train", metrics)
            shown = "reward" if "reward" in metrics else "loss"
            bar(note=f"{shown} {metrics[shown]:.4f}  {speed.tokens_per_second:,.0f} tokens/s")
            if trainer.done == plan.steps or due(config.log_every):
                costs = {"tokens_per_second": cost.tokens / cost.seconds, "memory_gb": _memory_gb(run.ranks)}
                run.log(step, prefixed("train", metrics | costs), more=True)
            if due(config.save_every):
                save()
            leave_if_signalled()
            end_step()
            if run.summary.ended_early:
                return


def _count_step(run: Run, step: int, cost: StepCost) -> Speed:
    """Add a step to the summary's totals, and return the speed so far."""
    work = run.summary.work or Work()
    work.examples += cost.examples
    work.pairs += cost.pairs
    work.tokens += cost.tokens
    work.seconds += cost.seconds
    peak = torch.cuda.max_memory_allocated() / 1e9 if run.ranks.device.type == "cuda" else None
    speed = Speed(work.examples / work.seconds, work.pairs / work.seconds, work.tokens / work.seconds, peak)
    run.summary.steps, run.summary.work, run.summary.speed = step, work, speed
    return speed


def _memory_gb(ranks: Ranks) -> float:
    """The most that a rank holds: on a CUDA GPU the peak of its tensors so far, and elsewhere its present memory."""
    if ranks.device.type == "cuda":
        held = torch.cuda.max_memory_allocated()
    elif ranks.device.type == "mps":
        held = torch.mps.driver_allocated_memory()
    else:
        held = psutil.Process().memory_info().rss
    return ranks.largest(held) / 1e9

"""The loop stage: around each step, validate, log, save, and leave if a signal asks."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from data.collators import Step
from pipeline.console import progress, say
from pipeline.data_stage import Plan
from pipeline.launch import Interrupted, signals_deferred
from pipeline.model_stage import Model, Vocabulary, free_memory, policy_files, reference_files
from pipeline.run import Run
from trainers.checkpoints import Checkpoint
from trainers.loop import Trainer
from trainers.objectives import Metrics
from trainers.reference import Reference
from trainers.sampling import Sampler
from trainers.sharding import is_sharded


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def load_pinned(run: Run, vocabulary: Vocabulary, *, reference: bool = False) -> tuple[Model, str]:
    """The policy or the reference, with its fingerprint. A restart must find the same model."""
    files = (reference_files if reference else policy_files)(run.config)
    model = Model(run.config, files, vocabulary, run.ranks)
    run.pin("The precision behind train.precision", str(model.scorer.precision))
    run.pin(f"The model at {files.setting}={files.path}", fingerprint := model.fingerprint())
    return model, fingerprint


def load_models(run: Run, vocabulary: Vocabulary, plan: Plan, held_out: Step) -> tuple[Model, Reference]:
    """The policy, and the reference's scores. A separate reference is gone before the policy loads."""
    model, fingerprint = load_pinned(run, vocabulary, reference=True)
    reference = Reference()
    if plan.objective.uses_reference:
        examples = chain(plan.examples(), held_out.scored)
        reference = model.as_reference(examples, plan.example_count + len(held_out.scored), fingerprint)
    if run.config.model.reference is not None:
        del model
        free_memory()
        model, _ = load_pinned(run, vocabulary)
    return model, reference


def train(run: Run, policy: Model, reference: Reference, plan: Plan, held_out: Step, sources: list[str]) -> None:
    """Train on a fixed dataset, evaluating before, during and after."""
    config = run.config
    trainer = Trainer(policy.passes, plan.objective, reference, config.train)
    run.record(layout=policy.scorer.layout, reference=reference.counts)

    def validate(is_reference: bool = False) -> Metrics:
        metrics = held_out_metrics(trainer, held_out, sources, is_reference)
        run.record(eval=metrics)
        return metrics

    if not (checkpoint := run.start()):
        if before := validate(is_reference=config.model.reference is None):
            run.log(0, prefixed("eval", before))
        prompts = [example.prompt for example in held_out.examples[: config.train.show_replies]]
        texts = [policy.vocabulary.tokenizer.decode(prompt) for prompt in prompts]
        replies = zip(texts, greedy_replies(run, policy, held_out), strict=False)
        run.record(eval_before=before, replies=[{"prompt": text, "before": reply} for text, reply in replies])
    run_steps(run, trainer, plan, checkpoint, validate)
    for entry, reply in zip(run.summary["replies"], greedy_replies(run, policy, held_out), strict=False):
        entry["after"] = reply
    run.tracker.table(trainer.done, "replies", run.summary["replies"])
    policy.save(run.folder)


def held_out_metrics(trainer: Trainer, held_out: Step, sources: list[str], is_reference: bool = False) -> Metrics:
    """Over all held-out examples and, in a mix, over each source's."""
    if not held_out.examples:
        return {}
    with progress("Evaluation", len(held_out.scored)) as bar:
        outcome = trainer.evaluate(held_out, bar, is_reference=is_reference)
    metrics = outcome.metrics(trainer.objective)
    for name in dict.fromkeys(sources) if len(set(sources)) > 1 else ():
        part = outcome.select([source == name for source in sources])
        metrics |= prefixed(name, part.metrics(trainer.objective))
    return metrics


def greedy_replies(run: Run, policy: Model, held_out: Step) -> list[str]:
    """To the first held-out prompts. A sharded model may not fit one device, so it gives none."""
    config, tokenizer = run.config, policy.vocabulary.tokenizer
    prompts = [example.prompt for example in held_out.examples[: config.train.show_replies]]
    if not prompts or config.mode.name == "reward" or is_sharded(policy.scorer):
        return []
    room = min(config.sampling.max_new_tokens, config.data.max_length - max(map(len, prompts)))
    settings = replace(config.sampling, temperature=0, max_new_tokens=room)
    drawn = Sampler(policy.scorer, settings, policy.stop_ids(), len(tokenizer))(prompts, [[0]] * len(prompts), 1)
    return [sample.text(tokenizer) for (sample,) in drawn]


def run_steps(
    run: Run,
    trainer: Trainer,
    plan: Plan,
    checkpoint: Checkpoint | None,
    validate: Callable[[], Metrics] | None = None,
    first: int = 0,
    state: dict[str, Any] | None = None,
) -> None:
    """Take the plan's steps, numbered on from `first`. Checkpoints hold `state` beside the loop's own."""
    config, loader, model = run.config.train, plan.loader(), trainer.passes.scorer.model
    if checkpoint:
        checkpoint.load(model, trainer.optimizer)
        loader.load_state_dict(checkpoint.state["loader"])
        trainer.done = checkpoint.state["step"] - first
        say(f"Going on from {checkpoint.folder}.")
    work = Counter(run.summary.get("work", {}))
    with progress("Step", first + plan.steps, first + trainer.done) as bar, signals_deferred() as signals:
        for metrics, cost in trainer.train(loader, plan.steps):
            step, last = first + trainer.done, trainer.done == plan.steps
            work.update(cost)
            speed = {f"{unit}_per_second": work[unit] / work["seconds"] for unit in ("examples", "pairs", "tokens")}
            run.summary |= {"steps": step, "work": dict(work), "speed": speed}
            bar(note=f"loss {metrics['loss']:.4f}  {speed['tokens_per_second']:,.0f} tokens/s")
            line = prefixed("train", metrics) if last or step % config.log_every == 0 else {}
            if validate and (last or (config.eval_every and step % config.eval_every == 0)):
                line |= prefixed("eval", validate())
            if line:
                run.log(step, line)
            stop = run.ranks.largest(max(signals, default=0))
            if stop or (config.save_every and step % config.save_every == 0):
                run.save(step, model, trainer.optimizer, (state or {}) | {"loader": loader.state_dict()})
            if stop:
                say(f"Saved step {step}. To go on, repeat the command with run_dir={run.config.run_dir or run.folder}.")
                raise Interrupted(stop)
    if signals:
        raise Interrupted(signals[0])

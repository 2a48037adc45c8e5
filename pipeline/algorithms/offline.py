"""`task=train` on a fixed dataset, with an evaluation before, during and after."""

from data.corpus.prepare import Request
from pipeline.evaluation.examples import HeldOutExamples
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState
from pipeline.saving.best import judge_step, recall_best, require_evaluations
from pipeline.saving.results import keep_final_state, save_results
from pipeline.setup.data import prepare_data
from pipeline.setup.loop import greedy_replies, run_steps, signals_held
from pipeline.setup.memory import Demand, require_fit
from pipeline.setup.models import load_models, reference_counts
from pipeline.setup.schedule import checked_objective, plan_training
from pipeline.setup.start import Origin
from trainers.losses.objectives import Metrics
from trainers.training.loop import Trainer
from trainers.training.optimizer import require_optimizer


def train(run: Run) -> None:
    config = run.config
    require_optimizer(config.train, run.ranks.device)
    data = prepare_data(run, Request(checked_objective(config).view))
    require_evaluations(config, len(data.held_out))
    origin = Origin.of(run)
    plan = plan_training(run, data.train, origin.place)
    require_fit(run, Demand.of_plan(plan, data))
    held_out = HeldOutExamples.of(data.held_out, plan.objective, config.data.max_length)
    policy, reference = load_models(run, data.vocabulary, plan, held_out.step)
    trainer = Trainer(policy.executor, plan.objective, reference, config.train)
    trainer.earlier = origin.optimizer_steps
    run.summary.reference = reference_counts(reference)

    def validate() -> Metrics:
        step = origin.step + trainer.done
        is_reference = step == 0 and config.model.reference is None
        metrics = held_out.measure(run, trainer, policy.vocabulary.tokenizer, is_reference=is_reference)
        run.summary.eval, run.summary.eval_step = metrics, step
        judge_step(run, policy.scorer.model, step, metrics, is_last=trainer.done == plan.steps)
        run.write_summary()
        return metrics

    checkpoint = run.start()
    recall_best(run, restarted=bool(checkpoint))
    summary = run.summary
    if not checkpoint:
        origin.restore(policy, trainer.optimizer)
        summary.eval_before = validate()
        summary.by_length_before = summary.by_length or {}
        run.log(origin.step, prefixed("eval", summary.eval_before))
        before = greedy_replies(run, policy, held_out.step)
        summary.replies = [{"prompt": prompt, "before": reply} for prompt, reply in before]
        run.write_summary()
    with signals_held(run) as stop_signal:
        run_steps(run, trainer, plan, checkpoint, stop_signal, validate)
        step = origin.step + trainer.done
        keep_final_state(run, CheckpointState(step, summary, trainer.loader_state), policy, trainer.optimizer)
        replies = summary.replies or []
        for entry, (_, reply) in zip(replies, greedy_replies(run, policy, held_out.step), strict=False):
            entry["after"] = reply
        run.tracker.table(step, "replies", replies)
        save_results(run, policy)

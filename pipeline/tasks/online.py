"""`mode=grpo`: each step samples, scores and updates, with an evaluation before, during and after."""

from dataclasses import dataclass

from conf.schema import Config
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState
from pipeline.sampled.evaluator import Evaluator, HeldOutData, prepare_sampling
from pipeline.sampled.groups import GroupSource
from pipeline.stages.best import judge_step, recall_best, require_evaluations
from pipeline.stages.ending import keep_final_state, save_results
from pipeline.stages.fitting import Demand
from pipeline.stages.held_out import prefixed
from pipeline.stages.loop_stage import run_steps, signals_held
from pipeline.stages.model_stage import Reference, load_policy
from pipeline.stages.origin import Origin
from pipeline.stages.plan import steps_per_epoch, warn_of_long_warm_up
from trainers.fitting.lengths import Lengths
from trainers.objectives.groups import GroupLoss
from trainers.objectives.objectives import Metrics
from trainers.training.group_loop import GroupTrainer
from trainers.training.optimizer import require_optimizer


@dataclass
class _Schedule:
    config: Config
    demand: Demand
    source: GroupSource

    @property
    def steps(self) -> int:
        return self.demand.steps

    def lengths(self) -> Lengths:
        return self.demand.lengths

    def loader(self) -> GroupSource:
        return self.source


def train_online(run: Run) -> None:
    config, loss = run.config, GroupLoss.of(run.config)
    require_optimizer(config.train, run.ranks.device)
    data, rewards = prepare_sampling(run)
    require_evaluations(config, len(data.held_out))
    origin = Origin.of(run)
    demand = Demand.of_prompts(config, data)
    rewards.max_steps = origin.step + demand.steps
    rewards.steps_per_epoch = steps_per_epoch(config, len(data.train))
    say(f"Reward: {', '.join(config.reward.terms)}.")
    checkpoint = run.start()
    recall_best(run, restarted=bool(checkpoint))
    evaluator = Evaluator(run, HeldOutData.of_prompts(run, data), rewards)
    policy, _ = load_policy(run, data.vocabulary, evaluator.use_reference)
    reference = Reference(run, policy, keep=loss.beta > 0)
    trainer = GroupTrainer(policy.executor, loss, reference, config)
    trainer.earlier = origin.optimizer_steps
    schedule = _Schedule(config, demand, GroupSource(run, policy, rewards, data.train, origin.step + demand.steps))
    warn_of_long_warm_up(schedule)

    def validate() -> Metrics:
        step = origin.step + trainer.done
        is_reference = step == 0 and config.model.reference is None
        metrics = evaluator.measure(policy, reference, step, "replies.jsonl", is_reference=is_reference)
        if "reward" in metrics:
            say(f"Step {step}: held-out reward {metrics['reward']:.4f} at a KL of {metrics['kl']:.2f} nats.")
        run.summary.eval, run.summary.eval_step = metrics, step
        judge_step(run, policy.scorer.model, step, metrics, is_last=trainer.done == demand.steps)
        run.write_summary()
        return metrics

    if not checkpoint:
        origin.restore(policy, trainer.optimizer)
        schedule.source.begin_at(origin.step, origin.place, origin.groups)
        run.summary.eval_before = validate()
        run.log(origin.step, prefixed("eval", run.summary.eval_before))
    with signals_held(run) as stop_signal:
        run_steps(run, trainer, schedule, checkpoint, stop_signal, validate)
        state = CheckpointState(origin.step + trainer.done, run.summary, trainer.loader_state)
        keep_final_state(run, state, policy, trainer.optimizer)
        save_results(run, policy)

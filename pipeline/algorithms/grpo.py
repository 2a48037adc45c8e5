"""`mode=grpo`: each step samples, scores and updates, with an evaluation before, during and after."""

from dataclasses import dataclass

from conf.schema import Config
from pipeline.algorithms.online import GroupSource
from pipeline.evaluation.samples import Evaluator, HeldOutData, prepare_sampling
from pipeline.process.console import say
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState
from pipeline.saving.best import judge_step, recall_best, require_evaluations
from pipeline.saving.results import keep_final_state, save_results
from pipeline.setup.loop import run_steps, signals_held
from pipeline.setup.memory import Demand
from pipeline.setup.models import Reference, load_policy
from pipeline.setup.schedule import steps_per_epoch, warn_of_long_warm_up
from pipeline.setup.start import Origin
from trainers.losses.objectives import Metrics
from trainers.losses.policy_gradient import GroupLoss
from trainers.memory.lengths import Lengths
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

"""`mode=grpo`: each step samples, scores and updates, with an evaluation before, during and after."""

from dataclasses import dataclass

from conf.schema import Config
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.sampled.evaluator import Evaluator, HeldOutData, prepare_sampling
from pipeline.sampled.groups import GroupSource
from pipeline.stages.fitting import Demand
from pipeline.stages.held_out import prefixed
from pipeline.stages.loop_stage import run_steps, signals_held
from pipeline.stages.model_stage import Reference, load_policy, save_policy
from pipeline.stages.plan import warn_of_long_warm_up
from trainers.fitting.lengths import Lengths
from trainers.objectives.groups import GroupLoss
from trainers.objectives.objectives import Metrics
from trainers.runtime.memory import free_memory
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
    demand = Demand.of_prompts(config, data)
    rewards.max_steps = demand.steps
    rewards.steps_per_epoch = len(data.train) // config.train.batch_size * config.mode.updates
    say(f"Reward: {', '.join(config.reward.terms)}.")
    checkpoint = run.start()
    evaluator = Evaluator(run, HeldOutData.of_prompts(run, data), rewards)
    policy, _ = load_policy(run, data.vocabulary, evaluator.use_reference)
    reference = Reference(run, policy, keep=loss.beta > 0)
    trainer = GroupTrainer(policy.executor, loss, reference, config)
    schedule = _Schedule(config, demand, GroupSource(run, policy, rewards, data.train, demand.steps))
    warn_of_long_warm_up(schedule)

    def validate() -> Metrics:
        step = trainer.done
        is_reference = step == 0 and config.model.reference is None
        metrics = evaluator.measure(policy, reference, step, "replies.jsonl", is_reference=is_reference)
        if "reward" in metrics:
            say(f"Step {step}: held-out reward {metrics['reward']:.4f} at a KL of {metrics['kl']:.2f} nats.")
        run.summary.eval, run.summary.eval_step = metrics, step
        run.write_summary()
        return metrics

    if not checkpoint:
        schedule.source.log.go_back(0)
        run.summary.eval_before = validate()
        run.log(0, prefixed("eval", run.summary.eval_before))
    with signals_held(run) as stop_signal:
        run_steps(run, trainer, schedule, checkpoint, stop_signal, validate)
        trainer.optimizer.state.clear()  # to make room for saving
        free_memory()
        save_policy(run, policy)
        run.end("finished")

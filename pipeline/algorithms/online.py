"""What the algorithms that train on their own samples share: prompts, a sampler, rewards, and sampled evaluation."""

from conf.schema import Config
from pipeline.algorithms.base import Algorithm
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.sampled import evaluators_with_reward
from pipeline.process.console import say
from pipeline.rollouts.rollouts import prepare_rollouts
from pipeline.runs.run import Run
from pipeline.setup.data import prompt_spec
from pipeline.setup.run_data import RunData


class Online(Algorithm):
    # For the `trainer_state` that reward functions get. `plan` sets those that are known.
    max_steps: int | None = None
    steps_per_epoch: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.request = prompt_spec(config)

    def prepare(self, run: Run) -> RunData:
        self.run = run
        self.data, self.rollouts, self.grader = prepare_rollouts(run)
        self.evaluators = self.make_evaluators()
        return self.data

    def make_evaluators(self) -> list[Evaluator]:
        return evaluators_with_reward(self.run, self.data, self.rollouts, self.grader)

    def load_rewards(self) -> None:
        self.grader.pin()
        self.grader.rewards.max_steps, self.grader.rewards.steps_per_epoch = self.max_steps, self.steps_per_epoch
        if self.grader.rewards.terms:
            say(f"Reward: {', '.join(self.grader.rewards.terms)}.")

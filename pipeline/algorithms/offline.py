"""Training on a fixed dataset: SFT, DPO, KTO and reward models. The reference scores everything once, beforehand."""

from itertools import chain

from conf.schema import Config
from data.corpus.prepare import ExampleSpec
from pipeline.algorithms.base import Algorithm, Phase, Steps
from pipeline.evaluation.examples import LossEvaluator
from pipeline.evaluation.greedy import BeforeAndAfter
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.setup.data import prepare_data
from pipeline.setup.fork import Fork
from pipeline.setup.memory import DataProfile
from pipeline.setup.models import Models
from pipeline.setup.objective import checked_objective, weigh_classes
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import Schedule
from trainers.scoring.loaded import LoadedModel
from trainers.training.sequence_trainer import SequenceTrainer


class Offline(Algorithm):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.request = ExampleSpec(checked_objective(config).view)

    def prepare(self, run: Run) -> RunData:
        return prepare_data(run, self.request)

    def plan(self, run: Run, data: RunData, fork: Fork) -> DataProfile:
        config, table = self.config, data.train.table
        self.check_size(len(table))
        objective = weigh_classes(run, table)
        self.schedule = Schedule(table, objective, config, config.seed, config.train.drop_last, fork.position)
        self.last = fork.step + self.schedule.steps
        self.held_out = LossEvaluator(run, objective, data.held_out)
        self.evaluators = [self.held_out, BeforeAndAfter(run, self.held_out.step.examples)]
        return DataProfile.of_schedule(self.schedule, data)

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        schedule, held_out = self.schedule, self.held_out.step.scored
        count = schedule.example_count + len(held_out)
        self.held_out.score_reference(reference, fingerprint, lambda: chain(schedule.examples(), held_out), count)

    def phases(self, models: Models, state: TrainState) -> list[Phase]:
        schedule = self.schedule
        trainer = SequenceTrainer(
            models.policy.executor, schedule.objective, self.held_out.reference, self.config.train
        )
        return [Phase(Steps(trainer, schedule.loader(), schedule.steps, self.config, schedule.lengths()))]

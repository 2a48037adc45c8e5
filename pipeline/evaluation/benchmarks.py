"""`benchmarks`: lm-eval's tasks, in `task=eval` and before and after training."""

from importlib.util import find_spec

from data.errors import UserError
from pipeline.evaluation.evaluator import Evaluator
from pipeline.process.console import activity
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.setup.models import Models


class BenchmarkEvaluator(Evaluator):
    """It skips the evaluations in between, unless `metric` needs them. Making it loads no weights."""

    def __init__(self, run: Run, last: int = 0) -> None:
        super().__init__(run)
        if not find_spec("lm_eval"):
            raise UserError("benchmarks needs lm-eval. Install it with: pip install 'preftune[benchmarks]'")
        with activity("Loading the benchmarks"):
            from pipeline.evaluation.harness import Tasks

            self.tasks = Tasks(run.config.benchmarks or [])
        is_tracked = (run.config.metric or "").startswith(tuple(f"eval/{name}/" for name in self.tasks.names))
        self.last, self._is_always = last, is_tracked and run.config.train.keeps_best
        self._measured: int | None = None  # the step

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        is_due = self._is_always or state.number >= self.last or self.run.summary.eval is None
        return metrics | self._measure(models, state) if is_due else metrics

    def finish(self, models: Models, state: TrainState) -> None:
        """For a run that has ended early."""
        if self._measured != state.step:
            metrics = self._measure(models, state)
            self.run.log(state.step, prefixed("eval", metrics))
            self.run.summary.eval = (self.run.summary.eval or {}) | metrics

    def _measure(self, models: Models, state: TrainState) -> Metrics:
        summary = self.run.summary
        with activity("Running the benchmarks"):
            results = self.tasks.evaluate(models.policy, self.run.config.benchmark_limit)
        if self.run.config.task == "train" and summary.eval is None:
            summary.benchmarks_before = results
        summary.benchmarks, self._measured = results, state.step
        errors = {f"{name}_stderr": own.stderr for name, own in results.items() if own.stderr is not None}
        return {name: own.value for name, own in results.items()} | errors

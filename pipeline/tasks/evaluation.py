"""`task=eval`: a policy measured against its reference on held-out data."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from conf.conditions import SAMPLING, SCORING
from conf.schema import Config
from data.corpus.prepare import ExampleSpec
from data.corpus.prompt_only import has_only_prompts
from data.errors import UserError
from pipeline.config.rules import Choice
from pipeline.config.usage import refuse_keys_that_need
from pipeline.evaluation.benchmarks import BenchmarkEvaluator
from pipeline.evaluation.divergence import evaluators_with_teacher
from pipeline.evaluation.evaluator import Evaluator, completions_file
from pipeline.evaluation.examples import LossEvaluator
from pipeline.evaluation.greedy import ReferenceComparison
from pipeline.evaluation.prompt_style import choose_style
from pipeline.evaluation.sampled import SampleEvaluator, choose_prompts, evaluators_with_reward
from pipeline.evaluation.settings import names_no_data, names_training_rows, with_run_settings
from pipeline.process.console import say
from pipeline.reporting.diagnoses import truncated_share
from pipeline.rollouts.rollouts import Rollouts, prepare_rollouts
from pipeline.rollouts.teaching import Teaching
from pipeline.runs.metrics import prefixed
from pipeline.runs.ref import run_that_saved
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.setup.auto_settings import apply_choices, choose_max_new_tokens
from pipeline.setup.data import prepare_data, prompt_spec
from pipeline.setup.models import Models, Reference, load_model, load_models
from pipeline.setup.objective import weigh_classes
from pipeline.setup.run_data import RunData
from trainers.losses.objectives import Objective, make_objective
from trainers.models.files import require_language_model
from trainers.models.roles import policy_files, reference_files
from trainers.models.vocabulary import load_vocabulary
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")


def inherit_run_settings(run: Run) -> None:
    """Measure a run's model as the run did. Of any other data, all rows are measured by default."""
    config = run.config
    trained = None if _measures_only_benchmarks(config) else run_that_saved(config.model.path)
    if trained and run.last_attempt.status != "finished":  # a finished evaluation has stored the inherited settings
        if names_training_rows(config, trained):
            run.summary.on_training_rows = True
            run.warn(
                f"The run in {trained.folder} trained on these rows, so the results do not show how it does on new "
                "ones. Give other rows, or none to measure those that it held out."
            )
        run.config = config = with_run_settings(trained, config)
        run.summary.mode = config.mode.name
    if "data.eval_fraction" in config.auto and config.data.max_eval_examples is None:
        config.data.max_eval_examples = config.data.max_examples
    defaults = {"data.eval_fraction": Choice(0.0, "no rows are trained on, so all are measured")}
    apply_choices(config, defaults | {"mode.balance": Choice(False, "there are no training labels to count")})


def evaluate(run: Run) -> None:
    config, objective = run.config, None
    benchmarks = [BenchmarkEvaluator(run)] if config.benchmarks else []
    if _measures_only_benchmarks(config):
        run.start()
        policy, _ = load_model(run, load_vocabulary(config), policy_files(config))
        _measure(run, benchmarks, Models(policy, Reference(run, policy)))
        return
    if config.reward.terms or config.agent or config.mode.has_teacher:
        data, rollouts, grader = prepare_rollouts(run)
        grader.pin()
        given = (run, data, rollouts, grader)
        has_teacher = config.mode.has_teacher
        evaluators = (
            evaluators_with_teacher(*given, Teaching(run, data)) if has_teacher else evaluators_with_reward(*given)
        )
    else:
        objective = make_objective(config.mode)
        prompt_only = not config.mode.trains_reward_model and has_only_prompts(config.data, objective.view)
        data, evaluators = _on_prompts(run) if prompt_only else _on_completions(run, objective)
    if not len(data.held_out):
        raise UserError("There are no held-out examples. Name the rows to measure, as in data.eval_path=FILE.")
    sampled = next((each for each in evaluators if isinstance(each, SampleEvaluator)), None)
    if config.model.reference is None and (sampled or (objective and objective.uses_reference)):
        log.warning("model.reference is not set, so the model is compared with itself. Set it to the starting model.")
    run.start()

    def use_reference(reference: LoadedModel, fingerprint: str) -> None:
        for evaluator in evaluators:
            evaluator.use_reference(reference, fingerprint)

    models = load_models(run, data.vocabulary, use_reference, keep_reference=config.teaches_itself)
    metrics = _measure(run, [*evaluators, *benchmarks], models)
    if sampled and not sampled.grader:
        say(f"The completions of {len(sampled.prompts):,} prompts are in {run.folder / completions_file(TrainState())}")
        if (truncated := truncated_share(metrics)) > 0.5:
            run.warn(
                f"{truncated:.0%} of the policy's completions are truncated at "
                f"sampling.max_new_tokens={config.sampling.max_new_tokens}. Raise it, in another run_dir."
            )


def _measures_only_benchmarks(config: Config) -> bool:
    return bool(config.benchmarks) and names_no_data(config) and not config.has_reward


def _measure(run: Run, evaluators: Sequence[Evaluator], models: Models) -> Metrics:
    metrics = Metrics()
    for evaluator in evaluators:
        metrics = evaluator.measure(models, TrainState(), metrics)
    run.log(0, prefixed("eval", metrics))
    run.summary.steps, run.summary.eval = 0, metrics
    return metrics


def _on_completions(run: Run, objective: Objective) -> tuple[RunData, list[Evaluator]]:
    config = run.config
    refuse_keys_that_need(config, SAMPLING, SCORING)
    data = prepare_data(run, ExampleSpec(objective.view))
    if config.mode.balance:
        objective = weigh_classes(run, data.train.table)
    loss = LossEvaluator(run, objective, data.held_out)
    return data, [loss, ReferenceComparison(run, loss.step.examples)]


def _on_prompts(run: Run) -> tuple[RunData, list[Evaluator]]:
    """For rows that hold only a prompt. The prompts are formatted as in a chat."""
    config = run.config
    refuse_keys_that_need(config, SCORING)
    for files in (policy_files(config), reference_files(config)):
        require_language_model(files)
    vocabulary = load_vocabulary(config)
    choose_max_new_tokens(run, vocabulary.tokenizer)
    if config.sampling.max_new_tokens >= config.data.max_length:
        raise UserError("sampling.max_new_tokens leaves no room for a prompt. Lower it, or raise data.max_length.")
    spec = replace(prompt_spec(config), style=choose_style(config, vocabulary.tokenizer))
    data = prepare_data(run, spec, vocabulary)
    if truncated := sum(data.held_out.column("truncated")):
        run.warn(
            f"{truncated:,} prompts are truncated to leave room for a completion. Raise data.max_length to keep them."
        )
    prompts = choose_prompts(data.held_out, config.sampling.eval_prompts)
    return data, [SampleEvaluator(run, prompts, Rollouts(run, data), None)]

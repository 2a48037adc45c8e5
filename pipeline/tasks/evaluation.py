"""`task=eval`: a policy measured against its reference on held-out data."""

import logging
from dataclasses import fields, replace

from conf.schema import Data, Sampling
from data.corpus.bare import has_only_prompts
from data.corpus.prepare import Request
from data.errors import UserError
from pipeline.config.unread import refuse_unread
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.sampled.engine import prepare_engine
from pipeline.sampled.evaluator import Evaluator, HeldOutData, prepare_sampling
from pipeline.sampled.styles import choose_style
from pipeline.stages.data_stage import RunData, prepare_data, prompt_request
from pipeline.stages.held_out import HeldOutExamples, prefixed
from pipeline.stages.model_stage import Reference, load_policy, reference_counts
from pipeline.stages.named_runs import run_that_saved
from pipeline.stages.plan import weigh_classes
from trainers.models.files import policy_files, reference_files, require_language_model
from trainers.models.vocabulary import load_vocabulary
from trainers.objectives.objectives import Objective, make_objective

log = logging.getLogger("preftune")

_REPLIES = "replies.jsonl"
_READ_FOR_PROMPTS = {item.name for item in fields(Sampling)} - {"min_first_tokens", "max_first_tokens"}
_READ_FOR_REPLIES = ("max_new_tokens", "batch_tokens")  # by the greedy replies that are shown


def evaluate(run: Run) -> None:
    config, rewards = run.config, None
    if config.reward.terms:
        data, rewards = prepare_sampling(run)
        held_out = HeldOutData.of_prompts(run, data)
    else:
        objective = make_objective(config.mode)
        is_bare = config.mode.name != "reward" and has_only_prompts(config.data, objective.view)
        data, held_out = (_bare_prompts if is_bare else _labelled_replies)(run, objective)
    if not len(data.held_out):
        raise UserError("There are no held-out examples. Set data.eval_path to a file, or raise data.eval_fraction.")
    alone = config.model.reference is None
    if alone and (held_out.prompts or held_out.objective.uses_reference):
        trained = run_that_saved(config.model.path)
        start = f", {trained.config.model.reference or trained.config.model.path}" if trained else ""
        log.warning(
            f"model.reference is not set, so the model is compared with itself. Set it to the starting model{start}."
        )
    run.start()
    evaluator = Evaluator(run, held_out, rewards)
    policy, _ = load_policy(run, data.vocabulary, evaluator.use_reference)
    metrics = evaluator.measure(policy, Reference(run, policy), 0, _REPLIES, is_reference=alone)
    run.log(0, prefixed("eval", metrics))
    run.summary.steps, run.summary.eval, run.summary.reference = 0, metrics, reference_counts(evaluator.reference)
    if held_out.prompts and not rewards:
        say(f"The replies to {len(held_out.prompts):,} prompts are in {run.folder / _REPLIES}")
        if metrics["finished"] < 0.5:
            run.warn(
                f"{1 - metrics['finished']:.0%} of the policy's replies are cut at sampling.max_new_tokens="
                f"{config.sampling.max_new_tokens}. To read them whole, raise that, in another run_dir."
            )


def _labelled_replies(run: Run, objective: Objective) -> tuple[RunData, HeldOutData]:
    config = run.config
    refuse_unread(config, _READ_FOR_REPLIES, "without a reward on rows with replies. Leave it out, or set reward=...")
    data = prepare_data(run, Request(objective.view))
    if config.mode.balance:
        objective = weigh_classes(run, data.train.table)
    return data, HeldOutData(objective, HeldOutExamples.of(data.held_out, objective, config.data.max_length))


def _bare_prompts(run: Run, objective: Objective) -> tuple[RunData, HeldOutData]:
    """The prompts as a chat would put them. A source without held-out rows gives all, unless a share is asked for."""
    config = run.config
    refuse_unread(config, _READ_FOR_PROMPTS, "without a reward on rows that are prompts. Leave it out.")
    if config.sampling.max_new_tokens >= config.data.max_length:
        raise UserError("sampling.max_new_tokens leaves no room for a prompt. Lower it, or raise data.max_length.")
    for files in (policy_files(config), reference_files(config)):
        require_language_model(files)
    vocabulary, all_rows = load_vocabulary(config), config.data.eval_fraction in (0, Data.eval_fraction)
    request = replace(prompt_request(config), style=choose_style(config, vocabulary.tokenizer), all_rows=all_rows)
    data = prepare_data(run, request, vocabulary)
    if cut := sum(data.held_out.column("truncated")):
        run.warn(f"{cut:,} prompts are cut to leave room for a reply. To keep them whole, raise data.max_length.")
    prepare_engine(run, data)
    return data, HeldOutData.of_bare_prompts(run, data, objective)

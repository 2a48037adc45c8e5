"""`task=eval`: a policy measured against its reference on held-out data."""

import logging

from data.corpus.prepare import Request
from data.errors import UserError
from pipeline.runs.run import Run
from pipeline.sampled.evaluator import Evaluator, HeldOutData, prepare_sampling
from pipeline.stages.data_stage import prepare_data
from pipeline.stages.held_out import HeldOutExamples, prefixed
from pipeline.stages.model_stage import Reference, load_policy, reference_counts
from pipeline.stages.plan import weigh_classes
from trainers.objectives.objectives import make_objective

log = logging.getLogger("preftune")


def evaluate(run: Run) -> None:
    config, rewards = run.config, None
    if config.reward.terms:
        data, rewards = prepare_sampling(run)
        held_out = HeldOutData.of_prompts(run, data)
    else:
        objective = make_objective(config.mode)
        data = prepare_data(run, Request(objective.view))
        if config.mode.balance:
            objective = weigh_classes(run, data.train.table)
        held_out = HeldOutData(objective, HeldOutExamples.of(data.held_out, objective, config.data.max_length))
    if not len(data.held_out):
        raise UserError("There are no held-out examples. Set data.eval_path to a file, or raise data.eval_fraction.")
    alone = config.model.reference is None
    if alone and (rewards or held_out.objective.uses_reference):
        log.warning("model.reference is not set, so the model is compared with itself. Set it to the starting model.")
    run.start()
    evaluator = Evaluator(run, held_out, rewards)
    policy, _ = load_policy(run, data.vocabulary, evaluator.use_reference)
    metrics = evaluator.measure(policy, Reference(run, policy), 0, "replies.jsonl", is_reference=alone)
    run.log(0, prefixed("eval", metrics))
    run.summary.steps, run.summary.eval, run.summary.reference = 0, metrics, reference_counts(evaluator.reference)

"""The objective of a run on fixed examples, checked against its settings and weighted for its labels."""

import logging
from dataclasses import replace

from datasets import Dataset

from conf.schema import Config
from data.batching.loader import read_column
from data.errors import UserError
from pipeline.runs.run import Run
from pipeline.runs.summary import Labels
from trainers.losses.objectives import Objective, make_objective

log = logging.getLogger("preftune")


def checked_objective(config: Config) -> Objective:
    """The mode's objective, after the checks of the settings that depend on its loss."""
    mode, objective = config.mode, make_objective(config.mode)
    if config.train.batch_size < objective.min_batch_size:
        raise UserError("KTO estimates its KL term from the batch's other examples. Set train.batch_size to 2 or more.")
    # Rounds are measured against model.reference whatever their loss.
    if mode.has_rounds:
        key, given = "mode.reference", mode.reference != "start"
    else:
        key, given = "model.reference", bool(config.model.reference)
    if given and not objective.uses_reference:
        chosen = f"mode.loss={mode.loss}" if mode.loss else f"mode={mode.name}"
        raise UserError(f"{chosen} uses no reference. Leave {key} out.")
    return objective


def weigh_classes(run: Run, table: Dataset) -> Objective:
    """The objective for these training examples. KTO's class counts and weights go into the summary."""
    mode = run.config.mode
    if mode.loss_input == "labels":
        labels = read_column(table, "label").to_pylist()
        desirable, undesirable = labels.count(True), labels.count(False)
        if not desirable or not undesirable:
            log.warning("Every training example has the same label. KTO learns best from both kinds.")
        elif mode.balance:
            mode = replace(mode, desirable_weight=mode.desirable_weight * max(1, undesirable / desirable))
            mode = replace(mode, undesirable_weight=mode.undesirable_weight * max(1, desirable / undesirable))
        run.summary.labels = Labels(desirable, undesirable, mode.desirable_weight, mode.undesirable_weight)
        run.write_summary()
    return make_objective(mode)

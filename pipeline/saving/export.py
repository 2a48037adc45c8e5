"""Exports a run's weights as a model folder: from a checkpoint, from an adapter, or from a model in another dtype."""

from dataclasses import replace
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from pipeline.process.console import say
from pipeline.reporting.card import model_card
from pipeline.runs.attempts import stored_configs
from pipeline.runs.inputs import rebuild_model, resolve_path
from pipeline.runs.ref import Weights
from pipeline.runs.state import TrainState
from pipeline.runs.stored import BEST, read_summary, require_known_format
from trainers.distributed.ranks import Ranks
from trainers.models.adapter_base import record_base
from trainers.models.roles import policy_files
from trainers.training.checkpoints import Checkpoint


def write_export(weights: Weights, destination: Path, request: Config, ranks: Ranks) -> Path:
    """Save the weights in `destination`, in the request's `model.save_dtype`, and return the model's folder."""
    run_folder = weights.run_folder
    require_known_format(run_folder)
    checkpoint = Checkpoint(weights.path) if weights.is_checkpoint else None
    state = TrainState.parse(checkpoint.state) if checkpoint else None
    summary, config = state.summary if state else read_summary(run_folder), stored_configs(run_folder, state)[-1]
    if not checkpoint and summary.best and weights.export_folder.name == BEST:
        if summary.best_is_earlier:
            summary.benchmarks = summary.drift = None
        summary = replace(summary, steps=summary.best.step, eval=summary.best.eval, eval_step=summary.best.step)
    config.parallel, config.model.save_dtype = request.parallel, request.model.save_dtype
    config.model.path = resolve_path(summary, "model.path", config.model.path)
    config.model.reference = config.model.reference and resolve_path(summary, "model.reference", config.model.reference)
    config.model.revision = (summary.revisions or {}).get("model.path", config.model.revision)
    model = rebuild_model(config, summary, files := policy_files(config), ranks)
    if config.model.lora.rank and model.fingerprint() != summary.inputs["model.path"]:
        raise UserError(f"{config.model.path} is no longer the model that these adapters were trained on. Restore it.")
    if checkpoint:
        checkpoint.load(model.scorer.model)
    else:
        saved = weights.adapter if config.model.lora.rank else weights.path
        model.take_weights(replace(files, path=str(saved), setting="run_dir", revision=None))
    merge = request.model.save_merged is not False or not config.model.lora.rank
    model.save(destination, model_card(config, summary), merge=merge)
    if config.model.lora.rank:
        ranks.on_main(lambda: record_base(destination, model.source.path))
    written = destination / ("model" if merge else "adapter")
    say(f"Exported {weights.path} to {written}")
    return written

"""Making a model folder of a run's weights: those of a checkpoint, of an adapter, or of a model of another type."""

from dataclasses import replace
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from data.hub import holds_model
from pipeline.process.console import say
from pipeline.reporting.card import model_card
from pipeline.runs.attempts import stored_config
from pipeline.runs.inputs import rebuild
from pipeline.runs.state import parse_state
from pipeline.runs.stored import (
    BEST,
    BEST_CHECKPOINT,
    FINAL,
    StoredRun,
    adapter_of,
    require_known_format,
)
from trainers.distributed.ranks import Ranks
from trainers.models.adapter_base import record_base
from trainers.models.files import policy_files
from trainers.training.checkpoints import Checkpoint


def first_whole(weights: list[Path], ranks: Ranks) -> Path | None:
    """The first of a run's `saved_weights` that is no damaged checkpoint."""
    for folder in weights:
        if not folder.name.startswith("step-") or not (damage := Checkpoint(folder).damage(ranks)):
            return folder
        say(f"The checkpoint {folder} is damaged ({damage}), and is passed over.")
    return None


def run_of(weights: Path) -> Path:
    """The folder of the run that a checkpoint or a saved model is of."""
    parent = weights.resolve().parent
    return parent if holds_model(weights) and parent.name != BEST else parent.parent


def export_folder(weights: Path) -> Path:
    """Where in its run's folder the export of a checkpoint or of a saved model goes."""
    folder = weights.resolve()
    if holds_model(folder):
        name = BEST if BEST in (folder.name, folder.parent.name) else FINAL
    elif folder.parent.name in (FINAL, BEST_CHECKPOINT):  # they may hold the same step as checkpoints/
        name = f"{folder.parent.name}-{folder.name}"
    else:
        name = folder.name
    return run_of(folder) / "exports" / name


def write_export(weights: Path, destination: Path, request: Config, ranks: Ranks) -> Path:
    """Save the weights in `destination`, as the request's `model.save_dtype` says, and return the model's folder."""
    run_folder = run_of(weights)
    require_known_format(run_folder)
    checkpoint = None if holds_model(weights) else Checkpoint(weights)
    if checkpoint:
        state = parse_state(checkpoint.state)
        config, summary = stored_config(run_folder, state), state.summary
    else:
        run = StoredRun.read(run_folder)
        config, summary = run.config, run.summary
        if summary.best and export_folder(weights).name == BEST:
            summary = replace(summary, steps=summary.best.step, eval=summary.best.eval, eval_step=summary.best.step)
    config.parallel, config.model.save_dtype = request.parallel, request.model.save_dtype
    config.model.revision = (summary.revisions or {}).get("model.path", config.model.revision)
    model = rebuild(config, summary, files := policy_files(config), ranks)
    if config.model.lora.rank and model.fingerprint() != summary.inputs["model.path"]:
        raise UserError(f"{config.model.path} is no longer the model that these adapters were trained on. Restore it.")
    if checkpoint:
        checkpoint.load(model.scorer.model)
    else:
        saved = adapter_of(weights) if config.model.lora.rank else weights
        model.take_weights(replace(files, path=str(saved), setting="run_dir", revision=None))
    merge = request.model.save_merged is not False or not config.model.lora.rank
    model.save(destination, model_card(config, summary), merge=merge)
    if config.model.lora.rank:
        ranks.on_main(lambda: record_base(destination, model.source.path))
    written = destination / ("model" if merge else "adapter")
    say(f"Exported {weights} to {written}")
    return written

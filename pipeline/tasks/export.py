"""`task=export`: a checkpoint as a plain model folder, and with `hub.id`, a model on the hub."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from conf.schema import Config
from data.errors import UserError, first_line
from data.hub import holds_model
from data.storage import user_path
from pipeline.config.conversion import read_config
from pipeline.process.console import say
from pipeline.reporting.card import is_on_the_hub, model_card, without_local_paths
from pipeline.runs.attempts import stored_config
from pipeline.runs.inputs import rebuild
from pipeline.runs.outputs import require_outputs
from pipeline.runs.state import parse_state
from pipeline.runs.stored import (
    BEST,
    BEST_CHECKPOINT,
    FINAL,
    is_run,
    last_stage,
    read_summary,
    require_known_format,
    run_around,
)
from pipeline.tasks.upload import CARD, Repository
from trainers.models.files import policy_files
from trainers.runtime.ranks import Ranks
from trainers.training.checkpoints import Checkpoint, Checkpoints

log = logging.getLogger("preftune")


def export(request: Config, ranks: Ranks) -> None:
    """Write exports/<checkpoint>/model/ in the run's folder, or upload a model. The run may be going on meanwhile."""
    source = _source(request, ranks)
    repository = Repository(request.hub)
    if isinstance(source, Path):
        ranks.on_main(lambda: _require_fit_for_upload(source, request))
    if request.hub.id:
        ranks.on_main(repository.prepare)
    if isinstance(source, Path):
        model, run_folder = source, run_around(source.resolve().parent)
    else:
        model, run_folder = _write(source, request, ranks)
    if request.hub.id:
        ranks.on_main(lambda: repository.upload(model, _card(model, run_folder)))


def _source(request: Config, ranks: Ranks) -> Path | Checkpoint:
    """The model folder to upload as it is, or else the checkpoint to make one of."""
    if request.checkpoint:
        named = user_path(request.checkpoint)
        if holds_model(named):
            if not request.hub.id:
                raise UserError(f"{named} is a model folder already. To upload it, add hub.id=YOU/NAME.")
            return named
        if is_run(named):
            raise UserError(f"checkpoint={named} is a run's folder. Give it as run_dir instead.")
        checkpoint = Checkpoint(named)
        if damage := checkpoint.damage(ranks):
            raise UserError(f"{request.checkpoint} is no whole checkpoint: {damage}. Name a RUN/checkpoints/step-N.")
    else:
        folder = last_stage(user_path(str(request.run_dir)), "run_dir")
        if holds_model(folder):
            raise UserError(f"run_dir={folder} is a model's folder. To upload it, give it as checkpoint instead.")
        checkpoints = Checkpoints(folder / "checkpoints", ranks, keep=1)
        if request.hub.id and ranks.on_main(lambda: _is_finished(folder, checkpoints)):
            return folder / "model"
        if not (latest := checkpoints.latest(set_aside=False)):
            remedy = "Name a run that has reached train.save_every steps."
            if holds_model(folder / "model"):
                remedy = f"Its result, {folder / 'model'}, needs no export. To upload it, add hub.id=YOU/NAME."
            raise UserError(f"{checkpoints.folder} holds no whole checkpoint. {remedy}")
        checkpoint = latest
        if request.hub.id:
            say(f"The run in {folder} has not finished, so its last checkpoint is taken: {latest.folder.name}.")
    return ranks.on_main(lambda: _earlier_export(checkpoint, request)) or checkpoint


def _is_finished(folder: Path, checkpoints: Checkpoints) -> bool:
    """Whether the folder holds a finished run. One whose model/ is not whole is refused."""
    if not (folder / "summary.json").exists() or (summary := read_summary(folder)).status != "finished":
        return False
    if summary.task != "train":
        raise UserError(f"{folder} is a run of task={summary.task}, which makes no model. Name a training run.")
    of_model = {name: size for name, size in (summary.outputs or {}).items() if name.startswith("model/")}
    require_outputs(read_config(folder / "config.yaml"), replace(summary, outputs=of_model), checkpoints)
    if summary.best and summary.best.step != summary.steps:
        say(f"model/ is the last step's. For the best, step {summary.best.step}, set checkpoint={folder / BEST}.")
    return True


def _places(checkpoint: Checkpoint, request: Config) -> tuple[Path, Path]:
    """The folder of the checkpoint's run, and the one that its export goes to."""
    parent, name = checkpoint.folder.resolve().parent, checkpoint.folder.name
    if request.checkpoint and request.run_dir and user_path(request.run_dir).resolve() != parent.parent:
        return parent.parent, user_path(request.run_dir)
    if parent.name in (FINAL, BEST_CHECKPOINT):  # they may hold the same step as checkpoints/
        name = f"{parent.name}-{name}"
    return parent.parent, parent.parent / "exports" / name


def _earlier_export(checkpoint: Checkpoint, request: Config) -> Path | None:
    """The checkpoint's model in exports/, which an upload takes as it is. Any other model in the way is refused."""
    _, destination = _places(checkpoint, request)
    _, usual = _places(checkpoint, replace(request, run_dir=None))
    model = destination / "model"
    if request.hub.id and destination == usual and model.exists():
        return model
    for folder in (model, destination / "adapter"):
        if folder.exists():
            as_it_is = f" To upload it as it is, set checkpoint={folder}." if request.hub.id else ""
            raise UserError(f"{folder} exists already. Move it, or set checkpoint and another run_dir.{as_it_is}")
    return None


def _write(checkpoint: Checkpoint, request: Config, ranks: Ranks) -> tuple[Path, Path]:
    """Save the checkpoint's model, and return its folder and its run's."""
    run_folder, destination = _places(checkpoint, request)
    require_known_format(run_folder)
    state = parse_state(checkpoint.state)
    config, summary = stored_config(run_folder, state), state.summary
    config.parallel = request.parallel
    config.model.save_dtype = request.model.save_dtype
    model = rebuild(config, summary, policy_files(config), ranks)
    if config.model.lora.rank and model.fingerprint() != summary.inputs["model.path"]:
        raise UserError(f"{config.model.path} is no longer the model that these adapters were trained on. Restore it.")
    checkpoint.load(model.scorer.model)
    model.save(destination, model_card(config, summary))
    say(f"Exported {checkpoint.folder} to {destination / 'model'}")
    return destination / "model", run_folder


def _require_fit_for_upload(model: Path, request: Config) -> None:
    """Refuse a saved model that is not whole, is not of the type asked for, or would not load from the hub."""
    is_adapter = (model / "adapter_config.json").exists()
    index = model / "model.safetensors.index.json"
    try:
        saved = json.loads((model / ("adapter_config.json" if is_adapter else "config.json")).read_bytes())
        single = "adapter_model.safetensors" if is_adapter else "model.safetensors"
        for name in set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else [single]:
            with safe_open(model / name, "pt"):  # which compares the file's size with its header
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{model} is no whole model: {first_line(error)}. Restore it, or name a checkpoint.") from None
    if request.model.save_dtype == "bf16" and saved.get("dtype") != "bfloat16":
        raise UserError(
            f"{model} is not in bf16, and would go up as it is. Leave model.save_dtype out, "
            "or convert a checkpoint: set checkpoint=RUN/final/step-N and a new run_dir."
        )
    if is_adapter and not is_on_the_hub(base := saved.get("base_model_name_or_path")):
        raise UserError(f"{model} adapts {base}, which is not on the hub. Upload the run's merged model/ instead.")


def _card(model: Path, run_folder: Path | None) -> str | None:
    """The folder's own card, with any edits, and without the local paths of its run."""
    if not (model / CARD).exists():
        log.warning(f"{model} has no {CARD}, so it goes up without a card.")
        return None
    card = (model / CARD).read_text(encoding="utf-8", errors="replace")
    if not run_folder or not (run_folder / "config.yaml").exists():
        log.warning(f"No run's config.yaml is beside {model}, so its card goes up as it is, with any local paths.")
        return card
    return without_local_paths(card, read_config(run_folder / "config.yaml"))

"""`task=export`: a run's weights as a plain model folder, and with `hub.id`, a model on the hub."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from conf.schema import Config
from data.errors import UserError, first_line
from data.hub import is_model_folder
from data.storage import user_path
from pipeline.process.console import say
from pipeline.reporting.card import is_on_the_hub
from pipeline.runs import migrate
from pipeline.runs.outputs import require_outputs
from pipeline.runs.ref import RunRef, Weights
from pipeline.runs.stored import enclosing_run, is_run, read_config, read_summary
from pipeline.saving.export import write_export
from pipeline.tasks.upload import CARD, prepare_repository, upload
from trainers.distributed.ranks import Ranks
from trainers.models.adapter_base import SETTINGS, WEIGHTS
from trainers.training.checkpoints import Checkpoint, Checkpoints

log = logging.getLogger("preftune")


def export(config: Config, ranks: Ranks) -> None:
    """Write exports/<name>/model/ in the run's folder, or upload a model. The run may still be training."""
    weights = _named_weights(config, ranks) if config.checkpoint else _run_weights(config, ranks)
    destination = _destination(weights, config)
    model = ranks.on_main(lambda: _existing_model(weights, destination, config))
    if config.hub.id:
        if model:
            ranks.on_main(partial(_require_uploadable, model, config))
        ranks.on_main(partial(prepare_repository, config.hub))
    elif model:
        say(f"The run's model is {model}, which needs no export. To upload it, add hub.id=YOU/NAME.")
    written = model or write_export(weights, destination, config, ranks)
    if repo := config.hub.id:
        ranks.on_main(lambda: upload(repo, written, _card(written, enclosing_run(weights.path.resolve().parent))))


def _named_weights(config: Config, ranks: Ranks) -> Weights:
    """The checkpoint or the model folder that `checkpoint` names."""
    named = user_path(str(config.checkpoint))
    if is_model_folder(named):
        if not config.hub.id:
            raise UserError(f"{named} is a model folder already. To upload it, add hub.id=YOU/NAME.")
    elif is_run(named):
        raise UserError(f"checkpoint={named} is a run's folder. Give it as run_dir instead.")
    elif damage := Checkpoint(named).damage(ranks):
        raise UserError(f"{config.checkpoint} is not a complete checkpoint: {damage}. Name a RUN/checkpoints/step-N.")
    return Weights(named)


def _run_weights(config: Config, ranks: Ranks) -> Weights:
    """The weights that stand for the run in `run_dir`."""
    folder = RunRef.named(user_path(str(config.run_dir)), "run_dir", reward=config.mode.trains_reward_model).folder
    if is_model_folder(folder):
        raise UserError(f"run_dir={folder} is a model's folder. To upload it, give it as checkpoint instead.")
    if not (weights := RunRef(folder).weights()):
        raise UserError(
            f"{folder} holds no model and no complete checkpoint. Name a training run that has finished, or has "
            "reached train.save_every steps."
        )
    if not weights.is_checkpoint:
        ranks.on_main(lambda: _require_complete(weights.path, Checkpoints(folder / "checkpoints", ranks, keep=1)))
    else:
        say(f"The run in {folder} has saved no model, so its checkpoint {weights.path} is used.")
    return weights


def _require_complete(model: Path, checkpoints: Checkpoints) -> None:
    """Refuse a finished run's model if any of its files is missing or truncated."""
    folder = checkpoints.folder.parent
    summary = read_summary(folder)
    own = {name: size for name, size in (summary.outputs or {}).items() if (folder / name).parent == model}
    if own or not summary.outputs:
        require_outputs(read_config(folder / "config.yaml"), replace(summary, outputs=own), checkpoints)


def _destination(weights: Weights, config: Config) -> Path:
    if config.checkpoint and config.run_dir and user_path(config.run_dir).resolve() != weights.run_folder:
        return user_path(config.run_dir)
    return weights.export_folder


def _existing_model(weights: Weights, destination: Path, config: Config) -> Path | None:
    """A saved model that needs no export, if there is one. An export never overwrites another model."""
    wanted = "adapter" if config.model.save_merged is False else "model"
    if not weights.is_checkpoint:
        if config.checkpoint:
            return weights.path
        if wanted == "adapter" and is_model_folder(weights.adapter):
            return weights.adapter
        if weights.path.name != "adapter" and (config.model.save_dtype != "bf16" or _is_in_bf16(weights.path)):
            return weights.path
    if config.hub.id and destination == weights.export_folder and (destination / wanted).exists():
        return destination / wanted
    for folder in (destination / "model", destination / "adapter"):
        if folder.exists():
            as_it_is = f" To upload it as it is, set checkpoint={folder}." if config.hub.id else ""
            other = ", or set checkpoint and another run_dir" if weights.is_checkpoint else ""
            raise UserError(f"{folder} exists already. Move it{other}.{as_it_is}")
    return None


def _is_in_bf16(model: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((model / "config.json").read_bytes()).get("dtype") == "bfloat16"
    return False


def _require_uploadable(model: Path, config: Config) -> None:
    """Refuse a saved model that is incomplete, lacks the requested dtype, or would not load from the hub."""
    is_adapter = (model / SETTINGS).exists()
    index = model / "model.safetensors.index.json"
    try:
        saved = json.loads((model / (SETTINGS if is_adapter else "config.json")).read_bytes())
        single = WEIGHTS if is_adapter else "model.safetensors"
        for name in set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else [single]:
            with safe_open(model / name, "pt"):  # which compares the file's size with its header
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{model} is incomplete: {first_line(error)}. Restore it, or name a checkpoint.") from None
    if config.model.save_dtype == "bf16" and not _is_in_bf16(model):
        raise UserError(
            f"{model} is not in bf16, and would be uploaded as it is. Leave model.save_dtype out, "
            "or convert its run's weights: name the run as run_dir, after moving any earlier export away."
        )
    if is_adapter and not is_on_the_hub(saved.get("base_model_name_or_path")):
        raise UserError(
            f"{model} adapts a model that is not on the hub. To upload the merged model, name the run as run_dir, "
            "without model.save_merged=false."
        )


def _card(model: Path, run_folder: Path | None) -> str | None:
    """The folder's own card, with any edits, but without the private values that earlier releases wrote into it."""
    if not (model / CARD).exists():
        log.warning(f"{model} has no {CARD}, so it is uploaded without a card.")
        return None
    card = (model / CARD).read_text(encoding="utf-8", errors="replace")
    if not run_folder or not (run_folder / "config.yaml").exists():
        return card
    return migrate.model_card(card, read_config(run_folder / "config.yaml"), is_on_the_hub)

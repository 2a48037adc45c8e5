"""`task=export`: a checkpoint as a plain model folder."""

from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from pipeline.process.console import say
from pipeline.reporting.card import model_card
from pipeline.runs.attempts import stored_config
from pipeline.runs.inputs import rebuild
from pipeline.runs.state import parse_state
from pipeline.runs.stored import require_known_format
from trainers.models.files import policy_files
from trainers.runtime.ranks import Ranks
from trainers.training.checkpoints import Checkpoint, Checkpoints


def export(request: Config, ranks: Ranks) -> None:
    """Write exports/<checkpoint>/model/ in the run's folder. The run may be going on meanwhile."""
    checkpoint = _find(request, ranks)
    run_folder = checkpoint.folder.resolve().parent.parent
    require_known_format(run_folder)
    state = parse_state(checkpoint.state)
    config, summary = stored_config(run_folder, state), state.summary
    destination = run_folder / "exports" / checkpoint.folder.name
    if request.checkpoint and request.run_dir and Path(request.run_dir).expanduser().resolve() != run_folder:
        destination = Path(request.run_dir).expanduser()
    for name in ("model", "adapter"):
        if ranks.on_main((destination / name).exists):
            raise UserError(f"{destination / name} exists already. Move it, or set checkpoint and another run_dir.")
    config.parallel = request.parallel
    config.model.save_dtype = request.model.save_dtype
    model = rebuild(config, summary, policy_files(config), ranks)
    if config.model.lora.rank and model.fingerprint() != summary.inputs["model.path"]:
        raise UserError(f"{config.model.path} is no longer the model that these adapters were trained on. Restore it.")
    checkpoint.load(model.scorer.model)
    model.save(destination, model_card(config, summary))
    say(f"Exported {checkpoint.folder} to {destination / 'model'}")


def _find(request: Config, ranks: Ranks) -> Checkpoint:
    if request.checkpoint:
        checkpoint = Checkpoint(Path(request.checkpoint).expanduser())
        if damage := checkpoint.damage(ranks):
            raise UserError(f"{request.checkpoint} is no whole checkpoint: {damage}. Name a RUN/checkpoints/step-N.")
        return checkpoint
    folder = Path(str(request.run_dir)).expanduser() / "checkpoints"
    latest = Checkpoints(folder, ranks, keep=1).latest(set_aside=False)
    if not latest:
        raise UserError(f"{folder} holds no whole checkpoint. Name a run that has reached train.save_every steps.")
    return latest

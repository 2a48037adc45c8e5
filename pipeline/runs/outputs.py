"""Whether a finished run still has its output files."""

from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from pipeline.runs import migrate
from pipeline.runs.ref import RunRef
from pipeline.runs.stored import BEST, ROW_FILES
from pipeline.runs.summary import Summary
from trainers.training.checkpoints import Checkpoints

_OUTPUTS = ("model/*", "adapter/*", "metrics.jsonl", "examples.jsonl", "replies.jsonl")
_NEVER_EDITED = (".safetensors", ".jsonl")


def output_sizes(folder: Path, config: Config) -> dict[str, int]:
    """The size of each output file, by its path in the folder."""
    patterns = (*_OUTPUTS, *([f"{BEST}/*", f"{BEST}/adapter/*"] if config.train.keeps_best else []))
    patterns += (ROW_FILES[config.task],) if config.task in ROW_FILES else ()
    files = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.name != "README.md"]
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files if path.is_file()}


def require_outputs(config: Config, summary: Summary, checkpoints: Checkpoints) -> None:
    """Raise a UserError if a finished run has lost some of its output files."""
    folder = checkpoints.folder.parent
    found, lost = output_sizes(folder, config), []
    for name, size in (summary.outputs or dict.fromkeys(migrate.usual_outputs(config, found))).items():
        if name not in found:
            parent = Path(name).parent
            lost.append(f"{name} is missing" if (folder / parent).exists() else f"{parent}/ is missing")
        elif size != found[name] and not found[name]:
            lost.append(f"{name} is empty")
        elif size and found[name] < size and name.endswith(_NEVER_EDITED):
            lost.append(f"{name} is truncated")
    if lost:
        saved = [weights.path for weights in RunRef(folder).all_weights() if weights.is_checkpoint]
        export = f" task=export checkpoint={saved[0]} exports that step's model." if saved else ""
        raise UserError(
            f"The run in {folder} finished, but {', '.join(dict.fromkeys(lost))}. "
            f"Restore that, or move the folder away to run it again.{export}"
        )

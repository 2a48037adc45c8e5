"""The files that a run is for: whether the disk has room for them, and whether a finished run still has them."""

import shutil
from pathlib import Path

from torch import nn

from conf.schema import Config
from data.errors import UserError
from pipeline.runs.stored import BEST
from pipeline.runs.summary import Summary
from trainers.models.builder import saved_dtype
from trainers.models.quantized_linear import weight_count
from trainers.training.checkpoints import Checkpoints, checkpoint_bytes

_OUTPUTS = ("model/*", "adapter/*", "metrics.jsonl", "examples.jsonl", "replies.jsonl")
_NEVER_EDITED = (".safetensors", ".jsonl")


def require_room(
    config: Config, checkpoints: Checkpoints, model: nn.Module, saves: int, *, with_optimizer: bool
) -> None:
    """Refuse to train if the disk cannot hold the result, and the checkpoints of `saves` more saves."""
    folder, keep = checkpoints.folder.parent, config.train.keep_checkpoints
    each = checkpoint_bytes(model, with_optimizer=with_optimizer, optimizer=config.train.optimizer)
    result = _result_bytes(config, model)

    def check() -> None:
        sizes = [sum(file.stat().st_size for file in saved.iterdir()) for saved in checkpoints.saved()]
        later = [*sizes, *[each] * min(saves, keep + 1)]
        # The oldest checkpoint goes only once a new one is whole.
        peak = max(sum(later[-keep - 1 :]), sum(later[-keep:]) + result) if saves else sum(sizes) + result
        needed, disk = peak - sum(sizes), shutil.disk_usage(folder)
        if disk.total and disk.free < needed:  # a file system without a size has no known limit
            fewer = " or set train.save_every=0," if saves and with_optimizer and disk.free >= result else ""
            raise UserError(
                f"The disk under {folder} has {_size(disk.free)} free, and the run needs {_size(needed)}: "
                f"{_size(result)} for the model, and {_size(each)} for each checkpoint that is kept or being "
                f"written. Free some disk space,{fewer} or set run_dir to a larger disk."
            )

    checkpoints.ranks.on_main(check)


def _result_bytes(config: Config, model: nn.Module) -> int:
    """The room that model/ and adapter/ take, and best/ with the checkpoint that it is made from."""
    trained = checkpoint_bytes(model, with_optimizer=False)
    result = saved_dtype(config).itemsize * weight_count(model) + (trained if config.model.lora.rank else 0)
    return 2 * result + trained if config.train.keeps_best else result


def lack_of_room_for_state(config: Config, folder: Path, model: nn.Module) -> str | None:
    """What to say if the disk cannot hold a final state beside the result."""
    with_optimizer, disk = config.mode.name != "iterative", shutil.disk_usage(folder)
    size = checkpoint_bytes(model, with_optimizer=with_optimizer, optimizer=config.train.optimizer)
    if disk.total and disk.free < size + _result_bytes(config, model):
        return f"The disk has no room for the final state of {_size(size)} beside the model"
    return None


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def output_sizes(folder: Path, config: Config) -> dict[str, int]:
    """The size of each file that the run is for, by its path in the folder."""
    patterns = (*_OUTPUTS, *([f"{BEST}/*"] if config.train.keeps_best else []))
    files = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.name != "README.md"]
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files if path.is_file()}


def require_outputs(config: Config, summary: Summary, checkpoints: Checkpoints) -> None:
    """Refuse to call a run finished if some of its result is gone."""
    folder = checkpoints.folder.parent
    found, lost = output_sizes(folder, config), []
    for name, size in (summary.outputs or dict.fromkeys(_usual_outputs(config, found))).items():
        if name not in found:
            parent = Path(name).parent
            lost.append(f"{name} is missing" if (folder / parent).exists() else f"{parent}/ is missing")
        elif size != found[name] and not found[name]:
            lost.append(f"{name} is empty")
        elif size and found[name] < size and name.endswith(_NEVER_EDITED):
            lost.append(f"{name} is cut short")
    if lost:
        saved = checkpoints.saved()
        export = f" task=export run_dir={folder} makes a model of {saved[-1].name}." if saved else ""
        raise UserError(
            f"The run in {folder} finished, but {', '.join(dict.fromkeys(lost))}. "
            f"Restore that, or move the folder away to run it again.{export}"
        )


def _usual_outputs(config: Config, found: dict[str, int]) -> list[str]:
    """The least that a run has left whose summary lists no outputs."""
    if config.task != "train":
        return ["examples.jsonl" if config.task == "inspect" else "metrics.jsonl"]
    weights = "model/model.safetensors"
    index = f"{weights}.index.json"
    names = ["metrics.jsonl", "model/config.json", "model/tokenizer_config.json", index if index in found else weights]
    return [*names, "adapter/adapter_model.safetensors"] if config.model.lora.rank else names

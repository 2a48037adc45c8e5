"""Whether the disk and the memory have room for what a run saves."""

import math
import shutil
from pathlib import Path

import psutil
import torch
from torch import nn

from conf.schema import Config
from data.errors import UserError
from pipeline.process.console import say
from pipeline.runs.stored import BEST, FINAL
from trainers.memory.devices import cgroup_limits
from trainers.memory.shapes import ModelShape
from trainers.models.precision import saved_dtype
from trainers.models.quantized_linear import weight_count
from trainers.training.checkpoints import Checkpoints, checkpoint_bytes

_USABLE_MEMORY = 0.8  # the share of host memory that merging may take


def require_space(
    config: Config, checkpoints: Checkpoints, model: nn.Module, saves: int, *, with_optimizer: bool
) -> None:
    """Print what the run will write. Refuse to train if the disk cannot hold the result and `saves` checkpoints."""
    folder, keep = checkpoints.folder.parent, config.train.keep_checkpoints
    each = checkpoint_bytes(model, with_optimizer=with_optimizer, optimizer=config.train.optimizer)

    def check() -> None:
        sizes = [sum(file.stat().st_size for file in saved.iterdir()) for saved in checkpoints.saved()]
        later = [*sizes, *[each] * min(saves, keep + 1)]
        growth = sum(later[-keep:]) - sum(sizes) if saves else 0
        unmerged = why_unmerged(config, folder, model, growth)
        parts, free = _result_bytes(config, model, merged=not unmerged), _free_bytes(folder)
        result = sum(parts.values())
        # The oldest checkpoint is removed only once a new one is complete.
        needed = max(sum(later[-keep - 1 :]) - sum(sizes) if saves else 0, growth + result)
        if free < needed:
            fewer = " or set train.save_every=0," if saves and with_optimizer and free >= result else ""
            alone = " or set model.save_merged=false," if config.model.lora.rank and not unmerged else ""
            raise UserError(
                f"The disk under {folder} has {_readable(free)} free, and the run needs {_readable(needed)}: "
                f"{_readable(result)} for the model, and {_readable(each)} for each checkpoint that is kept or being "
                f"written. Free some disk space,{fewer}{alone} or set run_dir to a larger disk."
            )
        has_state = config.train.final_state and free >= growth + result + each
        parts |= {"checkpoints/": growth, f"{FINAL}/": each * has_state}
        listed = ", ".join(f"{_readable(size)} for {name}" for name, size in parts.items() if size)
        room = f", of {_readable(free)} free" if math.isfinite(free) else ""
        say(f"The run will write {_readable(sum(parts.values()))}{room}: {listed}.")
        if has_state and each > result:
            say(f"Only continue_from needs {FINAL}/. train.final_state=false keeps no optimizer state.")
        if unmerged and config.model.save_merged == "auto":
            say(f"{unmerged}, so adapter/ will be saved alone. task=export merges it.")

    checkpoints.ranks.on_main(check)


def why_unmerged(config: Config, folder: Path, model: nn.Module, reserved: int = 0) -> str | None:
    """Why a run saves only its adapter, if it does. `reserved` is the disk space that its other files need."""
    wanted, size = config.model.save_merged, _merged_bytes(config, model)
    if not config.model.lora.rank or wanted is True:
        return None
    if wanted is False:
        return "model.save_merged is false"
    if _free_bytes(folder) < reserved + sum(_result_bytes(config, model, merged=True).values()):
        return f"The disk has no room for a merged model of {_readable(size)}"
    from_gpu = not next(model.parameters()).is_cpu
    needed = ModelShape.of(model, torch.float32, "cpu").merge_bytes(saved_dtype(config).itemsize, from_gpu)
    if needed > _USABLE_MEMORY * min([psutil.virtual_memory().total, *cgroup_limits()]):
        return f"This machine has too little memory for merging, which takes {_readable(needed)}"
    return None


def _merged_bytes(config: Config, model: nn.Module) -> int:
    return saved_dtype(config).itemsize * weight_count(model)


def _result_bytes(config: Config, model: nn.Module, *, merged: bool) -> dict[str, int]:
    """The bytes of model/, of adapter/, and of best/ together with the checkpoint that it is made from."""
    trained = checkpoint_bytes(model, with_optimizer=False)
    parts = {"model/": _merged_bytes(config, model) * merged, "adapter/": trained if config.model.lora.rank else 0}
    return parts | {f"{BEST}/": sum(parts.values()) + trained if config.train.keeps_best else 0}


def why_no_final_state(config: Config, folder: Path, model: nn.Module) -> str | None:
    """Why the disk cannot hold a final state beside the result, if it cannot."""
    size = checkpoint_bytes(model, with_optimizer=not config.mode.has_rounds, optimizer=config.train.optimizer)
    result = _result_bytes(config, model, merged=not why_unmerged(config, folder, model))
    if _free_bytes(folder) < size + sum(result.values()):
        return f"The disk has no room for the final state of {_readable(size)} beside the model"
    return None


def _free_bytes(folder: Path) -> float:
    disk = shutil.disk_usage(folder)
    return disk.free if disk.total else math.inf  # a file system without a size has no known limit


def _readable(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"

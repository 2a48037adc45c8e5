"""Checkpoints: trained weights and optimizer state in torch.distributed.checkpoint, and the rest as JSON.

One is written under a scratch name and renamed when whole. Its manifest holds a digest of every
file, so damage is found before anything is loaded. Any number of ranks can load it.
"""

import hashlib
import json
import logging
import pickle
import re
import shutil
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor, nn
from torch.distributed.checkpoint import metadata as dcp_metadata

from data.errors import UserError, first_line
from data.storage import atomic_file
from trainers.ranks import Ranks

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def state(self) -> dict[str, Any]:
        return json.loads((self.folder / _STATE).read_text())

    def damage(self, ranks: Ranks) -> str | None:
        """What is wrong with it, if anything. The ranks share the reading."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_text())
            version, files = manifest["format_version"], sorted(manifest["files"].items())
            mine = files[ranks.rank :: ranks.size]
            faults = [f"{name} has changed" for name, digest in mine if _digest(self.folder / name) != digest]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
            version, faults = FORMAT_VERSION, [first_line(error)]
        except OSError as error:  # the disk or the network is at fault, and the checkpoint may be whole
            raise UserError(f"{self.folder} cannot be read: {first_line(error)}. Mend that and try again.") from None
        if version != FORMAT_VERSION:
            raise UserError(f"{self.folder} is in checkpoint format {version}. Upgrade preftune to read it.")
        return next((fault for found in ranks.gather(faults) for fault in found), None)

    def load(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        reader = _Reader(self.folder)
        stored = reader.read_metadata().state_dict_metadata
        if optimizer is not None:
            for name, weight in _trained(model).items():
                if f"optimizer.{name}.step" in stored:
                    moments = {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
                    optimizer.state[weight] = moments | {"step": torch.zeros((), device=weight.device)}
        tensors = _tensors(model, optimizer)
        for name, tensor in tensors.items():
            if (
                not isinstance(entry := stored.get(name), dcp_metadata.TensorStorageMetadata)
                or entry.size != tensor.shape
            ):
                raise UserError(
                    f"{self.folder} holds no {name} of this model's shape. Restore the model it was made from."
                )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # one process is meant
            dcp.load(tensors, storage_reader=reader)


class Checkpoints:
    """A run's checkpoints, in a folder that all ranks can reach."""

    def __init__(self, folder: Path, ranks: Ranks, keep: int) -> None:
        self.folder, self.ranks, self.keep = folder, ranks, keep

    def latest(self, *, set_aside: bool = True) -> Checkpoint | None:
        """The last whole checkpoint. Damaged ones are renamed, so that their steps can be saved again."""
        for folder in self.ranks.on_main(self._saved)[::-1]:
            if not (damage := Checkpoint(folder).damage(self.ranks)):
                return Checkpoint(folder)
            log.warning(f"The checkpoint {folder} is damaged ({damage}). Falling back to what came before it.")
            if set_aside and self.ranks.main:
                folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}"))
        return None

    def save(self, name: str, model: nn.Module, optimizer: torch.optim.Optimizer | None, state: dict[str, Any]) -> None:
        """`name` is step-N, or step-N-round-M for the end of a round."""
        ranks, scratch = self.ranks, self.folder / ".saving"
        ranks.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.save(_tensors(model, optimizer), storage_writer=dcp.FileSystemWriter(scratch))
        except (dcp.CheckpointException, OSError) as error:
            failures = getattr(error, "failures", None)
            raise self._failed(scratch, next(iter(failures.values()))[0] if failures else error) from None
        mine = {path.name: _digest(path) for path in scratch.glob(f"__{ranks.rank}_*")}
        digests = {file: digest for part in ranks.gather(mine) for file, digest in part.items()}
        ranks.on_main(lambda: self._commit(scratch, self.folder / name, digests, state))

    def _commit(self, scratch: Path, folder: Path, digests: dict[str, str], state: dict[str, Any]) -> None:
        if digests.keys() != {path.name for path in scratch.glob("__*")}:
            raise UserError(f"Not all ranks see {self.folder}. Put run_dir on a file system that they share.")
        try:
            _write(scratch / _STATE, state)
            digests |= {name: _digest(scratch / name) for name in (_STATE, ".metadata")}
            _write(scratch / _MANIFEST, {"format_version": FORMAT_VERSION, "files": digests})
            scratch.rename(folder)
        except OSError as error:
            raise self._failed(scratch, error) from None
        for old in self._saved()[: -self.keep]:
            shutil.rmtree(old.rename(scratch))  # renamed first, so that half of one is never taken for whole

    def _failed(self, scratch: Path, cause: BaseException) -> UserError:
        shutil.rmtree(scratch, ignore_errors=True)
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        return UserError(
            f"A checkpoint could not be written to {self.folder}: {first_line(cause)}. Earlier ones are intact. "
            "Free some disk space, then repeat the command to go on."
        )

    def _saved(self) -> list[Path]:
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+(-round-\d+)?", path.name)]
        return sorted(found, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _tensors(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Tensor]:
    """Tensors alone, as anything else would be pickled. They share memory with the model and the optimizer."""
    tensors = {}
    for name, weight in _trained(model).items():
        tensors[f"model.{name}"] = weight.detach()
        moments = optimizer.state.get(weight, {}) if optimizer else {}
        tensors |= {f"optimizer.{name}.{moment}": value for moment, value in moments.items()}
    return tensors


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _write(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1))


class _PlainDataUnpickler(pickle.Unpickler):
    """The library pickles its index of tensors. This rebuilds that index's few classes and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
        if module.startswith("pathlib") and name.endswith("PosixPath"):
            return Path
        if f"{module}.{name}" not in _INDEX_CLASSES:
            raise UserError(f"A checkpoint's index names {module}.{name}, which is not loaded. Use another checkpoint.")
        return super().find_class(module, name)


_INDEX_CLASSES = {
    "torch.Size",
    "torch.serialization._get_layout",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    *(f"{dcp_metadata.__name__}.{name}" for name in (*dcp_metadata.__all__, "_MEM_FORMAT_ENCODING")),
}


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as stream:
            return _PlainDataUnpickler(stream).load()

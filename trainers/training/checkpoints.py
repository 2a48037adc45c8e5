"""Checkpoints: trainable weights and optimizer state in torch.distributed.checkpoint, and the rest as JSON.

A checkpoint is written under a temporary name, and renamed when it is complete. Its manifest holds a digest of every
file, so damage is detected before anything is loaded. Any number of ranks can load a checkpoint, unless that would
reshard 8-bit moments. The files may be written in the background (writing.py).
"""

import json
import logging
import pickle
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import metadata as dcp_metadata

from data.errors import UserError, first_line
from data.locks import require_held
from data.storage import atomic_write, checkpoint_folders, file_digest
from trainers.distributed.ranks import Ranks
from trainers.distributed.store import reduce_on_main
from trainers.runtime.moments import moment_bytes
from trainers.training.adamw import SCALES
from trainers.training.writing import BackgroundWrite, DeferredWriter, has_room_for_copy

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_STATE = "state.json"
_SCALARS = "optimizer.json"
_SCRATCH = ".saving"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def state(self) -> dict[str, Any]:
        return json.loads((self.folder / _STATE).read_text())

    @property
    def digest(self) -> str:
        return file_digest(self.folder / _MANIFEST)

    def damage(self, ranks: Ranks) -> str | None:
        """Describe the checkpoint's damage, or return None if it is intact. Each rank verifies some of the files."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_text())
            version, files = manifest["format_version"], sorted(manifest["files"].items())
            own = files[ranks.rank :: ranks.size]
            faults = [f"{name} has changed" for name, digest in own if file_digest(self.folder / name) != digest]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
            version, faults = FORMAT_VERSION, [first_line(error)]
        except OSError as error:  # the disk or the network is at fault, and the checkpoint may be intact
            raise UserError(f"{self.folder} cannot be read: {first_line(error)}. Fix that and try again.") from None
        if version != FORMAT_VERSION:
            raise UserError(f"{self.folder} is in checkpoint format {version}. Upgrade preftune to read it.")
        return next((fault for found in ranks.gather(faults) for fault in found), None)

    def load(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, with_settings: bool = True
    ) -> None:
        """Restore the model's trainable weights in place, and the optimizer's state if an optimizer is given.

        Without `with_settings`, the optimizer keeps its own hyperparameters, such as the weight decay.
        """
        reader = _Reader(self.folder)
        stored = reader.read_metadata().state_dict_metadata
        if optimizer is not None:
            file = self.folder / _SCALARS  # missing in the earliest checkpoints of this format
            scalars = json.loads(file.read_text()) if file.exists() else {"state": {}, "groups": []}
            owners = {key.rpartition(".")[0] for key in stored} | {f"optimizer.{name}" for name in scalars["state"]}
            stepped = {name: weight for name, weight in _trainable(model).items() if f"optimizer.{name}" in owners}
            _allocate_state(optimizer, stepped.values())
            for name, weight in stepped.items():
                optimizer.state[weight].update(scalars["state"].get(name, {}))
            for group, values in zip(optimizer.param_groups, scalars["groups"] if with_settings else [], strict=False):
                group.update(values)
        tensors = _tensors(model, optimizer)
        for name, tensor in tensors.items():
            entry = stored.get(name)
            size = entry.size if isinstance(entry, dcp_metadata.TensorStorageMetadata) else None
            if size and name.endswith(SCALES) and size[0] != len(tensor):
                sharded = f"parallel=fsdp on {size[0]} ranks or parallel=hsdp on {size[0]} for each node"
                layout = sharded if size[0] > 1 else "one process or parallel=ddp"
                raise UserError(
                    f"{self.folder} holds 8-bit moments, whose blocks cannot be resharded. "
                    f"Resume with {layout}, or export its weights with task=export."
                )
            if size != tensor.shape:
                raise UserError(
                    f"{self.folder} holds no {name} of this model's shape. Restore the model it was made from."
                )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # running in one process is intended
            dcp.load(tensors, storage_reader=reader)


# Describes what a checkpoint needs from outside its folder and cannot find, if anything. All ranks call it.
FindMissing = Callable[[Checkpoint], str | None]
_Written = tuple[Any, dict[str, str]]  # where a rank has put its tensors, and the digests of its files


class Checkpoints:
    """A run's checkpoints, in a folder that all ranks can reach."""

    def __init__(self, folder: Path, ranks: Ranks, keep: int) -> None:
        self.folder, self.ranks, self.keep = folder, ranks, keep

    def latest(self, *, rename_damaged: bool = True, find_missing: FindMissing | None = None) -> Checkpoint | None:
        """The latest intact checkpoint. Damaged ones are renamed, so that their steps can be saved again."""
        for folder in self.ranks.on_main(self.saved)[::-1]:
            checkpoint = Checkpoint(folder)
            damage = checkpoint.damage(self.ranks) or (find_missing and find_missing(checkpoint))
            if not damage:
                return checkpoint
            log.warning(f"The checkpoint {folder} is damaged ({damage}). Falling back to what came before it.")
            if rename_damaged and self.ranks.main:
                require_held(folder)
                folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}"))
        return None

    def last_state(self) -> dict[str, Any] | None:
        """The latest intact state.json. A single rank may call this, since it reads no tensors."""
        for folder in self.saved()[::-1]:
            with suppress(OSError, ValueError, KeyError, TypeError):
                manifest = json.loads((folder / _MANIFEST).read_text())
                is_intact = manifest["files"][_STATE] == file_digest(folder / _STATE)
                if is_intact and manifest["format_version"] == FORMAT_VERSION:
                    return Checkpoint(folder).state
        return None

    def save(
        self,
        name: str,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        state: dict[str, Any],
        background: BackgroundWrite | None = None,
        step_peak: float = 0,
    ) -> None:
        """Write a checkpoint, then remove the oldest. `name` is step-N, or step-N-round-M for the end of a round.

        With `background`, this returns once the tensors are copied, if every host has room for that beside a step
        that takes `step_peak` bytes.
        """
        here = Checkpoints(self.folder.absolute(), self.ranks, self.keep)  # user code may change the working directory
        ranks, scratch, tensors = self.ranks, here.folder / _SCRATCH, _tensors(model, optimizer)
        contents = {_STATE: state} | ({_SCALARS: _scalar_state(model, optimizer)} if optimizer else {})
        texts = {file: json.dumps(content, indent=1) for file, content in contents.items()}
        has_room = all(ranks.gather(has_room_for_copy(sum(each.nbytes for each in tensors.values()), ranks, step_peak)))
        writer = DeferredWriter(scratch, copies=has_room and background is not None, has_room=has_room)
        with ExitStack() as writing:
            ranks.on_main(lambda: writing.enter_context(atomic_write(here.folder / name, scratch)))
            key = ranks.on_main(lambda: f"preftune/checkpoint/{uuid.uuid4().hex}")
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "torch.distributed is")
                    dcp.save(tensors, storage_writer=writer)
            except dcp.CheckpointException as error:
                raise self._write_error(next(iter(error.failures.values()))[0]) from None
            write = partial(here._write, key, writer, texts, writing.pop_all())
        if background and writer.copies:
            background.start(write, writer)
        else:
            write()

    def _write(self, key: str, writer: DeferredWriter, texts: dict[str, str], writing: ExitStack) -> None:
        """Write this rank's files, and wait until rank 0 has completed the checkpoint. All ranks raise any error."""

        def attempt(work: Callable[[], Any]) -> Any:
            try:
                return work()
            except Exception as error:
                return error if isinstance(error, UserError) else self._write_error(error)

        def write_own() -> _Written:
            places = writer.write_tensors()
            return places, {path.name: file_digest(path) for path in writer.folder.glob(f"__{self.ranks.rank}_*")}

        def commit(parts: list[Any]) -> UserError | None:
            errors = [part for part in parts if isinstance(part, UserError)]
            return errors[0] if errors else attempt(partial(self._commit, writer, parts, texts, writing))

        with writing:
            if error := reduce_on_main(key, attempt(write_own), commit):
                raise error

    def _commit(self, writer: DeferredWriter, parts: list[_Written], texts: dict[str, str], writing: ExitStack) -> None:
        """Write the index, the JSON files and the manifest, rename the checkpoint into place, and remove old ones."""
        scratch, digests = writer.folder, {file: digest for _, own in parts for file, digest in own.items()}
        require_held(scratch)
        if digests.keys() != {path.name for path in scratch.glob("__*")}:
            raise UserError(f"Not all ranks see {self.folder}. Put run_dir on a file system that they share.")
        writer.write_index([places for places, _ in parts])
        for name, text in texts.items():
            (scratch / name).write_text(text)
        digests |= {name: file_digest(scratch / name) for name in (*texts, ".metadata")}
        (scratch / _MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": digests}, indent=1))
        writing.close()
        for old in self.saved()[: -self.keep]:
            old.rename(scratch)  # so that a partly deleted checkpoint is never mistaken for a complete one
            shutil.rmtree(scratch)

    def _write_error(self, cause: BaseException) -> UserError:
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        return UserError(
            f"A checkpoint could not be written to {self.folder}: {first_line(cause)}. Earlier ones are intact. "
            "Free some disk space, then repeat the command to resume."
        )

    def clear(self) -> None:
        """Remove all checkpoints, and their folder if nothing else is in it."""

        def remove() -> None:
            require_held(self.folder)
            for folder in self.saved():
                shutil.rmtree(folder)
            with suppress(OSError):
                self.folder.rmdir()

        self.ranks.on_main(remove)

    def saved(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        return checkpoint_folders(self.folder)


def checkpoint_bytes(model: nn.Module, *, with_optimizer: bool, optimizer: str = "adamw") -> int:
    """A checkpoint's approximate size: the trainable weights and, `with_optimizer`, both moments of each."""
    weights = _trainable(model).values()
    moments = sum(moment_bytes(optimizer, weight.numel()) for weight in weights) if with_optimizer else 0
    return sum(weight.numel() * weight.element_size() for weight in weights) + moments


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _tensors(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Tensor]:
    """The trainable weights and the optimizer's tensors, without copies. Other values would be pickled."""
    tensors = {}
    for name, weight in _trainable(model).items():
        tensors[f"model.{name}"] = weight.detach()
        state = optimizer.state.get(weight, {}) if optimizer else {}
        tensors |= {f"optimizer.{name}.{key}": value for key, value in state.items() if torch.is_tensor(value)}
    return tensors


def _scalar_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's non-tensor state, such as step counts, for each weight and each parameter group."""
    state = {
        name: {key: value for key, value in optimizer.state.get(weight, {}).items() if not torch.is_tensor(value)}
        for name, weight in _trainable(model).items()
    }
    groups = [
        {key: value for key, value in group.items() if type(value) in (int, float)} for group in optimizer.param_groups
    ]
    return {"state": {name: values for name, values in state.items() if values}, "groups": groups}


def _allocate_state(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> None:
    """Make the optimizer allocate its state for these weights, with a step whose effects the checkpoint overwrites."""
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()


class _PlainDataUnpickler(pickle.Unpickler):
    """Unpickles only the few classes in torch's index of tensors, so that a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        if module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"):
            return Path
        if f"{module}.{name}" not in _INDEX_CLASSES:
            raise UserError(f"A checkpoint's index names {module}.{name}, which is not loaded. Remove that checkpoint.")
        return super().find_class(module, name)


_INDEX_CLASSES = {
    "torch.Size",
    "torch.serialization._get_layout",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    *(f"{dcp_metadata.__name__}.{name}" for name in (*dcp_metadata.__all__, "_MEM_FORMAT_ENCODING")),
}


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp_metadata.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as stream:
            return _PlainDataUnpickler(stream).load()

"""Finds the base model of a saved adapter.

An adapter's files may be published, so they name a base on the hub but never a local path. A record in the run's
folder, next to the adapter, says where a local base is.
"""

import json
import os
from pathlib import Path

import xxhash

from data.errors import UserError
from data.storage import user_path, write_text

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
RECORD, _VERSION = "adapter_base.json", 1
_SAMPLES, _SAMPLE_BYTES = 256, 1024


def record_base(home: Path, path: str) -> None:
    """Record in `home` where the base of its adapter/ and best/adapter/ is, if that is a local folder."""
    if (base := user_path(path).resolve()).is_dir():
        paths = [os.path.relpath(base, home.resolve()), str(base)]  # the run, the base or both may move later
        write_text(home / RECORD, json.dumps({"format_version": _VERSION, "paths": paths, "digest": _digest(base)}))


def find_base(adapter: Path, named: str | None) -> str:
    """The hub id or the folder of an adapter's base. `named` is what the adapter's own settings give."""
    place = adapter.resolve().parent
    home = place.parent if place.name == "best" and not (place / RECORD).exists() else place
    if named:
        stage = home.parent.joinpath(*Path(named).parts[-2:])
        has_moved = Path(named).is_absolute() and not Path(named).exists() and (home.parent / "stages.json").exists()
        return str(stage) if has_moved and stage.is_dir() else named
    remedy = f"Set base_model_name_or_path in {adapter / SETTINGS} to the folder of the model that it was trained on."
    try:
        stored = json.loads((home / RECORD).read_bytes())
        places, digest = [(home / path).resolve() for path in stored["paths"]], stored["digest"]
    except (OSError, ValueError, LookupError, TypeError):
        raise UserError(f"{adapter} names no base model, and no run's {RECORD} is beside it. {remedy}") from None
    if found := next((place for place in places if _digest(place) == digest), None):
        return str(found)
    raise UserError(f"The base model of {adapter} is no longer at {places[-1]}. Restore it there. Or: {remedy}")


def _digest(folder: Path) -> str:
    """A hash of samples from a model's weights, which detects that another model has replaced it."""
    digest = xxhash.xxh3_128()
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for sample in range(_SAMPLES):
                stream.seek(size * sample // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()

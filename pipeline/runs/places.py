"""Where a run's local data and models lay, so that a later job finds and recognises them from any working folder."""

from conf.schema import Config
from data.storage import file_digest, user_path
from pipeline.config.settings import settings
from pipeline.runs.summary import Place

_MODELS = ("model.path", "model.reference")


def place_of(path: str) -> Place | None:
    """None for what is not a local file or folder, such as a hub id."""
    local = user_path(path).resolve()
    return Place(str(local), file_digest(local) if local.is_file() else None) if local.exists() else None


def places_of(config: Config) -> dict[str, Place]:
    """By the key that names each."""
    paths = {
        key: value
        for key, value, item in settings(config)
        if value and (key in _MODELS or (key.startswith("data.sources.") and item.name in ("path", "eval_path")))
    }
    return {key: place for key, path in paths.items() if (place := place_of(path))}

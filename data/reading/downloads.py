"""Finding a hub dataset's earlier download when the hub is out of reach.

`datasets` finds no download of a subset without the hub, and offers its latest whatever the revision. So a
note in its cache says which of its files each request was answered with.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from huggingface_hub import try_to_load_from_cache

from conf.schema import Source
from data.errors import UserError
from data.storage import user_path, write_text

FORMAT_VERSION = 1


class Download(NamedTuple):
    """One split, as the library stored it."""

    fingerprint: str
    files: list[str]  # in Arrow's format


def remember(source: Source, cache_dir: str | None, splits: dict[str, Download]) -> None:
    note = _note(source, cache_dir)
    with suppress(OSError):  # a shared cache may be read-only
        note.parent.mkdir(exist_ok=True)
        write_text(note, json.dumps(splits))


def recall(source: Source, cache_dir: str | None) -> dict[str, Download]:
    """The splits that were last downloaded for this path, subset and revision, if all their files are still there."""
    try:
        splits = {name: Download(*split) for name, split in json.loads(_note(source, cache_dir).read_text()).items()}
    except (OSError, ValueError):
        return {}
    return splits if all(Path(file).exists() for split in splits.values() for file in split.files) else {}


def files_of(dataset: Any) -> list[str]:
    return [entry["filename"] for entry in dataset.cache_files]


def offered_by(builder: Any, source: Source) -> dict[str, Download]:
    """The splits of a download that another program made, unless it may be of another revision."""
    commit = builder.hash
    card = try_to_load_from_cache(str(source.path), "README.md", revision=source.revision, repo_type="dataset")
    wanted = Path(card).parent.name if isinstance(card, str) else source.revision
    if wanted and not commit.startswith(wanted):
        raise UserError(
            f"The hub is out of reach, and the cached copy of {source.path} is commit {commit}, which may not be "
            f"{source.revision or 'main'}. Connect to the network, or set the source's revision to that commit."
        )
    return {str(name): Download(builder.cache_dir, files_of(rows)) for name, rows in builder.as_dataset().items()}


def _note(source: Source, cache_dir: str | None) -> Path:
    import datasets

    request = xxhash.xxh3_128_hexdigest(ascii((source.path, source.subset, source.revision)).encode())
    cache = user_path(cache_dir or datasets.config.HF_DATASETS_CACHE)
    return cache / f"preftune-v{FORMAT_VERSION}" / f"{request}.json"

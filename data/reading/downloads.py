"""Downloading one split of a hub dataset, and finding it again when the hub is out of reach.

`datasets` finds no download of a subset without the hub, and offers its latest whatever the revision. So a
note in its cache says which of its files each request was answered with.
"""

import json
import re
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
    files: list[str]  # in Arrow's format; none if the split was not needed


def commit_in(files: list[str]) -> str | None:
    """The commit that the first of these addresses or cached files names."""
    found = re.findall(r"[@/]([0-9a-f]{40})/", files[0]) if files else []
    return found[-1] if found else None


def hash_addresses(files: list[str]) -> str:
    """A hash of files on the hub, whose addresses hold the commit."""
    return xxhash.xxh3_128_hexdigest(repr(files).encode())


def download(source: Source, cache_dir: str | None, builder: Any, config: str | None, part: str) -> Any:
    """One split as a Dataset. Given a split's name alone, the library would download all the others too."""
    import datasets

    found = {str(name): list(map(str, files)) for name, files in builder.config.data_files.items()}
    dataset = datasets.load_dataset(
        str(source.path),
        name=config,
        data_files={part: builder.config.data_files[part]},
        split=part,
        features=builder.info.features,
        revision=source.revision,
        cache_dir=cache_dir,
        verification_mode="no_checks",  # the card lists the other splits too
    )
    splits = {name: Download(hash_addresses(files), []) for name, files in found.items()}
    for name, earlier in recall(source, cache_dir).items():
        if name in splits and earlier.fingerprint == splits[name].fingerprint:
            splits[name] = earlier
    _remember(source, cache_dir, splits | {part: splits[part]._replace(files=files_of(dataset))})
    return dataset


def _remember(source: Source, cache_dir: str | None, splits: dict[str, Download]) -> None:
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

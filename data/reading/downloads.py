"""Downloads one split of a Hub dataset, and finds the download again when the Hub is unreachable.

Offline, `datasets` cannot find the download of a subset, and returns its latest download whatever the revision. So a
manifest in its cache records the files of each path, subset and revision.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from huggingface_hub import try_to_load_from_cache

from conf.schema import Source
from data.errors import UserError, first_line
from data.reading.folders import abbreviated_list
from data.storage import digest_of, user_path, write_text

FORMAT_VERSION = 1
_LISTED = 60  # the most config names in one message


class Download(NamedTuple):
    """One split, as `datasets` stored it."""

    fingerprint: str
    files: list[str]  # Arrow files; empty if the split was not downloaded


def open_builder(source: Source, location: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The dataset builder for the source's subset, which is a config or a folder, and the option that selected it."""
    import datasets

    choices = [{"data_dir": source.subset}]
    if source.subset and "/" not in source.subset:  # no config's name has a slash
        choices.insert(0, {"name": source.subset})
    errors = []
    for choice in choices:
        try:
            return datasets.load_dataset_builder(location, **choice, **options), choice
        except (ConnectionError, datasets.exceptions.DatasetNotFoundError) as error:
            raise load_error(source, location, error) from error
        except Exception as error:  # `datasets` passes on any error from the network or from its readers
            errors.append(error)
    configs = []
    with suppress(Exception):
        configs = datasets.get_dataset_config_names(location, revision=options["revision"])
    # Offline, `datasets` reports a single config named `default` for any dataset.
    is_missing = isinstance(errors[-1], datasets.data_files.EmptyDatasetError)
    if source.subset and source.subset not in configs and (is_missing or configs not in ([], ["default"])):
        problem = f"has no subset {source.subset}, as a config or as a folder"
    elif not source.subset and len(configs) > 1:
        problem = "has several configs, and no default"
    else:
        raise load_error(source, location, errors[0 if source.subset in configs else -1]) from errors[-1]
    raise UserError(
        f"{source.path} {problem}. "
        + (f"Its configs are: {abbreviated_list(configs, _LISTED)}. " if configs else "")
        + "Name one in the source's subset, which for data.path is data.sources.local.subset."
    ) from errors[-1]


def load_error(source: Source, location: str, error: Exception) -> UserError:
    name, subset = source.path, f" (subset {source.subset})" if source.subset else ""
    if location != name:
        return UserError(
            f"{name}{subset} does not load as a dataset from {location}: {first_line(error)}\nCheck its files."
        )
    return UserError(
        f"{name}{subset} is not a path here, and does not load as a dataset from the hub: {first_line(error)}\n"
        f"Check the name and the network, or put a copy in $PREFTUNE_DATA_ROOT/{name}."
    )


def data_files(builder: Any) -> dict[str, list[str]]:
    """The URLs or paths of each split's files."""
    return {str(name): list(map(str, files)) for name, files in builder.config.data_files.items()}


def commit_in(files: list[str]) -> str | None:
    """The commit hash in the first of these URLs or cache paths."""
    found = re.findall(r"[@/]([0-9a-f]{40})/", files[0]) if files else []
    return found[-1] if found else None


def hash_urls(files: list[str]) -> str:
    """A fingerprint of files on the Hub. Their URLs contain the commit."""
    return xxhash.xxh3_128_hexdigest(repr(files).encode())


def download(source: Source, cache_dir: str | None, builder: Any, config: str | None, part: str) -> Any:
    """Download one split as a Dataset. Given only a split's name, `datasets` would download all other splits too."""
    import datasets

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
    splits = {name: Download(hash_urls(files), []) for name, files in data_files(builder).items()}
    for name, earlier in cached_splits(source, cache_dir).items():
        if name in splits and earlier.fingerprint == splits[name].fingerprint:
            splits[name] = earlier
    splits[part] = splits[part]._replace(files=files_of(dataset))
    manifest = _manifest_path(source, cache_dir)
    with suppress(OSError):  # a shared cache may be read-only
        manifest.parent.mkdir(exist_ok=True)
        write_text(manifest, json.dumps(splits))
    return dataset


def cached_splits(source: Source, cache_dir: str | None) -> dict[str, Download]:
    """The splits that were last downloaded for this path, subset and revision, if all their files are still there."""
    try:
        splits = {
            name: Download(*split) for name, split in json.loads(_manifest_path(source, cache_dir).read_text()).items()
        }
    except (OSError, ValueError):
        return {}
    return splits if all(Path(file).exists() for split in splits.values() for file in split.files) else {}


def files_of(dataset: Any) -> list[str]:
    return [entry["filename"] for entry in dataset.cache_files]


def library_cached_splits(builder: Any, source: Source) -> dict[str, Download]:
    """The splits that another program left in the `datasets` cache. Raises UserError if the revision may differ."""
    commit = builder.hash
    card = try_to_load_from_cache(str(source.path), "README.md", revision=source.revision, repo_type="dataset")
    wanted = Path(card).parent.name if isinstance(card, str) else source.revision
    if wanted and not commit.startswith(wanted):
        raise UserError(
            f"The hub is out of reach, and the cached copy of {source.path} is commit {commit}, which may not be "
            f"{source.revision or 'main'}. Connect to the network, or set the source's revision to that commit."
        )
    return {str(name): Download(builder.cache_dir, files_of(rows)) for name, rows in builder.as_dataset().items()}


def _manifest_path(source: Source, cache_dir: str | None) -> Path:
    import datasets

    key = digest_of((source.path, source.subset, source.revision))
    cache = user_path(cache_dir or datasets.config.HF_DATASETS_CACHE)
    return cache / f"preftune-v{FORMAT_VERSION}" / f"{key}.json"

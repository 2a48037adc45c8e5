"""Opens a source's path: a file, a folder, a glob, a saved dataset, a Hub id or in-memory rows."""

import glob
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from conf import schema
from conf.schema import Source
from data.errors import UserError, excerpt, first_line
from data.hub import is_hub_id
from data.reading import downloads
from data.reading.columnar import batches_of, read_batches
from data.reading.files import file_format, read_file
from data.reading.folders import files_by_split, is_lock_file, warn_of_unexpected_files
from data.reading.in_memory import EVAL_SPLITS, InMemoryRows, is_in_memory
from data.reading.rows import Row
from data.storage import digest_of, file_digest, user_path

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

log = logging.getLogger("preftune")

BUNDLED = "bundled:"


@dataclass(frozen=True)
class DatasetSplit:
    """One split of a source, whose rows can be read any number of times."""

    origin: str
    fingerprint: str  # changes whenever the rows do
    rows: Callable[[], Iterator[Row]]
    dataset: "Dataset | IterableDataset | None" = None  # the same rows, if `datasets` holds them
    files: tuple[Path, ...] = ()  # the data files, if the rows are read from files
    watched: tuple[Path, ...] = ()  # the local files that the fingerprint covers
    stamp: str = ""  # the watched files' metadata, from before the fingerprint was taken
    revision: str | None = None  # the commit of a Hub dataset

    def check_unchanged(self) -> None:
        """Raise UserError if a file was changed or replaced after the fingerprint was taken."""
        if self.watched and _stamp_files(self.watched) != self.stamp:
            raise UserError(
                f"{self.origin} changed while it was being read. Wait until nothing writes to it, and run again."
            )


Splits = dict[str, Callable[[], DatasetSplit]]


def preset(name: str) -> Source:
    """The source that conf/data/<name>.yaml names."""
    from omegaconf import OmegaConf

    written: Any = OmegaConf.load(Path(schema.__file__).parent / "data" / f"{name}.yaml")
    return cast(Source, OmegaConf.to_object(OmegaConf.merge(Source, written.sources[name])))


def open_split(source: Source, split: str, known: Collection[str] = (), cache_dir: str | None = None) -> DatasetSplit:
    """Open one split of a source. A single file has only `source.split`. Hub downloads go to `cache_dir`."""
    return _pick(_find(source, source.split if _is_file(source) else split, known, cache_dir), split, source)


def open_source(source: Source, known: Collection[str] = ()) -> tuple[DatasetSplit, DatasetSplit | None]:
    """A source's training rows, and its evaluation rows if it has any."""
    train, held_out = _open_both(source, known)
    if train.files and not _is_file(source) and not _mirror(str(source.path)):
        path = _local(str(source.path))
        folder = path / (source.subset or "") if path.is_dir() else None
        if folder is None or folder.exists():  # else the subset is a config, which names its files
            warn_of_unexpected_files(train.origin, folder, train.files, held_out.files if held_out else ())
    return train, held_out


def _open_both(source: Source, known: Collection[str]) -> tuple[DatasetSplit, DatasetSplit | None]:
    splits = _find(source, source.split, known)
    train = _pick(splits, source.split, source)
    if source.eval_path is not None:
        other = replace(source, path=source.eval_path)
        splits = _find_held_out(other, other.path == source.path, known)
        names = [name for name in (*EVAL_SPLITS, *splits) if name in splits]
        held_out = _pick(splits, source.eval_split or names[0], other)
        taken = {file.resolve() for file in held_out.files}
        rest = [file for file in train.files if file.resolve() not in taken]
        if 0 < len(rest) < len(train.files):
            train = _from_files(rest, source, known)
        return train, held_out
    # A local copy of a preset's dataset may lack its evaluation split; then prompts are held out.
    is_copy = _mirror(str(source.path)) or _is_file(source)
    if source.eval_split and (source.eval_split in splits or not is_copy):
        return train, _pick(splits, source.eval_split, source)
    names = [name for name in EVAL_SPLITS if name in splits and name != source.split]
    return train, splits[names[0]]() if names else None


def _find_held_out(source: Source, is_same_place: bool, known: Collection[str]) -> Splits:
    """The splits of `eval_path`. Another place does not share the revision, and shares the subset only if it has it."""
    wanted = source.eval_split or "test"
    if is_same_place:
        return _find(source, wanted, known)
    if source.subset:
        with suppress(UserError):
            return _find(replace(source, revision=None), wanted, known)
    return _find(replace(source, revision=None, subset=None), wanted, known)


def _local(name: str) -> Path:
    """Interpret a source's path as a local path."""
    if name.startswith(BUNDLED):
        return Path(__file__).parents[1] / name.removeprefix(BUNDLED)
    try:
        path = user_path(name)
        path.exists()  # raises for a name that the system cannot look up
    except OSError as error:
        reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        raise UserError(f"{excerpt(name, 200)} is not a usable path: {reason}. Check the path.") from error
    return path


def _is_file(source: Source) -> bool:
    return is_in_memory(str(source.path)) or _local(str(source.path)).is_file()


def _pick(splits: Splits, name: str, source: Source) -> DatasetSplit:
    if name not in splits:
        raise UserError(f"{source.path} has no split {name!r}. Choose one of: {', '.join(splits)}.")
    return splits[name]()


def _find(source: Source, wanted: str, known: Collection[str], cache_dir: str | None = None) -> Splits:
    """Map each split's name to a function that opens it. Rows without a split name form the split `wanted`."""
    name = str(source.path)
    if is_in_memory(name):
        rows = InMemoryRows(name)
        return {wanted: partial(DatasetSplit, rows.origin, rows.digest, rows)}
    path = _local(name)
    if path.suffix.lower() == ".py":
        raise UserError(f"{name} is a script, and scripts are never run. Export its rows to a data file.")
    if path.is_file():
        return {wanted: partial(_from_files, [path], source, known)}
    if path.is_dir():
        folder = _local(str(path / (source.subset or "")))
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            return _saved(folder, wanted)
        if not folder.exists() and (path / "README.md").is_file():  # a clone of a Hub dataset, whose card has configs
            return _hub(source, cache_dir, path.absolute())
        by_split = files_by_split(folder, wanted, source.eval_split)
        return {split: partial(_from_files, files, source, known) for split, files in by_split.items()}
    if glob.has_magic(name):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file() and not is_lock_file(match)]:
            return {wanted: partial(_from_files, files, source, known)}
        raise UserError(f"No file matches {name} (looked from {Path.cwd()}). Check the pattern.")
    if file_format(path) or not is_hub_id(name):
        raise UserError(f"{name} does not exist (looked from {Path.cwd()}). Check the path.")
    return _hub(source, cache_dir, _mirror(name))


def _hash_files(files: Collection[Path]) -> str:
    """A hash of the files' names and content, because an edit can preserve a file's size and date."""
    try:
        digests = [(file.name, file_digest(file)) for file in files]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error
    return digest_of(digests)


def _stamp_files(files: Collection[Path]) -> str:
    """A hash of the files' metadata, without reading them. It includes the ctime, which no program can set back."""
    stamps = []
    for file in files:
        with suppress(FileNotFoundError):
            stat = file.stat()
            stamps.append((str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest_of(stamps)


def _from_files(files: list[Path], source: Source, known: Collection[str] = ()) -> DatasetSplit:
    def rows() -> Iterator[Row]:
        for file in files:
            yield from read_file(file, known, source.encoding, source.sheets)

    paths, stamp = tuple(files), _stamp_files(files)
    fingerprint = stamp if source.streaming else _hash_files(files)
    return DatasetSplit(str(source.path), fingerprint, rows, files=paths, watched=paths, stamp=stamp)


def _from_dataset(dataset: "Dataset | IterableDataset", origin: str, fingerprint: str, **fields: Any) -> DatasetSplit:
    def batches() -> Iterator[Any]:
        try:
            yield from batches_of(dataset)
        except Exception as error:  # a stream passes on any error from the network or from a reader
            raise UserError(
                f"{origin} cannot be read to its end: {first_line(error)}. Check its files and the network."
            ) from error

    return DatasetSplit(origin, fingerprint, lambda: read_batches(batches(), origin), dataset, **fields)


def _saved(folder: Path, wanted: str) -> Splits:
    """The splits of a folder that `save_to_disk` wrote."""
    import datasets

    watched = tuple(sorted(folder.rglob("data-*.arrow")))
    stamp = _stamp_files(watched)
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise UserError(f"{folder} is not a complete saved dataset: {first_line(error)}. Save it again.") from error

    def split(name: str, dataset: "Dataset") -> DatasetSplit:
        files = list(map(Path, downloads.files_of(dataset)))
        return _from_dataset(dataset, f"{folder} ({name})", _hash_files(files), watched=watched, stamp=stamp)

    parts = saved if isinstance(saved, dict) else {wanted: saved}
    return {name: partial(split, name, dataset) for name, dataset in parts.items()}


def _mirror(name: str) -> Path | None:
    """The local copy of a Hub dataset under $PREFTUNE_DATA_ROOT, if there is one."""
    root = os.environ.get("PREFTUNE_DATA_ROOT")
    return folder if root and (folder := user_path(root) / name).is_dir() else None


def _hub(source: Source, cache_dir: str | None, mirror: Path | None) -> Splits:
    """The splits of a Hub dataset, from its local copy if there is one."""
    import datasets

    name, location = str(source.path), str(mirror or source.path)
    options = {"revision": None if mirror else source.revision, "cache_dir": cache_dir}

    def split(part: str) -> DatasetSplit:
        paths = [Path(file) for file in found[part]]
        # We read a local copy's files ourselves: `datasets` would convert text, and its cache would miss an edit.
        if mirror and all(file_format(path) for path in paths):
            return _from_files(paths, source)
        key = _stamp_files(paths) if mirror else downloads.hash_urls(found[part])
        try:
            if mirror or source.streaming:
                dataset = datasets.load_dataset(location, split=part, streaming=True, **subset, **options)
            else:
                dataset = downloads.download(source, cache_dir, builder, subset.get("name"), part)
        except Exception as error:
            raise downloads.load_error(source, location, error) from error
        if mirror:
            return _from_dataset(dataset, f"{name} ({part})", key, watched=tuple(paths), stamp=key)
        return _from_dataset(dataset, f"{name} ({part})", key, revision=downloads.commit_in(found[part]))

    earlier = {} if mirror else downloads.cached_splits(source, cache_dir)
    try:
        builder, subset = downloads.open_builder(source, location, options)
    except UserError:
        if not earlier:
            raise
        return _downloaded(name, earlier)
    if builder.config.data_files is None:  # the Hub is unreachable, so `datasets` fell back on its cache
        return _downloaded(name, earlier or downloads.library_cached_splits(builder, source))
    found = downloads.data_files(builder)
    return {part: partial(split, part) for part in found}


def _downloaded(name: str, splits: dict[str, downloads.Download]) -> Splits:
    """The splits of an earlier download."""
    import datasets

    def split(part: str) -> DatasetSplit:
        if not (files := splits[part].files):
            raise UserError(
                f"The hub is out of reach, and {name} ({part}) was never downloaded. Connect to the network."
            )
        dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
        return _from_dataset(dataset, f"{name} ({part})", splits[part].fingerprint, revision=downloads.commit_in(files))

    log.warning(f"{name} cannot be reached on the hub, so its earlier download is read.")
    return {part: partial(split, part) for part in splits}

"""Finds an image's file by its hash, so that examples hold only hashes and pixels are read as they are needed.

An image that is a file stays where it is, and the cache lists its paths. One that came as bytes is written to the
cache, or to the run folder if a tool returned it, since nothing could make that one again.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from data import pictures
from data.errors import Drop, UserError
from data.images import MARK
from data.storage import make_folder

FOLDER, IMAGES = "images-v1", "images"  # in the cache, and in a run folder
MISSING = "missing image"
_SUFFIXES = (".png", ".jpeg", ".webp", ".gif", ".image")
_in_use: list[tuple[Path, Path]] = []  # the cache's folder, and the one for what the job itself makes


@contextmanager
def images_of(cache_dir: Path, run: Path | None = None) -> Iterator[None]:
    """Let the block store images in this cache, and read those of the cache and of a run folder."""
    cache = cache_dir.absolute() / FOLDER
    _in_use.append((cache, run.absolute() / IMAGES if run else cache))
    try:
        yield
    finally:
        _in_use.pop()


def cache_folder() -> Path:
    return _in_use[-1][0]


def add_bytes(content: bytes, *, to_run: bool = False) -> str:
    """Store a file's content, and return its hash."""
    _write(content, _in_use[-1][to_run])
    return xxhash.xxh3_128_hexdigest(content)


def add_file(path: Path) -> str:
    digest = xxhash.xxh3_128_hexdigest(path.read_bytes())
    link(digest, path)
    return digest


def link(digest: str, path: Path) -> None:
    """Note that a file has this hash. Each copy is listed, as any of them may be deleted."""
    listing = _listing(cache_folder(), digest)
    if (path := path.absolute()) not in _listed(listing):
        make_folder(listing.parent, "cache_dir")
        with listing.open("a", encoding="ascii") as stream:
            stream.write(f"\n{json.dumps(str(path))}")


def is_stored(digest: str) -> bool:
    return any(file.exists() for file in _copies(cache_folder(), digest))


def find(digest: str) -> tuple[Path, bytes]:
    """A file that has this hash now, and its content. Raises Drop if there is none."""
    folders = dict.fromkeys(folder for both in reversed(_in_use) for folder in both)
    listed = [path for folder in folders for path in _listed(_listing(folder, digest))]
    for file in (*(file for folder in folders for file in _copies(folder, digest)), *listed):
        with suppress(OSError):
            if xxhash.xxh3_128_hexdigest(content := file.read_bytes()) == digest:
                return file, content
    raise Drop(MISSING) from FileNotFoundError(f"{listed[-1] if listed else digest} has changed or is gone")


def picture_of(digest: str) -> pictures.Picture:
    """An image that has been read before."""
    try:
        return pictures.decode(find(digest)[1])
    except Drop as reason:
        raise UserError(
            f"An image of the data cannot be read again: {reason.__cause__}. Restore it, and repeat the command."
        ) from None


def opened(cell: Any) -> Any:
    """A stored cell as the user's code gets it: an image that came as bytes is a PIL image."""
    if isinstance(cell, list):
        return list(map(opened, cell))
    if isinstance(cell, str) and (mark := MARK.fullmatch(cell)):
        with suppress(Drop):
            return pictures.decode(find(mark[1])[1])
    return cell


def exported(digest: str, run: Path) -> str:
    """Copy an image into a run folder, and return its path from there."""
    return _write(find(digest)[1], run / IMAGES).relative_to(run).as_posix()


def _write(content: bytes, folder: Path) -> Path:
    digest, suffix = xxhash.xxh3_128_hexdigest(content), f".{pictures.format_of(content)}"
    file = folder / digest[:2] / (digest + (suffix if suffix in _SUFFIXES else _SUFFIXES[-1]))
    if not (file.exists() and file.stat().st_size == len(content)):
        make_folder(file.parent, "cache_dir")
        file.touch()
        with file.open("r+b") as stream:  # not truncated, since another rank may be reading the same content
            stream.write(content)
    return file


def _copies(folder: Path, digest: str) -> list[Path]:
    return [folder / digest[:2] / (digest + suffix) for suffix in _SUFFIXES]


def _listing(folder: Path, digest: str) -> Path:
    return folder / digest[:2] / f"{digest}.paths"


def _listed(listing: Path) -> list[Path]:
    paths = []
    for line in listing.read_bytes().splitlines() if listing.exists() else ():
        with suppress(ValueError, TypeError):  # a killed writer may have left half a line
            paths.append(Path(json.loads(line)))
    return paths

"""Atomic file writes, so that neither a reader nor a crash leaves or sees half a file, and file hashes."""

import errno
import hashlib
import math
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from data.errors import UserError, excerpt
from data.locks import lost_folder, require_held

# Windows has its own words for a full disk, and none for EDQUOT.
_DISK_FULL = {*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "not enough space on"} - {"Unknown error"}
_OWNER_ONLY = 0o600
_SCRATCH = re.compile(r"\.(.+\.[0-9a-f]{32}\.part|(model|adapter)\.part|saving)")


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path with ~ expanded as a shell does. Path.expanduser raises if ~NAME is not a user."""
    if not isinstance(text, str | os.PathLike):
        raise UserError(f"{excerpt(text)} is not a path. Give a str or a Path.")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def make_folder(path: Path, setting: str) -> Path:
    """Create a folder and return it. If that fails, the error tells the user to change `setting`."""
    require_held(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Set {setting} to a writable folder.") from error
    return path


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which replaces `path` if the block succeeds.

    A writer that holds a lock may name `scratch`, so that the leftovers of a killed writer are cleared.
    """
    require_held(path)
    default_scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    scratch = scratch or default_scratch
    _remove(scratch)
    try:
        yield scratch
        require_held(path)
        for file in filter(Path.is_file, (scratch, *scratch.rglob("*"))):
            _follow_umask(file)
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        require_held(path)  # again, because a model may take minutes to reach the disk
        if scratch.is_dir():  # a folder cannot be renamed onto one that holds files
            _remove(path)
        _replace(scratch, path)
    finally:
        if scratch is default_scratch or not lost_folder(path):
            _remove(scratch)


def _replace(scratch: Path, path: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has one of the files open."""
    for seconds in (0.05, 0.2, 1, 4):
        with suppress(PermissionError):
            scratch.replace(path)
            return
        time.sleep(seconds)
    scratch.replace(path)


def remove_scratch(folder: Path) -> None:
    """Remove the scratch files that killed writers left in a folder. The caller must hold the folder's lock."""
    require_held(folder)
    for path in folder.glob(".*"):
        if _SCRATCH.fullmatch(path.name):
            _remove(path)


def checkpoint_folders(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+(-round-\d+)?", path.name)]
    return sorted(found, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))


def write_text(path: Path, text: str) -> None:
    """Replace a text file atomically. It gets the same bytes on any system, as callers count on its size."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def finite(value: Any, *, omit: bool = False) -> Any:
    """Replace NaN and infinities, which JSON lacks, by None at any depth. With `omit`, dicts drop those keys."""
    if isinstance(value, dict):
        return {name: finite(part, omit=omit) for name, part in value.items() if not (omit and _is_not_finite(part))}
    if isinstance(value, list | tuple):
        return [finite(part, omit=omit) for part in value]
    return None if _is_not_finite(value) else value


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def digest_of(value: object) -> str:
    """A hash of a value's repr."""
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed for lack of space. Libraries written in Rust or C++ say so only in their message."""
    return any(words in str(error) for words in _DISK_FULL)


def is_write_failure(error: BaseException) -> bool:
    """Whether the file system refused a write. safetensors and tokenizers raise no OSError for that."""
    return isinstance(error, OSError) or "I/O error" in str(error) or "(os error " in str(error)


def _follow_umask(file: Path) -> None:
    """Give a file that a library created as a private temporary file the permissions of any other new file."""
    if stat.S_IMODE(file.stat().st_mode) == _OWNER_ONLY:
        umask = os.umask(0o077)  # the umask can only be read by setting it
        os.umask(umask)
        with suppress(PermissionError):  # some network file systems do not allow chmod
            file.chmod(0o666 & ~umask)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)

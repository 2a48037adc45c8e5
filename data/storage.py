"""Writing files so that neither a reader nor a crash meets half of one, and hashing them."""

import errno
import hashlib
import math
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from data.errors import UserError, excerpt
from data.locks import lost_folder, require_held

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_OWNER_ONLY = 0o600
_SCRATCH = re.compile(r"\.(.+\.[0-9a-f]{32}\.part|(model|adapter)\.part|saving)")


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as typed, with ~ as a shell reads it. pathlib's own fails where ~NAME is no user."""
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
    """Yield a scratch path for a file or a folder, which replaces `path` if the block ends well.

    A writer that holds a lock may name `scratch`, so that it clears what a killed one left there.
    """
    require_held(path)
    own = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    scratch = scratch or own
    _remove(scratch)
    try:
        yield scratch
        require_held(path)
        for file in filter(Path.is_file, (scratch, *scratch.rglob("*"))):
            _follow_umask(file)
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        require_held(path)  # again, as a model may take minutes to reach the disk
        if scratch.is_dir():  # a folder cannot be renamed onto one that holds files
            _remove(path)
        scratch.replace(path)
    finally:
        if scratch is own or not lost_folder(path):
            _remove(scratch)


def remove_scratch(folder: Path) -> None:
    """Remove what killed writers have left in a folder. Only the holder of its lock may."""
    require_held(folder)
    for path in folder.glob(".*"):
        if _SCRATCH.fullmatch(path.name):
            _remove(path)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def finite(value: Any, *, omit: bool = False) -> Any:
    """A tree with None for NaN and the infinities, which JSON lacks. With `omit`, a dict loses those keys instead."""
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
    """Whether a write failed for lack of room. Libraries written in Rust or C++ say so only in their message."""
    return any(words in str(error) for words in _NO_ROOM)


def is_write_failure(error: BaseException) -> bool:
    """Whether the file system refused a write. safetensors and tokenizers raise no OSError for that."""
    return isinstance(error, OSError) or "I/O error" in str(error) or "(os error " in str(error)


def _follow_umask(file: Path) -> None:
    """Give a file that began as a library's private temporary file the mode of any other new file."""
    if stat.S_IMODE(file.stat().st_mode) == _OWNER_ONLY:
        umask = os.umask(0o077)  # it can only be read by setting it
        os.umask(umask)
        with suppress(PermissionError):  # some network file systems fix the mode
            file.chmod(0o666 & ~umask)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)

"""Lock files, for waiting on another process and for keeping other jobs out of a folder."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from data.errors import UserError

log = logging.getLogger("preftune")

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLost(UserError):
    """The folder that a job locked was removed or moved, and its path may now belong to another job."""


# For each lock file that this process holds: its resolved folder, its stat and its lock. An open file keeps its inode.
_held: dict[Path, tuple[Path, os.stat_result, BaseFileLock]] = {}


@contextmanager
def hold_lock(lock: Path) -> Iterator[None]:
    """Hold a lock file, and with it its folder. Raises Timeout if another process holds the lock.

    If the folder is removed or moved, the block raises FolderLost in place of any error that the loss caused.
    """
    lock = lock.absolute()
    with FileLock(lock, timeout=0) as held:
        _held[lock] = lock.parent.resolve(), lock.stat(), held
        try:
            yield
        except Exception:
            require_held(lock)
            raise
        else:
            require_held(lock)
        finally:
            _held.pop(lock, None)


def stop_watching(lock: Path) -> None:
    """Give up a folder that its holder is about to remove. Windows would not delete the lock file while it is open."""
    require_held(lock)
    _held.pop(lock.absolute())[2].release()


def lost_folder(path: Path) -> Path | None:
    """The locked folder around this path, if that folder has been removed or moved."""
    path = path.absolute()
    for lock, (real_folder, stat, _) in list(_held.items()):
        if path.is_relative_to(lock.parent) or path.is_relative_to(real_folder):
            try:
                is_lost = not os.path.samestat(stat, lock.stat())
            except OSError as error:
                is_lost = error.errno in _GONE
            if is_lost:
                return lock.parent
    return None


def require_held(path: Path) -> None:
    """Raise FolderLost if the path is in a locked folder that has been removed or moved."""
    if folder := lost_folder(path):
        raise FolderLost(
            f"{folder} was removed or moved while this run was using it, so the run ends and writes nothing more. "
            "If it was moved, repeat the command with its new place as run_dir."
        ) from None


@contextmanager
def exclusive(path: Path, work: str) -> Iterator[None]:
    """Hold a lock file for the block. If another process holds it, log that the process is doing `work`, and wait."""
    lock = FileLock(path)
    try:
        acquired = lock.acquire(blocking=False)
    except Timeout:
        log.warning(f"Waiting for another process, which is {work} and holds {path}.")
        acquired = lock.acquire()
    with acquired:
        yield

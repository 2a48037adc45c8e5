"""Lock files: waiting for another process, and keeping a folder to one job."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from data.errors import UserError

log = logging.getLogger("preftune")

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLost(UserError):
    """The folder that a job holds was removed or moved, and what is there now may be another job's."""


# For each lock file that this process holds: its folder without symlinks, and its stat. No other file can get its inode
# while it is open.
_held: dict[Path, tuple[Path, os.stat_result]] = {}


@contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Hold a lock file, and with it its folder. Raises Timeout if another process does.

    If the folder is lost, the block ends in FolderLost, whichever error the loss has caused in it.
    """
    lock = lock.absolute()
    with FileLock(lock, timeout=0):
        _held[lock] = lock.parent.resolve(), lock.stat()
        try:
            yield
        except Exception:
            require_held(lock)
            raise
        else:
            require_held(lock)
        finally:
            _held.pop(lock, None)


def let_go(lock: Path) -> None:
    """Stop watching a folder that its holder is about to remove."""
    require_held(lock)
    del _held[lock.absolute()]


def lost_folder(path: Path) -> Path | None:
    """The folder around this path that the process has locked and lost, if there is one."""
    path = path.absolute()
    for lock, (real_folder, stat) in list(_held.items()):
        if path.is_relative_to(lock.parent) or path.is_relative_to(real_folder):
            try:
                is_lost = not os.path.samestat(stat, lock.stat())
            except OSError as error:
                is_lost = error.errno in _GONE
            if is_lost:
                return lock.parent
    return None


def require_held(path: Path) -> None:
    """Refuse to write to a path in a folder that the process has locked and lost."""
    if folder := lost_folder(path):
        raise FolderLost(
            f"{folder} was removed or moved while this run was using it, so the run ends and writes nothing more. "
            "If it was moved, repeat the command with its new place as run_dir."
        ) from None


@contextmanager
def exclusive(path: Path, work: str) -> Iterator[None]:
    """Hold a lock file for the block. If another process has it, say that it is doing `work`, and wait."""
    lock = FileLock(path)
    try:
        acquired = lock.acquire(blocking=False)
    except Timeout:
        log.warning(f"Waiting for another process, which is {work} and holds {path}.")
        acquired = lock.acquire()
    with acquired:
        yield

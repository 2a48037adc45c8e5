"""Lock files: waiting for another process, and keeping a folder to one job."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from data.errors import UserError

log = logging.getLogger("preftune")

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLost(UserError):
    """The folder that a job holds was removed or moved, and what is there now may be another job's."""


@dataclass
class _Hold:
    lock: Path  # absolute
    real_folder: Path  # without links
    file: os.stat_result  # of the lock file. While it is open, no other file gets its inode.

    def covers(self, path: Path) -> bool:
        return path.is_relative_to(self.lock.parent) or path.is_relative_to(self.real_folder)

    def is_lost(self) -> bool:
        try:
            return not os.path.samestat(self.file, self.lock.stat())
        except OSError as error:
            return error.errno in _GONE


_holds: dict[Path, _Hold] = {}  # of this process, by their lock files


@contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Hold a lock file, and with it its folder. Raises Timeout if another process does.

    If the folder is lost, the block ends in FolderLost, whichever error the loss has caused in it.
    """
    lock = lock.absolute()
    with FileLock(lock, timeout=0):
        _holds[lock] = _Hold(lock, lock.parent.resolve(), lock.stat())
        try:
            yield
        except Exception:
            require_held(lock)
            raise
        else:
            require_held(lock)
        finally:
            _holds.pop(lock, None)


def let_go(lock: Path) -> None:
    """Stop watching a folder that its holder is about to remove."""
    require_held(lock)
    del _holds[lock.absolute()]


def lost_folder(path: Path) -> Path | None:
    """The folder around this path that the process has locked and lost, if there is one."""
    lost = (hold for hold in list(_holds.values()) if hold.covers(path.absolute()) and hold.is_lost())
    return next((hold.lock.parent for hold in lost), None)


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
        lock.acquire(blocking=False)
    except Timeout:
        log.warning(f"Waiting for another process, which is {work} and holds {path}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()

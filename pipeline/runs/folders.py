"""Where results go: a run's folder and its lock, and the folders of a sweep's jobs."""

import re
import shlex
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from filelock import Timeout

from data.errors import UserError
from data.locks import hold_lock, stop_watching
from data.storage import make_folder, write_text
from pipeline.process.console import is_main_rank
from pipeline.runs import migrate
from pipeline.runs.stored import LOCK

if TYPE_CHECKING:
    from trainers.distributed.ranks import Ranks

_JOB, _MAX_NAME = ".job", 120
_NETWORK_DELAY_SECONDS = 65  # NFS may cache a failed lookup for a minute


def new_folder(label: str) -> Path:
    """A path under outputs/ for a new run. A random suffix separates two launches in the same second."""
    return Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}_{uuid.uuid4().hex[:6]}"


def resume_hint(run_dir: Path | str) -> str:
    return f"To resume, repeat the command with {shlex.quote(f'run_dir={run_dir}')}"


def lock_folder(folder: Path, held: ExitStack) -> None:
    """Create a folder, and lock it against other runs until `held` closes."""
    make_folder(folder, "run_dir")
    try:
        held.enter_context(hold_lock(folder / LOCK))
    except Timeout:
        raise UserError(f"Another run is using {folder}. Wait for it, or choose another run_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another run_dir.") from None


def remove_folder(folder: Path) -> None:
    """Remove a folder that this job has locked."""
    stop_watching(folder / LOCK)
    shutil.rmtree(folder)


def require_shared(folder: Path, ranks: "Ranks") -> None:
    """Refuse a folder that some rank cannot see, because that rank would consider the checkpoints damaged."""
    deadline = time.monotonic() + _NETWORK_DELAY_SECONDS
    while not (folder / LOCK).exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    if not all(is_visible := ranks.gather((folder / LOCK).exists())):
        raise UserError(f"Rank {is_visible.index(False)} does not see {folder}. Put run_dir on a shared file system.")


def job_path(root: Path, overrides: Sequence[str], swept: Sequence[str]) -> Path:
    """A job's folder, named by its swept overrides. It holds a hash of all of them, by which a later sweep finds it.

    If another job has that name, as after a change of a key that is not swept, the name gains the hash.
    """
    text = ",".join(sorted(overrides))
    digest = xxhash.xxh32_hexdigest(text.encode(errors="replace"))
    marked = (path.parent for path in root.glob(f"*/{_JOB}") if path.read_text() == digest)
    if found := next(marked, None) or migrate.job_folder(root, text, digest):
        return found
    safe = _safe(name := ",".join(sorted(swept)) or "default")
    folder = root / name
    if safe != name or len(name) > _MAX_NAME or _is_taken(folder, digest):
        folder = root / f"{safe[: _MAX_NAME - 10]}-{digest}"
    if is_main_rank():
        write_text(make_folder(folder, "run_dir") / _JOB, digest)
    return folder


def _is_taken(folder: Path, digest: str) -> bool:
    """Rank 0 may be marking the folder for this job right now."""
    if (folder / _JOB).exists():
        return (folder / _JOB).read_text() != digest
    return any(not path.name.startswith(".") for path in folder.glob("*"))


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)

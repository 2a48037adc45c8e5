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
from data.storage import make_folder
from pipeline.runs.stored import LOCK

if TYPE_CHECKING:
    from trainers.distributed.ranks import Ranks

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
    """A job's folder. If its name ends in a hash, it is found by the hash alone, whichever keys were swept."""
    name = job_name(overrides, swept)
    if name == ",".join(sorted(overrides)) or not overrides:
        return root / name
    return next(root.glob(f"*-{name.rpartition('-')[2]}"), root / name)


def job_name(overrides: Sequence[str], swept: Sequence[str] = ()) -> str:
    """A job's overrides, in any order, as one safe folder name. A truncated name begins with the swept ones."""
    text = ",".join(sorted(overrides))
    safe = _safe(text)
    if safe == text and len(text) <= 120:
        return text or "default"
    # Short overrides come first, because they are more likely than paths to tell jobs apart.
    ordered = ",".join(sorted(sorted(overrides), key=lambda item: (item not in swept, len(item))))
    return f"{_safe(ordered)[:110]}-{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)

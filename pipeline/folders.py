"""Where results go: a run's folder, a sweep's root and a job's name."""

import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import xxhash

from data.errors import UserError, first_line


def new_folder(label: str) -> Path:
    """Two launches in one second get two folders."""
    return Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}_{uuid.uuid4().hex[:6]}"


def job_name(overrides: Sequence[str]) -> str:
    """A job's overrides as one safe folder name, the same in any order and in every rerun."""
    text = ",".join(sorted(overrides))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)
    if safe == text and len(text) <= 120:
        return text or "default"
    # The short overrides are likelier to tell jobs apart than paths are.
    short_first = ",".join(sorted(safe.split(","), key=len))
    return f"{short_first[:110]}-{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `folder` if the block ends well."""
    scratch = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        # Only a run that was killed between saving this and recording its end has one already.
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)
    except Exception as error:
        if not isinstance(error, OSError) and "I/O error" not in str(error):  # safetensors has its own class
            raise
        raise UserError(
            f"{folder} could not be written: {first_line(error)}. Free some disk space and repeat the command."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

"""Opens the caches and saved models of earlier releases. `pipeline/runs/migrate.py` opens their run folders."""

import os
import re
from pathlib import Path
from typing import Any

from data.storage import user_path

# Version 1 took only the language model of some multimodal classes, froze no tower, and left LoRA's targets to peft.
# Versions 1 and 2 left stacked experts unquantized, and rounded an adapter's embeddings and head to its base's type.
# A run resumes with the version that it started with, because its checkpoints belong to that version's weights.
BUILD_VERSION = 3


def is_intact_token_table(stats: dict[str, Any], table: Path) -> bool:
    """The first release stored the table's size in its statistics, and no checksum. This takes the size out."""
    return stats.pop("bytes", None) == table.stat().st_size


def shared_rows_folder() -> Path:
    """Rows given in Python were kept here, and not in their run's folder."""
    return user_path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "preftune" / "rows-v1"


def cached_verdict(stored: dict[str, Any]) -> Any:
    """A judge's aborted answers were cached too, so a final "1" may be the start of a 10. That gives None."""
    is_doubtful = "whole" not in stored and re.search(r"(?<![\d./])1\Z", stored["said"])
    return None if is_doubtful else stored["verdict"]


def is_our_adapter(folder: Path) -> bool:
    """A reward model's adapter did not record that preftune trained it, except as a tag in its card."""
    card = folder / "README.md"
    return card.exists() and b"\n- preftune\n" in card.read_bytes()

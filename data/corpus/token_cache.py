"""The token cache. An entry is an Arrow table of examples, and a JSON file with its statistics and a checksum."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from data import migrate
from data.corpus.stats import SplitStats
from data.storage import file_digest, write_text

FOLDER = "tokens-v1"
_DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged entry raises


def entry_with_digest(digest: str, cache_dir: Path) -> tuple[Path, SplitStats] | None:
    """Find an intact cache entry whose examples have this digest, whichever release wrote it."""
    for file in sorted((cache_dir / FOLDER).glob("*.json")):
        table = file.with_suffix(".arrow")
        with suppress(*_DAMAGED):
            stored = json.loads(file.read_text())
            if stored["digest"] != digest:
                continue
            if stats := stored_stats(table):
                return table, stats
            if migrate.is_intact_token_table(stored, table):
                return table, SplitStats.from_stored(stored)
    return None


@cache
def code_fingerprint() -> str:
    """A hash of the data layer's source code, so that a code change invalidates the cache."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def stored_stats(table: Path) -> SplitStats | None:
    """The statistics stored beside a table, or None if either file is missing or damaged."""
    try:
        stored = json.loads(table.with_suffix(".json").read_text())
        if stored.pop("checksum") != _checksum(table, stored):
            return None
    except _DAMAGED:
        return None
    return SplitStats.from_stored(stored)


def store_stats(table: Path, stats: SplitStats) -> None:
    write_text(table.with_suffix(".json"), json.dumps(vars(stats) | {"checksum": _checksum(table, vars(stats))}))


def _checksum(table: Path, stats: dict[str, Any]) -> str:
    """A hash of a cache entry's table and statistics."""
    return xxhash.xxh3_128_hexdigest((file_digest(table) + json.dumps(stats)).encode())

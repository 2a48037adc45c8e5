"""preftune for Python callers."""

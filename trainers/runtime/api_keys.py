"""Reads an API key from the environment, and redacts it from text that is shown or stored."""

import os
import re

from data.errors import UserError

_FRAGMENT_LENGTH = 8  # a word that contains this many consecutive characters of the key is redacted


def read_key(variable: str) -> str:
    """The key in an environment variable, or an empty string if the variable is not set."""
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):  # httpx would quote an invalid key in its error
        raise UserError(f"{variable} holds a space or a character that no key has. Set it to the key alone.")
    return key


def redact_key(text: str, key: str) -> str:
    """Replace every word that contains the key, or a fragment of it, with `[key]`."""
    if not key:
        return text
    fragments = {key[at : at + _FRAGMENT_LENGTH] for at in range(max(1, len(key) - _FRAGMENT_LENGTH + 1))}
    return re.sub(r"\S+", lambda word: "[key]" if any(part in word[0] for part in fragments) else word[0], text)

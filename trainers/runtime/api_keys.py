"""A server's key: reading it from the environment, and keeping it out of what is shown or stored."""

import os
import re

from data.errors import UserError

_PIECE = 8  # characters of the key that are enough to hide a word


def read_key(variable: str) -> str:
    """The key in an environment variable, which is empty if there is none."""
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):  # the HTTP library would quote it in its error
        raise UserError(f"{variable} holds a space or a character that no key has. Set it to the key alone.")
    return key


def without_key(text: str, key: str) -> str:
    """The text, less every word that holds the key or a piece of it."""
    if not key:
        return text
    pieces = {key[at : at + _PIECE] for at in range(max(1, len(key) - _PIECE + 1))}
    return re.sub(r"\S+", lambda word: "[key]" if any(piece in word[0] for piece in pieces) else word[0], text)

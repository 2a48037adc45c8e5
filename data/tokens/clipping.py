"""Removes text that truncation is certain to cut, so that it need not be tokenized."""

from data.images import MARK
from data.tokens.chat import Piece
from data.tokens.tokenizer import Tokenizer, tokenize

_MARGIN = 64  # extra tokens, because the tokens near a cut may differ from those of the whole text
_CHARS_PER_TOKEN = 8  # a first guess, which is doubled until it is enough


class Clipper:
    """Shortens a long text to ends of over `max_length` tokens, so truncation gives the same result as on all of it."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self.tokenizer, self.tokens = tokenizer, max_length + _MARGIN
        self.long = 4 * _CHARS_PER_TOKEN * self.tokens  # a shorter text is cheaper to tokenize than to clip
        self.removed = 0  # the characters removed so far

    def middle(self, text: str) -> tuple[int, int]:
        """The start and the end of the character range that no truncation can keep."""
        if len(text) <= self.long or MARK.search(text):
            return 0, 0
        start, end = self._reach(text), len(text) - self._reach(text, from_end=True)
        self.removed += max(0, end - start)
        return (start, end) if start < end else (0, 0)

    def both_ends(self, text: str) -> str:
        start, end = self.middle(text)
        return text[:start] + text[end:]

    def start(self, text: str) -> str:
        return "".join(kept for kept, _ in self.first_pieces([(text, True)]))

    def first_pieces(self, pieces: list[Piece]) -> list[Piece]:
        if sum(len(text) for text, _ in pieces) <= self.long or any(MARK.search(text) for text, _ in pieces):
            return pieces
        room, kept = self._reach("".join(text for text, _ in pieces)), []
        for text, trained in pieces:
            if room > 0:
                kept.append((text[:room], trained))
            room -= len(text)
        self.removed -= room
        return kept

    def _reach(self, text: str, from_end: bool = False) -> int:
        """How many characters at one end of a text hold enough tokens."""
        size = _CHARS_PER_TOKEN * self.tokens
        while size < len(text):
            (ids,) = tokenize(self.tokenizer, [text[-size:] if from_end else text[:size]])
            if len(ids) > self.tokens:
                return size
            size *= 2
        return len(text)

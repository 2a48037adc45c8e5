"""Compares two answers as text, as plain numbers, or as the letters of a multiple-choice question."""

import re
from decimal import Decimal

from trainers.rewards.answers import Answer
from trainers.rewards.quantities import CURRENCY, NUMBER, UNIT, first_sentence, has_words

# The text's last number, unless it is part of a fraction, a power or a LaTeX command, or the second of two guesses.
_LAST_NUMBER = re.compile(rf"(?<![\w./{{^])(?<!\d,)(?<!\d or )({NUMBER})(?![/}}^])\D*$")
_QUANTITY = re.compile(rf"(?:.*[=≈:] ?)?(?:{CURRENCY})?\+?({NUMBER}){UNIT}")
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,3}|`)(?=[^\s*_])([^*_`]+)\1(?![\w(*])")  # Markdown, but not 2*3*4
_LATEX_NOISE = re.compile(r"\\?\$|\\[()\[\]!]|\\(?:left|right|(?:display|text)style)(?![a-z])|\\(?=[% ])")
_LATEX_SPACE = re.compile(r"\\[,;:]|\\q?quad\b|~")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?\(?([A-J])(?:$|[).:,]| [-–—(]| (?:because|since|as|is correct)\b)(.*)")
_OTHER_CHOICE = re.compile(r"\b[A-J]\)|(?:\b(?:or|and)|^,?) \(?[A-J](?:$|[.,]| or| and)|\b[B-J]\. .* [C-J]\. ")


def is_exact(given: Answer, wanted: Answer) -> bool:
    """Whether two answers agree. Numbers are compared by value. In a prose answer, the last number counts."""
    if not re.fullmatch(NUMBER, number := _plain(wanted.text)):
        return is_same_text(given, wanted)
    text = _plain(given.text)
    found = _QUANTITY.fullmatch(text) if given.marker else None
    if not found and (not given.marker or has_words(text)):
        found = _LAST_NUMBER.search(text)
    return found is not None and Decimal(found[1].replace(",", "")) == Decimal(number.replace(",", ""))


def is_same_text(given: Answer, wanted: Answer) -> bool:
    """Whether two answers differ only in case, spacing and markup, or name the same choice."""
    text, expected = _plain(given.text), _plain(wanted.text)
    if (letter := re.fullmatch(r"\(?([A-Ja-j])\)?", expected)) and (choice := _CHOICE.match(text)):
        return choice[1] == letter[1].upper() and not _OTHER_CHOICE.search(choice[2])
    spellings = [text, _plain(first_sentence(given.text))] if given.marker else [text]
    return _key(expected) in map(_key, spellings)


def _plain(text: str) -> str:
    """A text without markup, quotes around it, or a final full stop."""
    text = _LATEX_SPACE.sub(" ", re.sub(r"(?<=\d)\\,(?=\d{3})", "", text))
    text = _STYLE.sub(r"\1", _STYLE.sub(r"\1", re.sub(r"\^\{?\\circ\}?", "°", text)))
    text = _LATEX_NOISE.sub("", re.sub(r"\\[dt]frac", r"\\frac", text)).replace("{,}", ",").replace("−", "-")
    text = _EMPHASIS.sub(r"\2", " ".join(text.split())).removesuffix(".")
    text = re.sub(r"^([^*]+)\*\*$", r"\1", text)  # the end of a line that is bold from its label on
    return re.sub(r"""^["'“‘]([^"“”]+)["'”’]$""", r"\1", text).removesuffix(".")


def _key(text: str) -> str:
    """A case-folded text, with spaces only between words."""
    return re.sub(r"(?<!\w) | (?!\w)", "", re.sub(r"^\((\w)\)$", r"\1", text.casefold()))

"""Finds numbers in prose: whether a text is a bare value, and which number in a sentence is its answer."""

import re

NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
CURRENCY = r"(?:[€£¥₹₩₽]|Rs\.?|USD|EUR|INR) ?"
AMOUNT = rf"[*_]*\\?\$?{NUMBER}\$?[*_]*"
_OPERATORS = r"(?:or|and|to|over|times|plus|minus|divided|squared|cubed|sqrt|pi|log|ln|sin|cos|tan)\b"
_WORD = rf"(?!{_OPERATORS})[^\W\d_]{{2,}}"
UNIT = rf"(?: ?[%°€£¥₹¢℃℉])?(?: ?(?:{_WORD}|[gmshL]|(?<=[ °])[ltACFJKNVW])\b(?:/\w+|\^\d)?){{0,2}}"

_QUANTITY = re.compile(rf"(?:{CURRENCY})?{AMOUNT}{UNIT}[*_]*")
_SENTENCE_END = re.compile(r"(?<!\bRs)\.\s+|(?<=!)\s+(?=[A-Z])|\n\s*(?=[A-Z][a-z]* )|,? (?:because|since) ")
_TERM = re.compile(rf"(?<![\w^.]){NUMBER}(?: ?[-+*/×÷^=:] ?\$?{NUMBER})*")  # a number, or a calculation
_ASIDE = re.compile(
    r"(?<=[\w%$*]) \((?!or\b)[^()]*\)(?=[.!*]*$|,? [a-zA-Z]{2})"
    r"|(?:;| [-–—])(?= (?!or\b)(?:\S+ )?[a-zA-Z]{3}).*|,? not \$?\d.*|, \S+ (?:more|less|fewer)\b.*"
)
# A number that says when or where, as in "in 2 days". A price after "for" may well be the answer.
_CIRCUMSTANCE = re.compile(
    r"(?i)(?:\b(?:in|after|for|per|on|with|from|every|within|during|across|among)|(?<=[a-z] )over)"
    rf" (?:the |all )?{NUMBER}\b(?![.,]\d| (?:dollars|cents|euros|pounds))"
)
_RESULT = re.compile(
    r"(?:=|\b(?:is|are|was|were|ha(?:s|ve)|(?:make|equal|give|leave|get|total|cost|earn|need)s?|total of|so),?)"
    rf" ?({AMOUNT})%?(?: {_WORD}| a\b)*[.!*]*$"
)


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


def first_sentence(text: str) -> str:
    return sentences(text)[0]


def has_words(text: str) -> bool:
    """Whether a text has a word outside LaTeX's commands and braces."""
    return bool(re.search(r"[^\W\d_]{3}", re.sub(r"\\[a-zA-Z]+|\{[^{}]*\}|sqrt", " ", text)))


def is_value(text: str) -> bool:
    return not has_words(text) or bool(_QUANTITY.fullmatch(text.rstrip(".! ")))


def stated_number(sentence: str) -> str:
    """A marked answer without the numbers that only explain it. It is empty if several could be the answer."""
    text = " ".join(re.sub(r"\\text\w*\{([^{}]*)\}", r" \1 ", sentence).split())
    if re.search(r"\\[a-zA-Z]", text) or len(_TERM.findall(text)) < 2:
        return re.sub(rf"^{CURRENCY}(?=\d)", "", sentence)
    text = _ASIDE.sub("", text)
    if not re.search(r"\b(?!pi\b|sqrt)[a-zA-Z]{2}", text):
        return text
    if len(terms := set(_TERM.findall(_CIRCUMSTANCE.sub("", text)))) == 1:
        return terms.pop()
    return result[1] if (result := _RESULT.search(text)) else ""

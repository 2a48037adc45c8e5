"""The final answer of a reply, and the reward for giving a row's answer. `exact` and `math` differ in how they compare.

The answer is in the last \\boxed{...}, <answer> or ####, else after "Answer:", and else it is the whole text.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from data.errors import UserError, excerpt
from data.layouts.values import as_structure
from trainers.rewards.reasoning import Reasoning
from trainers.rewards.terms import Reply, Skipped

BOX, TAG, HASHES, LABEL = "\\boxed", "<answer>", "####", "Answer:"
NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
_OPERATORS = r"(?:or|and|to|over|times|plus|minus|divided|squared|cubed|sqrt|pi|log|ln|sin|cos|tan)\b"
_WORD = rf"(?!{_OPERATORS})[^\W\d_]{{2,}}"
UNIT = rf"(?: ?[%°€£])?(?: ?(?:{_WORD}|[gmsh])\b(?:/\w+|\^\d)?){{0,2}}"

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(\w+))")
_TAG = re.compile(r"<((?:final_)?answer|solution)>|<\|begin_of_box\|>", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:(?:final_)?answer|solution)>|<\|end_of_box\|>", re.IGNORECASE)
_HASHES = re.compile(r"#{4,}(?!#)\s*((?:(?! ?###).)*)")
# What follows the marks of a Markdown heading: a line of words, perhaps numbered, with more text below it.
_HEADING = re.compile(r"^ *#{4,}[ *_]*(?:\d+[.):] [*_]*)?[^\W\d_]{2}.*\n\s*\S", re.MULTILINE)
_LABEL = re.compile(
    r"(?:(?<![^\W_])answer[*_]*(?: is\b[*_]*:?| ?:)|^[#*_ ]*(?:final )?answer[*_ ]*$)(?:[*_]+(?=\s))?\s*(?=(\S.*))",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\.\s+|(?<=!)\s+(?=[A-Z])|\n\s*(?=[A-Z][a-z]* )|,? (?:because|since) ")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_AMOUNT = rf"[*_]*\\?\$?{NUMBER}\$?[*_]*"
_LEADING_NUMBER = re.compile(rf"{_AMOUNT}(?=%?[,;]? (?:\(|[-–—] {_WORD}|(?![^=]*=)(?:{_WORD}|I\b)).*\d)")
_QUANTITY = re.compile(rf"{_AMOUNT}{UNIT}[*_]*")


class Answer(NamedTuple):
    text: str
    mark: str = ""  # by which it was found; none for a whole text


def final_answer(text: str, like: str) -> Answer:
    """The answer that a text gives. `like` is the expected one, whose kind tells an answer from a heading or a step."""
    in_words = has_words(like) or not re.search(r"[\d\\]", like)
    marked = [*_boxes(text), *_tags(text), *_hashes(text, in_words)]
    part, mark = max(marked)[1] if marked else Answer(_END_TAG.sub("", _CONTROL_TOKEN.sub("", text)))
    if mark == BOX:
        return Answer(part, mark)
    labelled = _LABEL.findall(part)
    if labelled and (in_words or _is_value(first_sentence(labelled[-1]))):
        part, mark = labelled[-1], mark or LABEL
    elif not mark and in_words and (headings := _HASHES.findall(part)):
        part, mark = headings[-1], HASHES
    if mark and not in_words:
        if _is_value(sentence := first_sentence(part.strip())):
            part = sentence
        if mark == HASHES and re.fullmatch(_AMOUNT, like) and (leading := _LEADING_NUMBER.match(part)):
            part = leading[0]
    part = " ".join(part.split()) if mark else part.strip()
    return Answer(part if "!" in like else re.sub(r"(?<!!)!+(?=[*_]*$)", "", part), mark)


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def has_words(text: str) -> bool:
    """Whether a text has a word outside LaTeX's commands and braces."""
    return bool(re.search(r"[^\W\d_]{3}", re.sub(r"\\[a-zA-Z]+|\{[^{}]*\}|sqrt", " ", text)))


def _is_value(text: str) -> bool:
    return not has_words(text) or bool(_QUANTITY.fullmatch(text.rstrip(".! ")))


def _boxes(text: str) -> Iterator[tuple[int, Answer]]:
    ends, opened = {}, []
    for brace in re.finditer(r"\\.|[{}]", text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            ends[opened.pop()] = brace.start()
    for box in _BOX.finditer(text):
        if inside := box[1] or text[box.end() : ends.get(box.end(), 0)].strip():
            yield box.start(), Answer(inside, BOX)


def _tags(text: str) -> Iterator[tuple[int, Answer]]:
    for tag in _TAG.finditer(text):
        if inside := _END_TAG.split(text[tag.end() :], maxsplit=1)[0].strip():
            yield tag.start(), Answer(inside, TAG)


def _hashes(text: str, in_words: bool) -> Iterator[tuple[int, Answer]]:
    for found in _HASHES.finditer(text):
        line = _END_TAG.sub("", found[1]).strip()
        is_heading = _HEADING.match(text, text.rfind("\n", 0, found.start()) + 1)
        if line and not is_heading and (in_words or re.search(r"\d", line) or not has_words(line)):
            yield found.start(), Answer(line, HASHES)


class KnownAnswer:
    """1 for a finished reply that gives an answer from the row's `column` after its reasoning, else 0."""

    def __init__(self, column: str, is_equal: Callable[[Answer, Answer], bool], reasoning: Reasoning) -> None:
        self.column, self.is_equal, self.reasoning = column, is_equal, reasoning

    def __call__(self, replies: Sequence[Reply]) -> list[float | Skipped]:
        return [self._grade(reply) for reply in replies]

    def _grade(self, reply: Reply) -> float | Skipped:
        if not (listed := list(self._listed(_cell(reply, self.column)))):
            return Skipped("the row has no answer")
        if not reply.finished or not (said := self.reasoning.after(reply.text)):
            return 0.0
        solutions = (self.reasoning.after(answer) or answer for answer in listed)
        wanted = (final_answer(solution, solution) for solution in solutions)
        return float(any(self.is_equal(final_answer(said, answer.text), answer) for answer in wanted))

    def _listed(self, cell: Any) -> Iterator[str]:
        """The right answers in a cell. A text that lists only numbers, as [0, 1], is one answer: an interval."""
        if isinstance(cell, str) and isinstance(items := as_structure(cell), list):
            is_list = any(isinstance(item, str) for item in items) or len(items) == 1
            cell = items if is_list else cell
        for answer in cell if isinstance(cell, list) else [cell]:
            if isinstance(answer, dict):
                raise UserError(
                    f"its column {self.column!r} holds the object {excerpt(answer)}. "
                    f"Set the term's column to the field with the answer, as {self.column}.FIELD."
                )
            # A float is written out, as 1e-05 would be read as a product with e.
            text = f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)
            if answer is not None and answer == answer and text.strip():
                yield text


def _cell(reply: Reply, column: str) -> Any:
    """The row's value in a column. Dots reach into an object or a list, also one that is written as JSON."""
    value, path = reply.columns, column
    while path and value is not None:
        value = as_structure(value)
        fields = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
        names = list(fields) if isinstance(fields, dict) else []
        if not (steps := [name for name in names if f"{path}.".startswith(f"{name}.")]):
            raise UserError(
                f"the row of {excerpt(reply.record.prompt)} has no {path!r}, only {excerpt(names, 200)}. "
                "Give every row its answer, or set the term's column."
            )
        step = max(steps, key=len)
        value, path = fields[step], path[len(step) + 1 :]
    return value

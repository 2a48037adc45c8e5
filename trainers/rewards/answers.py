"""Extracts a completion's final answer, and rewards a correct one. `exact` and `math` differ only in the comparison.

The answer is in the last \\boxed{...}, <answer> or ####. Failing that, it follows "Answer:", or it is the whole text.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from data.episodes import Episode
from data.errors import UserError, excerpt
from data.layouts.values import as_structure
from data.tokens.completion_text import Reasoning
from trainers.rewards.quantities import AMOUNT, CURRENCY, first_sentence, has_words, is_value, sentences, stated_number
from trainers.rewards.terms import Skipped

BOX, TAG, HASHES, LABEL = "\\boxed", "<answer>", "####", "Answer:"

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(\w+))")
_TAG = re.compile(r"<((?:final_)?answer|solution)>|<\|begin_of_box\|>", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:(?:final_)?answer|solution)>|<\|end_of_box\|>", re.IGNORECASE)
_HASHES = re.compile(r"#{4,}(?!#)\s*((?:(?! ?###).)*)")
# A Markdown heading: a line of words, perhaps after a symbol or a section's number, and the text below it.
_HEADING = re.compile(
    r" *#{4,}(?:[^\w\\$(\[{\n-]|_)*(?:(?:\(\d+\)|\d+[.):]|\d\ufe0f?\u20e3|\d+(?:\.\d+)+\.?(?= [*_]*[A-Z])) [*_]*)?"
    rf"(?!{CURRENCY}\d)[^\W\d_]{{2}}.*(?P<below>\n\s*\S)?"
)
_LABEL = re.compile(
    r"(?:(?<![^\W_])answer[*_]*(?: is\b[*_]*:| ?:|(?P<prose> is\b))|^[#*_ ]*(?:final )?answer[*_ ]*$)"
    r"(?:[*_]+(?=\s))?\s*(?=\S)",
    re.IGNORECASE | re.MULTILINE,
)
_DISPLAY = re.compile(r"\\\[(.+?)\\\]|\$\$(.+?)\$\$|```\w*\n(.+?)```|(\\begin\{(?:equation|align).+)\\end", re.DOTALL)
_ALIGNED = re.compile(r"\\(?:begin|end)\{(?:equation|align|gather)[a-z]*\*?\}")
# An "answer is" that comments on an answer without giving one. A retraction does not count as a remark.
_REMARK = re.compile(
    r"(?:(?i:\b(?:this|that|hope \w+) answer is )(?=[a-z]{2})(?!not\b|wrong|incorrect|actually)"
    r"|(?i:answer is )(?:\w+ly )?(?:correct|right|helpful|useful|clear|consistent|found|\w+ed (?:on|by|from|in))\b)"
)
_TENTATIVE = re.compile(r"(?i)\b(?:at first|initially|so far|suppose|assum\w+)\b[^.\n]*\Z")
_REVISION = re.compile(r"(?i:\b(?:wait|oops|correction|actually)[,:.!])|\A\W*(?:But|However)\b.{0,200}?(?:=|\b[Ss]o\b)")
_LIST = re.compile(r"[*_]*1[.)][*_]* .*\n\s*[*_]*2[.)]", re.DOTALL)
_CALCULATION = re.compile(r"\d[^=\d]{0,20}(?:[-+*/×÷x]|\\times|\\div|\\cdot)[^=]{1,80}=")
_CHECK = re.compile(r"(?i)\b(?:check|verif)")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


class Answer(NamedTuple):
    text: str
    marker: str = ""  # the marker that the answer was found by; empty for a whole text


def final_answer(text: str, expected: str) -> Answer:
    """The answer in a text. The kind of the `expected` answer helps to tell an answer from a heading or a step."""
    in_words = has_words(expected) or not re.search(r"[\d\\]", expected)
    is_number = bool(re.fullmatch(AMOUNT, expected))
    marked = [*_boxes(text), *_tags(text)]
    marked += _hashes(text, in_words, is_marked=bool(marked))
    part, marker = max(marked)[1] if marked else Answer(_END_TAG.sub("", _CONTROL_TOKEN.sub("", text)))
    if marker == BOX:
        return Answer(stated_number(part) if is_number and "\\text" in part else part, marker)
    if labelled := _labelled(part, in_words, is_number):
        part, marker = labelled.text, marker or labelled.marker
    elif not marker and in_words and (headings := _HASHES.findall(part)):
        part, marker = headings[-1], HASHES
    if marker and not in_words:
        first, *others = sentences(part.strip())
        if is_value(first) and not _LIST.match(part) and (not is_number or re.search(r"\d", first)):
            part = first
        elif is_number and (counted := [each for each in (first, *others) if re.search(r"\d", each)]):
            part = counted[0 if marker == HASHES else -1]
        part = stated_number(part) if is_number else part
    part = " ".join(part.split()) if marker else part.strip()
    return Answer(part if "!" in expected else re.sub(r"(?<!!)!+(?=[*_]*$)", "", part), marker)


def _labelled(text: str, in_words: bool, is_number: bool) -> Answer | None:
    """What the last label states. If it starts a calculation or a first try, return the later text with no marker."""
    labels, remarks = list(_LABEL.finditer(text)), list(_REMARK.finditer(text))
    stating = [label for label in labels if not any(r.start() <= label.start() < r.end() for r in remarks)]
    if not labels:
        return None
    label = (stating or labels)[-1]
    statement, later = _statement(rest := text[label.end() :], in_words)
    if in_words:
        return Answer(statement, LABEL)
    working = _CHECK.split(later)[0]
    if continues := bool(re.search(r"\d", working)):
        is_tentative = _TENTATIVE.search(text[: label.start()][-80:]) or _REVISION.search(working)
        is_step = _CALCULATION.search(statement) and ("=" in working or "\n" in label[0])
        if is_tentative or is_step or _LIST.match(rest):
            return Answer(later)
    has_number = re.match(AMOUNT, statement) if label["prose"] else not continues and re.search(r"\d", statement)
    return Answer(statement, LABEL) if is_value(statement) or (is_number and has_number) else None


def _statement(text: str, in_words: bool) -> tuple[str, str]:
    """The display block, line or sentence with which a text begins, and what follows that."""
    if display := _DISPLAY.match(text):
        block = next(filter(None, display.groups()))
        if _ALIGNED.search(block):  # a derivation, which ends in its result
            block = re.split(r"\\\\|&\s*=", _ALIGNED.sub("", block).strip().removesuffix("\\\\"))[-1]
        return block.strip(), text[display.end() :]
    line = text.partition("\n")[0]
    statement = line if in_words else first_sentence(line)
    return statement, text[len(statement) :]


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
    last_end = max((end.end() for end in _END_TAG.finditer(text)), default=len(text))
    for tag in _TAG.finditer(text, 0, last_end):  # an unclosed tag after a closed one is only a mention
        if inside := _END_TAG.split(text[tag.end() :], maxsplit=1)[0].strip():
            yield tag.start(), Answer(inside, TAG)


def _hashes(text: str, in_words: bool, *, is_marked: bool) -> Iterator[tuple[int, Answer]]:
    for found in _HASHES.finditer(text):
        line = _END_TAG.sub("", found[1]).strip()
        heading = _HEADING.match(text, text.rfind("\n", 0, found.start()) + 1)
        is_heading = heading and (heading["below"] or (is_marked and not in_words and not _LABEL.search(line)))
        if line and not is_heading and (in_words or re.search(r"\d", line) or not has_words(line)):
            yield found.start(), Answer(line, HASHES)


class KnownAnswer:
    """1 for a finished completion whose answer, after its reasoning, is one of those in the row's `column`; else 0."""

    def __init__(self, column: str, is_equal: Callable[[Answer, Answer], bool], reasoning: Reasoning) -> None:
        self.column, self.is_equal, self.reasoning = column, is_equal, reasoning

    def __call__(self, episodes: Sequence[Episode]) -> list[float | Skipped]:
        return [self._grade(episode) for episode in episodes]

    def _grade(self, episode: Episode) -> float | Skipped:
        if not (answers := list(self._answers_in(_cell(episode, self.column)))):
            return Skipped("the row has no answer")
        if not episode.finished or not (text := self.reasoning.after(episode.text)):
            return 0.0
        solutions = (self.reasoning.after(answer) or answer for answer in answers)
        expected = (final_answer(solution, solution) for solution in solutions)
        pairs = ((final_answer(text, answer.text), answer) for answer in expected)
        return float(any(given.text and self.is_equal(given, answer) for given, answer in pairs))

    def _answers_in(self, cell: Any) -> Iterator[str]:
        """A cell's correct answers. A list in a string counts as its items and as a whole; [0, 1] only as a whole."""
        if isinstance(cell, str) and isinstance(items := as_structure(cell), list):
            is_list = any(isinstance(item, str) for item in items) or len(items) == 1
            if is_list:
                answers = list(self._answers_in(items))
                cell = [*answers, cell] if answers else []
        for answer in cell if isinstance(cell, list) else [cell]:
            if isinstance(answer, dict):
                raise UserError(
                    f"its column {self.column!r} holds the object {excerpt(answer)}. "
                    f"Set the term's column to the field with the answer, as {self.column}.FIELD."
                )
            # Floats are written in full, since 1e-05 would be read as a product with e.
            text = f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)
            if answer is not None and answer == answer and text.strip():
                yield text


def _cell(episode: Episode, column: str) -> Any:
    """The row's value in a column. A dotted name indexes into an object or a list, even one stored as JSON text."""
    value, path = episode.row.columns, column
    while path and value is not None:
        value = as_structure(value)
        fields = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
        names = list(fields) if isinstance(fields, dict) else []
        if not (steps := [name for name in names if f"{path}.".startswith(f"{name}.")]):
            raise UserError(
                f"the row of {excerpt(episode.row.record.prompt)} has no {path!r}, only {excerpt(names, 200)}. "
                "Give every row its answer, or set the term's column."
            )
        step = max(steps, key=len)
        value, path = fields[step], path[len(step) + 1 :]
    return value

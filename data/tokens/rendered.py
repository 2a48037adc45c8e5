"""Recognises prompts that a dataset has already put through a chat template, which must not be applied twice."""

import re
from functools import cached_property
from os.path import commonprefix

from data.tokens.template import ANSWER, MARKER, QUESTION, Template

_MARKER = f"(?:{MARKER.pattern})"
_TWO_MARKERS = re.compile(rf"\s*(?:<s>|<bos>)?\s*{_MARKER}.*?{_MARKER}", re.DOTALL)
# Any model's assistant header at the end of a text, perhaps followed by an opening reasoning tag.
_LAST_HEADER = re.compile(
    rf"(?:\[/INST\]|<[|｜](?i:assistant)[|｜]>|{_MARKER}(?:assistant|model){_MARKER}?)(?:\s*\Z|(?:\n.*){{0,3}}<think>\s*\Z)"
)
_LAST_HEADING = re.compile(r"\n### (?:Response|Assistant):\s*\Z")  # Alpaca's format has no markers
_OPEN_REASONING = re.compile(r"\s*<think>.*", re.DOTALL)


class RenderedPrompts:
    """`control` matches the tokenizer's control tokens."""

    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        self.template, self.control = template, control

    def is_own(self, text: str) -> bool:
        """Whether a text contains this template's assistant header, and starts or ends as the template's prompts do."""
        start, header = self._frame
        if not header or header not in text:
            return False
        before, _, after = text.lstrip().rpartition(header)
        if self.control.match(text.lstrip()) or (start and text.lstrip().startswith(start)):
            return True
        return bool(self.control.search(before)) and (not after.strip() or after.rstrip().endswith("<think>"))

    def is_turn(self, text: str) -> bool:
        """Whether a user turn is a rendered prompt, of this template or of another one up to its assistant header."""
        if self.is_own(text):
            return True
        first = MARKER.search(text)
        opens_a_line = first and text[: first.start()].rpartition("\n")[2].strip() in ("", "<s>", "<bos>")
        return bool(first and opens_a_line and _LAST_HEADER.search(text, first.end()))

    def is_any(self, text: str) -> bool:
        """Like `is_turn`, but for plain text, which needs less evidence because it was not given as a turn."""
        is_marked = _TWO_MARKERS.match(text) and not text.rstrip().endswith("?")
        return bool(is_marked or _LAST_HEADING.search(text)) or self.is_turn(text)

    def with_bos(self, text: str) -> str:
        """Add the BOS that the template writes, which datasets often leave to the tokenizer."""
        bos = self.template.tokenizer.bos_token
        # SmolLM2's BOS opens every turn.
        is_written = bos and self.template.sample.startswith(bos) and bos not in self._frame[1]
        return bos + text.removeprefix(bos) if is_written else text

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The first word of the template's prompts, and its text between a question and any completion."""
        question = QUESTION[0]["content"]
        before, _, prompted = self.template.probe([], generation=True).rpartition(question)
        answered = self.template.sample.rpartition(question)[2].partition(ANSWER)[0]
        header = _OPEN_REASONING.sub("", commonprefix([prompted, answered]))
        return "".join(before.split()[:1]), header.strip()

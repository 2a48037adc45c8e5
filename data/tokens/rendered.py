"""Prompts that a dataset has already put through a chat template, and that must not get a second."""

import re
from functools import cached_property
from os.path import commonprefix

from data.tokens.template import ANSWER, MARKER, QUESTION, Template

_MARKER = f"(?:{MARKER.pattern})"
_TWO_MARKERS = re.compile(rf"\s*(?:<s>|<bos>)?\s*{_MARKER}.*?{_MARKER}", re.DOTALL)
# Any model's header for a reply, which ends the text but for the start of a thought.
_LAST_HEADER = re.compile(
    rf"(?:\[/INST\]|<[|｜](?i:assistant)[|｜]>|{_MARKER}(?:assistant|model){_MARKER}?)(?:\s*\Z|(?:\n.*){{0,3}}<think>\s*\Z)"
)
_LAST_HEADING = re.compile(r"\n### (?:Response|Assistant):\s*\Z")  # Alpaca's format has no markers
_OPEN_REASONING = re.compile(r"\s*<think>.*", re.DOTALL)


class RenderedPrompts:
    """Tells them from questions. `control` matches the tokenizer's control tokens."""

    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        self.template, self.control = template, control

    def is_own(self, text: str) -> bool:
        """Whether a text holds this template's header for a reply, and starts or ends as its prompts do."""
        start, header = self._frame
        if not header or header not in text:
            return False
        before, _, after = text.lstrip().rpartition(header)
        if self.control.match(text.lstrip()) or (start and text.lstrip().startswith(start)):
            return True
        return bool(self.control.search(before)) and (not after.strip() or after.rstrip().endswith("<think>"))

    def is_turn(self, text: str) -> bool:
        """Whether a user's turn is a whole prompt: in this template's markers, or in others up to a reply's header."""
        if self.is_own(text):
            return True
        first = MARKER.search(text)
        opens_a_line = first and text[: first.start()].rpartition("\n")[2].strip() in ("", "<s>", "<bos>")
        return bool(first and opens_a_line and _LAST_HEADER.search(text, first.end()))

    def is_any(self, text: str) -> bool:
        """The same of plain text, which needs fewer signs, as nothing says that it is a turn."""
        is_marked = _TWO_MARKERS.match(text) and not text.rstrip().endswith("?")
        return bool(is_marked or _LAST_HEADING.search(text)) or self.is_turn(text)

    def with_bos(self, text: str) -> str:
        """A prompt with the BOS that the template writes, which datasets often leave to the tokenizer."""
        bos = self.template.tokenizer.bos_token
        is_written = bos and self.template.sample.startswith(bos) and bos not in self._frame[1]  # SmolLM2's opens turns
        return bos + text.removeprefix(bos) if is_written else text

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The first word of a prompt, and what the template writes between a question and any reply."""
        question = QUESTION[0]["content"]
        before, _, prompted = self.template.probe([], generation=True).rpartition(question)
        answered = self.template.sample.rpartition(question)[2].partition(ANSWER)[0]
        header = _OPEN_REASONING.sub("", commonprefix([prompted, answered]))
        return "".join(before.split()[:1]), header.strip()

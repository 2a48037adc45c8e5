"""Prompts that a dataset has already put through a chat template, and that must not get a second."""

import re
from functools import cached_property
from os.path import commonprefix

from data.tokens.template import ANSWER, MARKER, QUESTION, Template

# Any model's markers: one that opens the text and a later one. Alpaca's format has none, but ends in a fixed heading.
_ANY_TEMPLATE = re.compile(
    rf"\A\s*(?:<s>|<bos>)?\s*(?:{MARKER.pattern}).*?(?:{MARKER.pattern})|\n### (?:Response|Assistant):\s*\Z", re.DOTALL
)
_OPEN_REASONING = re.compile(r"\s*<think>.*", re.DOTALL)


class RenderedPrompts:
    """Tells them from questions. `control` matches the tokenizer's control tokens."""

    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        self.template, self.control = template, control

    def is_own(self, text: str) -> bool:
        """Whether a text starts as this template's prompts do, and holds its header for a reply."""
        start, header = self._frame
        text = text.lstrip()
        return bool(header) and header in text and bool(self.control.match(text) or (start and text.startswith(start)))

    def is_any(self, text: str) -> bool:
        return self.is_own(text) or bool(_ANY_TEMPLATE.search(text))

    def with_bos(self, text: str) -> str:
        """A prompt with the BOS that the template writes, which datasets often leave to the tokenizer."""
        bos = self.template.tokenizer.bos_token
        return bos + text.removeprefix(bos) if bos and self.template.sample.startswith(bos) else text

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The first word of a prompt, and what the template writes between a question and any reply."""
        question = QUESTION[0]["content"]
        before, _, prompted = self.template.probe([], generation=True).rpartition(question)
        answered = self.template.sample.rpartition(question)[2].partition(ANSWER)[0]
        header = _OPEN_REASONING.sub("", commonprefix([prompted, answered]))
        return "".join(before.split()[:1]), header.strip()

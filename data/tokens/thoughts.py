"""Thoughts: where a template puts one, found by rendering, and a turn's thought moved to that place."""

import re
from functools import cached_property
from typing import NamedTuple

from data.layouts.turns import THOUGHT_KEYS, join_distinct, thought_of, turn, without_thought
from data.records import Message
from data.tokens.extensions import Extension
from data.tokens.template import ANSWER, CALL, QUESTION, TOOLS, Options, Template

TAG = r"(?:<[^\s<>]+>|\[[^\s\[\]]+\])"
THOUGHT = "SENTINELxTHOUGHT"
_OPENS = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")
_CLOSES = re.compile(r"(?:</[\w:]*(?:think|thought|reason)\w*>|<\w+\|>)\s*$")
_NEAR = 200  # characters at the end of a prompt, among which its last tag is


class Marks(NamedTuple):
    """The text before a thought, and the text between it and the answer."""

    opening: str
    closing: str

    def around(self, thought: str) -> str:
        return self.opening + thought + self.closing

    def split(self, text: str) -> tuple[str, str]:
        """The start of a text up to the end of its thought, marks included, and the answer after that."""
        _, mark, answer = text.rpartition(self.closing.strip())
        return (text[: len(text) - len(answer.lstrip())], answer.lstrip()) if mark else ("", text)

    def inside(self, written: str) -> str:
        """The thought alone."""
        return written.strip().removeprefix(self.opening.strip()).removesuffix(self.closing.strip()).strip()


THINK = Marks("<think>\n", "\n</think>\n\n")  # how a thought is written inside a reply
_WRITTEN = turn("assistant", THINK.around(THOUGHT) + ANSWER)


def _starts_with_thought(content: str) -> bool:
    """Whether a text starts with a thought: one with both tags, or with only its end, on a line of its own."""
    head, mark, answer = content.partition("</think>")
    is_unopened = head.endswith("\n") and answer.startswith("\n") and "<think>" not in head
    return bool(mark) and (is_unopened or head.lstrip().startswith("<think>"))


def has_thought(message: Message) -> bool:
    """Whether a turn holds a thought that is not empty, under a key or at the start of its text."""
    content = message["content"]
    return bool(thought_of(message) or (_starts_with_thought(content) and THINK.inside(THINK.split(content)[0])))


def is_unfinished(message: Message) -> bool:
    """Whether a turn is a written thought that never ends, as a reply is that ran out of tokens."""
    content = message["content"]
    is_open = content.lstrip().startswith("<think>") and "</think>" not in content
    return is_open and "tool_calls" not in message and not thought_of(message)


def _untagged(thought: str) -> str:
    """A thought from under a key, without the tags that the template will put around it."""
    return THINK.inside(thought) if thought.lstrip().startswith("<think>") else thought


def _marks_in(text: str) -> Marks | None:
    before, _, after = text.partition(THOUGHT)
    opening, closing = re.search(rf"{TAG}\w*\s*$", before[-_NEAR:]), re.match(rf"\s*{TAG}\s*", after)
    return Marks(opening[0], closing[0]) if opening and closing else None


class Thoughts:
    """How a template writes thoughts, under some options."""

    def __init__(self, template: Template, options: Options | None = None) -> None:
        self.template, self.options = template, options

    def placed(self, message: Message) -> Message:
        """The turn with its thought once, where the template looks for it."""
        content = message["content"]
        if message["role"] != "assistant" or (len(message) == 2 and "<" not in content and "[" not in content):
            return message
        thought = join_distinct(_untagged(message[key]) for key in THOUGHT_KEYS if key in message)
        if thought and content.partition("</think>")[0].strip() == thought.strip() and "</think>" in content:
            content = content.partition("</think>")[2].lstrip()  # the same thought, as sampled after an open one
        inner, answer, is_foreign = self._written_thought(content)
        if is_foreign or (thought and answer != content and thought.strip() != inner):
            thought, content = join_distinct([thought, inner]), answer
        elif inner:
            thought = ""
        if thought and content and "tool_calls" in message and self._refuses_both:
            thought, content = "", join_distinct([thought, content])
        keys = dict.fromkeys(self._shown[:1] if self._shown else THOUGHT_KEYS, thought) if thought else {}
        return without_thought(message) | {"content": content} | keys

    def opened_by(self, prompt: str, lead: str = "") -> Marks | None:
        """The marks of the thought that a generation prompt leaves open. `lead` is what a finished turn lacks of it."""
        end, own = prompt[-_NEAR:], self._marks
        if own and end.rstrip().endswith(own.opening.strip()):
            return own
        tag = _OPENS.search(end) or re.search(r"<(\w+)>\s*$", lead)
        return Marks(f"<{tag[1]}>\n", f"\n</{tag[1]}>\n\n") if tag else None

    def closed_by(self, prompt: str) -> bool:
        """Whether a generation prompt ends with a finished thought, after which the model writes none."""
        end, own = prompt[-_NEAR:], self._marks
        return bool(_CLOSES.search(end) or (own and end.rstrip().endswith(own.closing.strip())))

    def split(self, content: str) -> tuple[str, str]:
        """A turn's written thought with its marks, and its answer. A tag that the template never reads is text."""
        if self._marks is None or "</think>" in self._marks.closing:
            return THINK.split(content)
        if not _starts_with_thought(content):
            return "", content
        answer = content.partition("</think>")[2].lstrip()
        return content[: len(content) - len(answer)], answer

    def without_empty(self, text: str) -> str:
        """A finished turn without the empty thought, or the end of one, that the template starts it with."""
        opening, closing = (re.escape(mark.strip()) for mark in self._marks or THINK)
        return re.sub(rf"^\s*(?:{opening})?\s*{closing}\s*", "", text)

    @cached_property
    def are_stripped(self) -> bool:
        """Whether the template cuts a written thought from every turn, which shows that its model writes them."""
        return ANSWER in self._as_written and THOUGHT not in self._as_written

    @property
    def are_off(self) -> bool:
        return self.closed_by(self._prompt)

    @cached_property
    def extension(self) -> Extension:
        """What the template needs to write a turn's thought after its generation prompt. Empty if nothing will do."""
        if self._with_answer or self.are_off:
            return Extension()
        opened = _OPENS.search(self._prompt[-_NEAR:])
        marks = Marks(opened[0], f"\n</{opened[1]}>\n\n") if opened else self._marks or THINK
        extension = Extension(
            marks=(marks.opening, marks.closing), last_only=bool(opened or self._marks or self.are_stripped)
        )
        extended = Template(self.template.tokenizer, today=self.template.today, extension=extension)
        text = extended.probe([turn("assistant", ANSWER) | {THOUGHT_KEYS[0]: THOUGHT}], None, self.options)
        return extension if THOUGHT in text and text.startswith(self._prompt) else Extension()

    def _written_thought(self, content: str) -> tuple[str, str, bool]:
        """The thought with which a text starts, the rest, and whether the template would misread it there."""
        for marks in filter(None, (THINK, self._marks)):
            head, mark, answer = content.partition(marks.closing.strip())
            is_opened = (
                _starts_with_thought(content) if marks is THINK else head.lstrip().startswith(marks.opening.strip())
            )
            # The generation prompt may hold the opening mark, and then replies lack it.
            if mark and (is_opened or self._prompt.rstrip().endswith(marks.opening.strip())):
                return marks.inside(head), answer.lstrip(), self._misreads(marks)
        return "", content, False

    def _misreads(self, marks: Marks) -> bool:
        """Whether a thought in these marks, left in the text, would be doubled, cut or shown as the answer."""
        if marks.closing.strip() != "</think>":
            return self._with_answer is not None
        has_other_marks = self._with_answer is not None and "</think>" not in self._with_answer[1]
        return has_other_marks or self._as_written.count("</think>") > 1

    def _render(self, message: Message) -> str:
        """The turn as the template writes it after a question."""
        text = self.template.probe([message], TOOLS if "tool_calls" in message else None, self.options)
        return text.rpartition(QUESTION[0]["content"])[2]

    def _first_shown(self, message: Message) -> tuple[str, str] | None:
        """The first key under which the template shows this turn's thought, and that rendering."""
        shown = ((key, self._render(message | {key: THOUGHT})) for key in THOUGHT_KEYS)
        return next(((key, text) for key, text in shown if THOUGHT in text), None)

    @cached_property
    def _with_answer(self) -> tuple[str, str] | None:
        return self._first_shown(turn("assistant", ANSWER))

    @cached_property
    def _shown(self) -> tuple[str, str] | None:
        return self._with_answer or self._first_shown(CALL)

    @cached_property
    def _marks(self) -> Marks | None:
        """The template's own marks. If those are `<think>`, they are spaced as it leaves a written thought."""
        own = _marks_in(self._shown[1]) if self._shown else None
        if own and "</think>" in own.closing and self._as_written.count("</think>") == 1:
            return _marks_in(self._as_written) or own
        return own

    @cached_property
    def _as_written(self) -> str:
        return self._render(_WRITTEN)

    @cached_property
    def _prompt(self) -> str:
        return self.template.probe([], None, self.options, generation=True)

    @cached_property
    def _refuses_both(self) -> bool:
        """Whether the template rejects a call that has both text and a thought, as it takes the text for one."""
        return self._shown is not None and not self._render(CALL | {"content": ANSWER, self._shown[0]: THOUGHT})

"""Probes where a chat template puts reasoning, and moves a turn's reasoning to that place."""

import re
from functools import cached_property
from typing import NamedTuple

from data.layouts.turns import REASONING_KEYS, join_distinct, reasoning_of, turn, without_reasoning
from data.records import Message
from data.tokens.extensions import Extension
from data.tokens.template import ANSWER, CALL, QUESTION, TOOLS, Options, Template

TAG = r"(?:<[^\s<>]+>|\[[^\s\[\]]+\])"
REASONING = "SENTINELxTHOUGHT"
_OPENS = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")
_CLOSES = re.compile(r"(?:</[\w:]*(?:think|thought|reason)\w*>|<\w+\|>)\s*$")
_NEAR = 200  # a prompt's last tag is searched for in this many characters at its end


class ReasoningTags(NamedTuple):
    """The text before the reasoning, and the text between the reasoning and the answer."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        return self.opening + reasoning + self.closing

    def split(self, text: str) -> tuple[str, str]:
        """Split a text into its reasoning block, tags included, and the answer that follows."""
        _, tag_found, answer = text.rpartition(self.closing.strip())
        return (text[: len(text) - len(answer.lstrip())], answer.lstrip()) if tag_found else ("", text)

    def inside(self, inline: str) -> str:
        """The reasoning without its tags."""
        return inline.strip().removeprefix(self.opening.strip()).removesuffix(self.closing.strip()).strip()


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")  # the tags of inline reasoning
_INLINE = turn("assistant", THINK.around(REASONING) + ANSWER)


def _starts_with_reasoning(content: str) -> bool:
    """Whether a text starts with reasoning: in both tags, or with only the closing tag on a line of its own."""
    head, tag_found, answer = content.partition("</think>")
    is_unopened = head.endswith("\n") and answer.startswith("\n") and "<think>" not in head
    return bool(tag_found) and (is_unopened or head.lstrip().startswith("<think>"))


def has_reasoning(message: Message) -> bool:
    """Whether a turn has non-empty reasoning, under a key or at the start of its text."""
    content = message["content"]
    return bool(reasoning_of(message) or (_starts_with_reasoning(content) and THINK.inside(THINK.split(content)[0])))


def is_unfinished(message: Message) -> bool:
    """Whether a turn is inline reasoning that is never closed, as in a completion that ran out of tokens."""
    content = message["content"]
    is_open = content.lstrip().startswith("<think>") and "</think>" not in content
    return is_open and "tool_calls" not in message and not reasoning_of(message)


def _untagged(reasoning: str) -> str:
    """Strip <think> tags from reasoning that is under a key, because the template adds its own."""
    return THINK.inside(reasoning) if reasoning.lstrip().startswith("<think>") else reasoning


def _tags_in(text: str) -> ReasoningTags | None:
    before, _, after = text.partition(REASONING)
    opening, closing = re.search(rf"{TAG}\w*\s*$", before[-_NEAR:]), re.match(rf"\s*{TAG}\s*", after)
    return ReasoningTags(opening[0], closing[0]) if opening and closing else None


class ReasoningFormat:
    """How a template writes reasoning, given some template options."""

    def __init__(self, template: Template, options: Options | None = None) -> None:
        self.template, self.options = template, options

    def placed(self, message: Message) -> Message:
        """The turn with its reasoning exactly once, in the place where the template looks for it."""
        content = message["content"]
        if message["role"] != "assistant" or (len(message) == 2 and "<" not in content and "[" not in content):
            return message
        reasoning = join_distinct(_untagged(message[key]) for key in REASONING_KEYS if key in message)
        if reasoning and content.partition("</think>")[0].strip() == reasoning.strip() and "</think>" in content:
            # The text repeats the reasoning, without its opening tag.
            content = content.partition("</think>")[2].lstrip()
        inner, answer, is_foreign = self._inline_reasoning(content)
        if is_foreign or (reasoning and answer != content and reasoning.strip() != inner):
            reasoning, content = join_distinct([reasoning, inner]), answer
        elif inner:
            reasoning = ""
        if reasoning and content and "tool_calls" in message and self._refuses_both:
            reasoning, content = "", join_distinct([reasoning, content])
        keys = dict.fromkeys(self._shown[:1] if self._shown else REASONING_KEYS, reasoning) if reasoning else {}
        return without_reasoning(message) | {"content": content} | keys

    def opened_by(self, prompt: str, lead: str = "") -> ReasoningTags | None:
        """The tags of the reasoning block that a prompt leaves open. `lead` is the part that a finished turn lacks."""
        end, native = prompt[-_NEAR:], self._tags
        if native and end.rstrip().endswith(native.opening.strip()):
            return native
        tag = _OPENS.search(end) or re.search(r"<(\w+)>\s*$", lead)
        return ReasoningTags(f"<{tag[1]}>\n", f"\n</{tag[1]}>\n\n") if tag else None

    def closed_by(self, prompt: str) -> bool:
        """Whether a generation prompt ends with a closed reasoning block, after which the model does not reason."""
        end, native = prompt[-_NEAR:], self._tags
        return bool(_CLOSES.search(end) or (native and end.rstrip().endswith(native.closing.strip())))

    def split(self, content: str) -> tuple[str, str]:
        """Split a turn's text into its inline reasoning and its answer. Tags that the template ignores are text."""
        if self._tags is None or "</think>" in self._tags.closing:
            return THINK.split(content)
        if not _starts_with_reasoning(content):
            return "", content
        answer = content.partition("</think>")[2].lstrip()
        return content[: len(content) - len(answer)], answer

    def without_empty(self, text: str) -> str:
        """Remove the empty reasoning block, or the lone closing tag, that the template starts a finished turn with."""
        opening, closing = (re.escape(tag_found.strip()) for tag_found in self._tags or THINK)
        return re.sub(rf"^\s*(?:{opening})?\s*{closing}\s*", "", text)

    @cached_property
    def is_stripped(self) -> bool:
        """Whether the template strips inline reasoning from every turn, which shows that its model writes reasoning."""
        return ANSWER in self._as_inline and REASONING not in self._as_inline

    @property
    def is_off(self) -> bool:
        return self.closed_by(self._prompt)

    @cached_property
    def extension(self) -> Extension:
        """The extension that makes the template write reasoning after its generation prompt. Empty if none works."""
        if self._with_answer or self.is_off:
            return Extension()
        opened = _OPENS.search(self._prompt[-_NEAR:])
        tags = ReasoningTags(opened[0], f"\n</{opened[1]}>\n\n") if opened else self._tags or THINK
        last_only = bool(opened or self._tags or self.is_stripped)
        extension = Extension(marks=(tags.opening, tags.closing), last_only=last_only)
        extended = Template(self.template.tokenizer, today=self.template.today, extension=extension)
        text = extended.probe([turn("assistant", ANSWER) | {REASONING_KEYS[0]: REASONING}], None, self.options)
        return extension if REASONING in text and text.startswith(self._prompt) else Extension()

    def _inline_reasoning(self, content: str) -> tuple[str, str, bool]:
        """The reasoning at the start of a text, the rest, and whether the template would misread it inline."""
        for tags in filter(None, (THINK, self._tags)):
            head, tag_found, answer = content.partition(tags.closing.strip())
            is_opened = (
                _starts_with_reasoning(content) if tags is THINK else head.lstrip().startswith(tags.opening.strip())
            )
            # The generation prompt may contain the opening tag, and then completions lack it.
            if tag_found and (is_opened or self._prompt.rstrip().endswith(tags.opening.strip())):
                return tags.inside(head), answer.lstrip(), self._misreads(tags)
        return "", content, False

    def _misreads(self, tags: ReasoningTags) -> bool:
        """Whether inline reasoning in these tags would be duplicated, stripped or shown as the answer."""
        if tags.closing.strip() != "</think>":
            return self._with_answer is not None
        has_other_tags = self._with_answer is not None and "</think>" not in self._with_answer[1]
        return has_other_tags or self._as_inline.count("</think>") > 1

    def _render(self, message: Message) -> str:
        """The turn as the template writes it after a question."""
        text = self.template.probe([message], TOOLS if "tool_calls" in message else None, self.options)
        return text.rpartition(QUESTION[0]["content"])[2]

    def _first_shown(self, message: Message) -> tuple[str, str] | None:
        """The first key under which the template shows this turn's reasoning, and that rendering."""
        shown = ((key, self._render(message | {key: REASONING})) for key in REASONING_KEYS)
        return next(((key, text) for key, text in shown if REASONING in text), None)

    @cached_property
    def _with_answer(self) -> tuple[str, str] | None:
        return self._first_shown(turn("assistant", ANSWER))

    @cached_property
    def _shown(self) -> tuple[str, str] | None:
        return self._with_answer or self._first_shown(CALL)

    @cached_property
    def _tags(self) -> ReasoningTags | None:
        """The template's own tags. `<think>` tags get the whitespace that the template gives inline reasoning."""
        native = _tags_in(self._shown[1]) if self._shown else None
        if native and "</think>" in native.closing and self._as_inline.count("</think>") == 1:
            return _tags_in(self._as_inline) or native
        return native

    @cached_property
    def _as_inline(self) -> str:
        return self._render(_INLINE)

    @cached_property
    def _prompt(self) -> str:
        return self.template.probe([], None, self.options, generation=True)

    @cached_property
    def _refuses_both(self) -> bool:
        """Whether the template rejects a tool call with both text and reasoning, as it reads text as reasoning."""
        return self._shown is not None and not self._render(CALL | {"content": ANSWER, self._shown[0]: REASONING})

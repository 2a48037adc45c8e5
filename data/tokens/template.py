"""Runs a chat template on messages, and probes what the template supports."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from typing import Any

import jinja2

from data.errors import Drop, UserError, excerpt, first_line
from data.images import MARK, digests_in, mark_of, replace_marks
from data.layouts.tools import function_call
from data.layouts.turns import turn
from data.records import Message, Turns
from data.tokens.extensions import Extension
from data.tokens.images import image_format
from data.tokens.message_formats import as_content_parts, marks_as_parts, with_ids, with_text_arguments
from data.tokens.tokenizer import Tokenizer

Tools = list[dict[str, Any]] | None
Options = Mapping[str, Any]  # variables for the template

# The arguments of `apply_chat_template`, which a template variable of the same name would be mistaken for.
RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)
MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<\w+_of_\w+>|\[/?INST\]")

# A small probe conversation, whose renderings show how a template writes each part.
ANSWER, RESULT, ARGUMENT, _PURPOSE = "SENTINELxTEXT", "SENTINELxRESULT", "SENTINELxARGUMENT", "SENTINELxPURPOSE"
QUESTION = [turn("user", "Why?")]
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": _PURPOSE, "parameters": _PARAMETERS}}]
CALL: Message = turn("assistant", "") | {"tool_calls": [function_call("f", {"a": ARGUMENT})]}


@cache
def _compiled(source: str) -> jinja2.Template:
    """Compile a template with the sandbox and the filters of transformers."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: Any = _compile_jinja_template(source).environment.overlay()
    is_safe, verdicts = environment.is_safe_attribute, dict[tuple[type, str], bool]()

    def cached_is_safe(owner: object, name: str, value: object) -> bool:
        """Cache the sandbox's check, which depends only on type and name, and takes half of the rendering time."""
        key = type(owner), name
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    environment.is_safe_attribute = cached_is_safe
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for a ChainMap
    return template


def _render_directly(source: str, tokens: Options, turns: Turns, variables: Options, generation: bool) -> str:
    given = {"tools": None, "documents": None, **tokens, **variables}
    return _compiled(source).render(given, messages=turns, add_generation_prompt=generation)


@cache
def _dated(source: str, today: date) -> str:
    """Make a template's `strftime_now` return this date. It is a macro, because only plain data can be passed in."""
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuUwWxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {_formatted(today, code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _formatted(today: date, code: str) -> str:
    """A minus sign, as in %-d, removes a number's padding. Windows' strftime refuses it."""
    text = today.strftime(code.replace("-", ""))
    return str(int(text)) if "-" in code and text.strip().isdecimal() else text


class Template:
    """A tokenizer's chat template, or another template given as Jinja source. The tokenizer is not changed.

    `today` is the date to print, and is kept only if the template asks for a date. `extension` replaces any extension
    that the template has.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        today: date | None = None,
        extension: Extension | None = None,
    ) -> None:
        self.tokenizer, self.source = tokenizer, source
        self._extension = None if extension is None or extension == Extension.of(tokenizer.chat_template) else extension
        self.today = today if today and self.mentions("strftime_now") else None
        self._images, self._roles_with_images = image_format(tokenizer), dict[str, bool]()

    def render(
        self, turns: Turns, tools: Tools = None, options: Options | None = None, *, generation: bool = False
    ) -> str:
        """The turns as text, with the generation prompt if asked. Raises Drop if the template rejects them.

        The template places an image if it can. Otherwise the image's mark stays where it is in its turn's text.
        """
        if self._images and (shown := [m for m in turns if MARK.search(m["content"]) and self.shows_images(m["role"])]):
            marks, placeholder = list(map(mark_of, digests_in(shown))), self._images.placeholder
            with suppress(Drop):
                text = self._render([marks_as_parts(m) if m in shown else m for m in turns], tools, options, generation)
                if text.count(placeholder) == len(marks):
                    return replace_marks(text, marks, re.compile(re.escape(placeholder)))
        return self._render(turns, tools, options, generation)

    def shows_images(self, role: str) -> bool:
        """Whether the template writes the placeholder for an image among the content parts of such a turn."""
        if self._images and role not in self._roles_with_images:
            shown, self._roles_with_images[role] = marks_as_parts(turn(role, mark_of("0" * 32) + ANSWER)), False
            turns = {"system": [shown, *QUESTION], "tool": [*QUESTION, CALL, shown]}.get(role, [shown])
            with suppress(Drop):
                text = self._render(turns, TOOLS if role == "tool" else None, None, generation=True)
                self._roles_with_images[role] = text.count(self._images.placeholder) == 1 and ANSWER in text
        return self._roles_with_images.get(role, False)

    def _render(self, turns: Turns, tools: Tools, options: Options | None, generation: bool) -> str:
        variables = options or {}
        try:
            is_plain = all(len(message) == 2 for message in turns)
            if not is_plain and self._call_form:
                turns = self._call_form(turns)
            if self._wants_parts:
                turns = as_content_parts(turns)
            if is_plain and not tools and self._direct:
                return _render_directly(*self._direct, turns, variables, generation)
            return self._apply(turns, tools, variables, generation)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message}. "
                "Fix it, or set data.template=chatml."
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            raise Drop("rejected by the chat template") from error

    def probe(
        self, turns: Turns, tools: Tools = None, options: Options | None = None, *, generation: bool = False
    ) -> str:
        """Render these turns after a fixed question. Returns "" if the template rejects them."""
        try:
            return self.render([*QUESTION, *turns], tools, options, generation=generation)
        except Drop:
            return ""

    def mentions(self, name: str) -> bool:
        """Whether the template's source contains this name. If it does not, the template cannot read the variable."""
        return re.search(rf"\b{re.escape(name)}\b", str(self.source or self.tokenizer.chat_template)) is not None

    def _source(self, tools: Tools = None) -> str:
        source = self.tokenizer.get_chat_template(self.source, tools)
        source = source if self._extension is None else self._extension.applied_to(source)
        return _dated(source, self.today) if self.today else source

    def _apply(self, turns: Turns, tools: Tools, variables: Options, generation: bool) -> str:
        source = self._source(tools) if self.today or self._extension is not None else self.source
        given = {name: value for name, value in (("tools", tools), ("chat_template", source)) if value}
        return self.tokenizer.apply_chat_template(
            turns, add_generation_prompt=generation, tokenize=False, **given, **variables
        )

    def _shows(self, turns: Turns, tools: Tools, *texts: str) -> bool:
        """Whether the rendering of these turns, in their present format, contains each of the texts."""
        try:
            rendered = self._apply(turns, tools, {}, generation=turns[-1]["role"] != "assistant")
        except Exception:  # `render` reports the error if no other format works
            return False
        return all(text in rendered for text in texts)

    @cached_property
    def _wants_parts(self) -> bool:
        exchange = [*QUESTION, turn("assistant", ANSWER)]
        return not self._shows(exchange, None, ANSWER) and self._shows(as_content_parts(exchange), None, ANSWER)

    @cached_property
    def _call_form(self) -> Callable[[Turns], Turns] | None:
        """The conversion after which the template renders tool calls and results, or None if no conversion works."""
        forms: list[Callable[[Turns], Turns]] = [list, with_ids, with_text_arguments]
        turns = [*QUESTION, CALL, turn("tool", RESULT)]
        return next((form for form in forms if self._shows(form(turns), TOOLS, ARGUMENT, RESULT)), None)

    @cached_property
    def _direct(self) -> tuple[str, Options] | None:
        """The template's source and special tokens, if rendering plain turns with them directly matches the tokenizer.

        `apply_chat_template` spends more time copying and checking its input than rendering it, and rendering is most
        of the cost of preparing data.
        """
        probe = [*QUESTION, turn("assistant", " So. "), *QUESTION]
        try:
            direct = self._source(), dict(self.tokenizer.special_tokens_map)
            same = all(
                _render_directly(*direct, turns, {}, generation) == self._apply(turns, None, {}, generation)
                for turns, generation in ((probe, True), (probe[:2], False))
            )
        except Exception:  # `apply_chat_template` reports the error when it is used instead
            return None
        return direct if same else None

    @cached_property
    def sample(self) -> str:
        """One rendered exchange, to learn the template's markers from."""
        try:
            text = self.render([*QUESTION, turn("assistant", ANSWER)])
        except Drop as error:
            text = first_line(error.__cause__ or error)
        if ANSWER not in text:
            raise UserError(
                f"The chat template does not render a question and its answer; it gave {excerpt(text)}. "
                "Set data.template to chatml or to a working template file."
            )
        return text

    @property
    def markers(self) -> list[str]:
        return list(dict.fromkeys(MARKER.findall(self.sample)))

    @property
    def renders_calls(self) -> bool:
        """Whether the template writes out a call of a tool, and its result."""
        return self._call_form is not None

    @cached_property
    def renders_tools(self) -> bool:
        """Whether the template also lists the tool definitions."""
        return self.renders_calls and _PURPOSE in self.probe([], TOOLS, generation=True)

    @property
    def for_tools(self) -> Extension:
        """The extension with which the template renders tools. It is empty if none is needed."""
        return Extension() if self.renders_tools else Extension(tools=True, calls=not self.renders_calls)

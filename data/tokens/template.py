"""Running a chat template: turns in, text out."""

import re
from collections.abc import Callable, Mapping
from datetime import date
from functools import cache, cached_property
from typing import Any

import jinja2

from data.errors import Drop, UserError, excerpt, first_line
from data.layouts.turns import turn
from data.records import Message, Turns
from data.tokens.extensions import Extension
from data.tokens.forms import in_parts, with_ids, with_text_arguments
from data.tokens.tokenizer import Tokenizer

Tools = list[dict[str, Any]] | None
Options = Mapping[str, Any]  # variables for the template

# Arguments of `apply_chat_template`, which a variable of the same name would be taken for.
RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)
MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<\w+_of_\w+>|\[/?INST\]")

# A small conversation, whose renderings tell how a template writes each part.
ANSWER, RESULT, ARGUMENT, _PURPOSE = "SENTINELxTEXT", "SENTINELxRESULT", "SENTINELxARGUMENT", "SENTINELxPURPOSE"
QUESTION = [turn("user", "Why?")]
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": _PURPOSE, "parameters": _PARAMETERS}}]
CALL: Message = turn("assistant", "") | {
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": ARGUMENT}}}]
}


@cache
def _compiled(source: str) -> jinja2.Template:
    """Compile a template in the sandbox, and with the filters, that transformers gives one."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: Any = _compile_jinja_template(source).environment.overlay()
    is_safe, verdicts = environment.is_safe_attribute, dict[tuple[type, str], bool]()

    def remembered(owner: object, name: str, value: object) -> bool:
        """The sandbox's verdict, which goes by the type and the name, and takes half of a rendering's time."""
        key = type(owner), name
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    environment.is_safe_attribute = remembered
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for a ChainMap
    return template


def _render_directly(source: str, tokens: Options, turns: Turns, variables: Options, generation: bool) -> str:
    given = {"tools": None, "documents": None, **tokens, **variables}
    return _compiled(source).render(given, messages=turns, add_generation_prompt=generation)


@cache
def _dated(source: str, today: date) -> str:
    """A template whose `strftime_now` tells this day. It becomes a macro, as only plain data can be passed in."""
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuUwWxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {today.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


class Template:
    """A tokenizer's chat template, or another one given as Jinja. The tokenizer is not changed.

    `today` is the date for it to print. It is kept only by a template that asks for the date. `extension` takes the
    place of any that the template has.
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

    def render(
        self, turns: Turns, tools: Tools = None, options: Options | None = None, *, generation: bool = False
    ) -> str:
        """The turns as text, with the generation prompt if asked. Raises Drop if the template rejects them."""
        variables = options or {}
        try:
            is_plain = all(len(message) == 2 for message in turns)
            if not is_plain and self._call_form:
                turns = self._call_form(turns)
            if self._wants_parts:
                turns = in_parts(turns)
            if is_plain and not tools and self._direct:
                return _render_directly(*self._direct, turns, variables, generation)
            return self._apply(turns, tools, variables, generation)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message}. "
                "Mend it, or set data.template=chatml."
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            raise Drop("rejected by the chat template") from error

    def probe(
        self, turns: Turns, tools: Tools = None, options: Options | None = None, *, generation: bool = False
    ) -> str:
        """The rendering of these turns after a question, or nothing if the template rejects them."""
        try:
            return self.render([*QUESTION, *turns], tools, options, generation=generation)
        except Drop:
            return ""

    def mentions(self, name: str) -> bool:
        """Whether the template's source holds this name, without which it cannot read such a variable."""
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
        """Whether these turns, just as they are, come out with each of these texts."""
        try:
            rendered = self._apply(turns, tools, {}, generation=turns[-1]["role"] != "assistant")
        except Exception:  # rendering reports it, if no other form works
            return False
        return all(text in rendered for text in texts)

    @cached_property
    def _wants_parts(self) -> bool:
        exchange = [*QUESTION, turn("assistant", ANSWER)]
        return not self._shows(exchange, None, ANSWER) and self._shows(in_parts(exchange), None, ANSWER)

    @cached_property
    def _call_form(self) -> Callable[[Turns], Turns] | None:
        """What a conversation needs for the template to show its calls and results, or None if nothing will do."""
        forms: list[Callable[[Turns], Turns]] = [list, with_ids, with_text_arguments]
        turns = [*QUESTION, CALL, turn("tool", RESULT)]
        return next((form for form in forms if self._shows(form(turns), TOOLS, ARGUMENT, RESULT)), None)

    @cached_property
    def _direct(self) -> tuple[str, Options] | None:
        """The template's source and special tokens, if they render plain turns just as the tokenizer does.

        `apply_chat_template` spends more time copying and checking its input than rendering it, and
        rendering is most of what preparing data costs.
        """
        probe = [*QUESTION, turn("assistant", " So. "), *QUESTION]
        try:
            direct = self._source(), dict(self.tokenizer.special_tokens_map)
            same = all(
                _render_directly(*direct, turns, {}, generation) == self._apply(turns, None, {}, generation)
                for turns, generation in ((probe, True), (probe[:2], False))
            )
        except Exception:  # whatever it is, the tokenizer's own way will report it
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
                f"The chat template does not render a question and its reply; it gave {excerpt(text)}. "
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
        """Whether it also lists the tools that may be called."""
        return self.renders_calls and _PURPOSE in self.probe([], TOOLS, generation=True)

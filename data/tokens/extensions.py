"""Jinja code that lets a chat template render tools, tool calls or reasoning that it does not support.

An extension is put in front of the unchanged template, and rewrites `messages` into text that the template can render.
Messages without tools or reasoning pass through as they are.
"""

import json
import re
from dataclasses import dataclass

_START = "{#- preftune: the model's own template follows #}\n"
_HEADER = re.compile(r"\A\{#- preftune: (\{.*\}) -#\}\n")
# A template that strips reasoning looks for its markers. A private-use character hides them until it has run.
_HIDE, _SHOW = "{%- filter replace('\\uf8f0', '') %}\n", "{{ '' }}{% endfilter %}"

_TEXT = """\
{%- macro text_of(message) -%}
    {%- if message.content is string -%}{{ message.content }}
    {%- elif message.content -%}{{ message.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join }}
    {%- endif -%}
{%- endmacro -%}
{%- set extended = namespace(in_parts=messages[0].content and messages[0].content is not string) -%}
"""
_CALLS = """\
{%- set extended.turns, extended.after_result = [], false -%}
{%- for message in messages -%}
    {%- set extended.turn, extended.text = none, text_of(message) -%}
    {%- if message.role == 'tool' or (message.role == 'user' and extended.after_result) -%}
        {%- set extended.turn = {'role': 'user'} -%}
        {%- set extended.text = ('Tool result: ' if message.role == 'tool' else '') ~ extended.text -%}
        {%- if extended.turns and extended.turns[-1].role == 'user' -%}
            {%- set extended.text = text_of(extended.turns[-1]) ~ '\\n\\n' ~ extended.text -%}
            {%- set extended.turns = extended.turns[:-1] -%}
        {%- endif -%}
    {%- elif message.tool_calls -%}
        {%- set extended.turn = dict(message.items() | rejectattr('0', 'eq', 'tool_calls')) -%}
        {%- for call in message.tool_calls -%}
            {%- set function = call.function or call -%}
            {%- set arguments = function.arguments if function.arguments is defined else {} -%}
            {%- set arguments = arguments if arguments is string and arguments[:1] == '{' else arguments | tojson -%}
            {%- set line = '{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ '}' -%}
            {%- set extended.text = extended.text ~ ('\\n' if extended.text else '') ~ 'Tool call: ' ~ line -%}
        {%- endfor -%}
    {%- endif -%}
    {%- set content = [{'type': 'text', 'text': extended.text}] if extended.in_parts else extended.text -%}
    {%- set extended.turns = extended.turns + [dict(extended.turn, content=content) if extended.turn else message] -%}
    {%- set extended.after_result = message.role == 'tool' -%}
{%- endfor -%}
{%- set messages = extended.turns -%}
"""
_TOOLS = """\
{%- if tools -%}
    {%- set extended.text = 'Tools:' -%}
    {%- for tool in tools -%}
        {%- set extended.text = extended.text ~ '\\n' ~ (tool.function or tool) | tojson -%}
    {%- endfor -%}
    {%- set text = extended.text ~ ('\\n\\n' ~ text_of(messages[0]) if text_of(messages[0]) else '') -%}
    {%- if extended.in_parts -%}
        {%- set others = messages[0].content | rejectattr('type', 'eq', 'text') | list -%}
        {%- set text = others + [{'type': 'text', 'text': text}] -%}
    {%- endif -%}
    {%- set messages = [dict(messages[0], content=text)] + messages[1:] -%}
{%- endif -%}
{%- set tools = none -%}
"""
_REASONING = """\
{%- set extended.turns = [] -%}
{%- for message in messages -%}
    {%- set reasoning = message.reasoning_content or message.thinking or message.reasoning -%}
    {%- set text = text_of(message) -%}
    {%- if (text.lstrip().startswith('<think>') and '</think>' in text) or '\\n</think>\\n' in text -%}
        {%- set reasoning = text.split('</think>')[0].split('<think>', 1)[-1].strip() if last_only else none -%}
        {%- set text = text.split('</think>', 1)[1].lstrip() -%}
    {%- endif -%}
    {%- if message.role == 'assistant' and reasoning and (not last_only or (loop.last and not message.tool_calls)) -%}
        {%- set text = opening ~ reasoning ~ closing ~ text -%}
        {%- set message = dict(message, content=[{'type': 'text', 'text': text}] if extended.in_parts else text) -%}
    {%- endif -%}
    {%- set extended.turns = extended.turns + [message] -%}
{%- endfor -%}
{%- set messages = extended.turns -%}
"""


@dataclass(frozen=True)
class Extension:
    tools: bool = False  # write the tool definitions as text before the first turn
    calls: bool = False  # write calls as text in their turn, and results as user turns
    marks: tuple[str, str] | None = None  # write reasoning between these tags, before the answer
    last_only: bool = False  # only in the last turn, because a reasoning model's template drops earlier reasoning

    def __bool__(self) -> bool:
        return self != Extension()

    def __or__(self, other: "Extension") -> "Extension":
        reasoning = other if other.marks else self
        return Extension(self.tools or other.tools, self.calls or other.calls, reasoning.marks, reasoning.last_only)

    def dumps(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def loads(cls, text: str) -> "Extension":
        fields = json.loads(text)
        return cls(**fields | {"marks": fields["marks"] and tuple(fields["marks"])})

    @classmethod
    def of(cls, source: object) -> "Extension":
        """The extension in a template's source, or in the first of a tokenizer's named templates."""
        source = next(iter(source.values())) if isinstance(source, dict) else source
        found = _HEADER.match(str(source))
        return cls.loads(found[1]) if found else cls()

    def applied_to(self, source: str) -> str:
        """The template with this extension, replacing any previous extension."""
        source = without_extension(source)
        if not self:
            return source
        code = f"{{#- preftune: {self.dumps()} -#}}\n" + _TEXT + _CALLS * self.calls + _TOOLS * self.tools
        if self.marks:
            marks = [re.sub(r"([<\[])", "\\1\uf8f0", mark) for mark in self.marks] if self.last_only else self.marks
            code += f"{{%- set opening, closing, last_only = {json.dumps([*marks, self.last_only])} -%}}\n" + _REASONING
        if not self.last_only:
            return code + _START + source
        body = source.removesuffix("\n")  # Jinja drops a template's last line break
        return code + _HIDE + _START + body + _SHOW + source[len(body) :]


def without_extension(source: str) -> str:
    if not (extension := Extension.of(source)):
        return source
    own = source.partition(_START)[2]
    return "".join(own.rsplit(_SHOW, 1)) if extension.last_only else own

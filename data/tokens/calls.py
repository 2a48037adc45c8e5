"""Parses the tool calls in a completion, by a grammar that is read off the template's own renderings.

A turn's calls are OPENING call (SEPARATOR call)* CLOSING. A call is a JSON object that holds the name and the
arguments, or else the name, a fixed text and the arguments. Whitespace between the template's own pieces is free.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from data.errors import excerpt
from data.layouts.tools import Tool, function_call
from data.layouts.values import parameter_schemas
from data.tokens import call_arguments
from data.tokens.call_arguments import ReadArguments, read_json
from data.tokens.reasoning import TAG
from data.tokens.template import Tools

# Gives the trained text of a turn with these calls, without its stop token, or "" if the template refuses them.
RenderCalls = Callable[[list[Tool], Tools], str]
_NAME, _KEY, _OTHER_KEY, _VALUE, _ID = (f"SENTINEL{letter}" for letter in "nkovi")  # Mistral's ids have 9 characters
_NUMBER = 7081
_TAG = rf"<[^<>]+>|{TAG}"
_PIECE = re.compile(r"SENTINEL\w|[^\W\d]+?(?=SENTINEL|\d|\b)|\d+|\S")
_ANY_NAME = r"[\w.-]+"
# gpt-oss writes the recipient after the channel, but its template writes it before.
_HARMONY_CALL = re.compile(r"<\|channel\|>\w+( to=[\w.-]+)[^{]*?<\|message\|>")


class CallFormat:
    """Making it raises ValueError if the calls that `render` writes cannot be read back.

    `others` is what the template writes in turns without calls.
    """

    def __init__(self, render: RenderCalls, others: str) -> None:
        def probe(*each: dict[str, Any]) -> str:
            return render([function_call(_NAME, arguments) | {"id": _ID} for arguments in each], _probe_tools())

        self.sample = one = probe({_KEY: _VALUE})
        self._keys: tuple[str, str] | None = None  # of the name and the arguments, where a call is one JSON object
        self._middle = re.compile("")
        self._arguments: ReadArguments = read_json
        start, end = self._find_call(one, probe)
        opening, closing, two = one[:start], one[end:], probe({_KEY: _VALUE}, {_KEY: _VALUE})
        separator = two[end : len(two) - len(one) + start] if two.count(_VALUE) == 2 else None
        if (found := re.match(rf"((?:{_TAG})+){_NAME}", opening)) and all(
            t in others for t in re.findall(_TAG, found[1])
        ):
            opening = opening[found.end(1) :]  # these tags end the turn's text, which a model may leave out
        self._opening, self._closing = re.compile(_pattern(opening) + r"\s*"), re.compile(_pattern(closing))
        self._separator = None if separator is None else re.compile(_pattern(separator) + r"\s*(?=[\w{])")
        self.start = re.compile(self._start_of(opening, others))  # where the model begins to write calls
        for arguments in ({_KEY: _VALUE, _OTHER_KEY: [_NUMBER]}, {}):
            if self.split(probe(arguments), _probe_tools())[1] != [function_call(_NAME, arguments)]:
                raise ValueError("a call is read back differently")

    def split(self, text: str, tools: Tools) -> tuple[str, list[Tool]]:
        """The text beside the calls, and the calls. Raises ValueError, with the reason, if one is malformed."""
        text = self.normalized(text)
        schemas = {tool["function"]["name"]: parameter_schemas(tool) or {} for tool in tools or ()}
        texts, calls, at = [], [], 0
        while start := self.start.search(text, at):
            texts.append(text[at : start.start()])
            found: re.Match[str] | None = _expect(self._opening, text, start.start())
            while found:
                call, at = self._read(text, found.end(), schemas)
                calls.append(call)
                found = self._separator and self._separator.match(text, at)
            at = _expect(self._closing, text, at).end()
        return "\n".join(filter(None, map(str.strip, [*texts, text[at:]]))) if calls else text, calls

    def normalized(self, text: str) -> str:
        is_harmony = "<|channel|>commentary" in self.sample
        return _HARMONY_CALL.sub(r"\1<|channel|>commentary json<|message|>", text) if is_harmony else text

    def _read(self, text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Tool, int]:
        try:
            if self._keys:
                written, at = read_json(text, at, {})
                if not isinstance(written, dict) or not isinstance(name := written.get(self._keys[0]), str):
                    raise ValueError(f'it has no "{self._keys[0]}"')
                arguments = written.get(self._keys[1], {} if len(written) == 1 else None)
            else:
                name = (found := _expect(re.compile(_ANY_NAME), text, at))[0]
                at = _expect(self._middle, text, found.end()).end()
                arguments, at = self._arguments(text, at, schemas.get(name, {}))
        except (RecursionError, MemoryError):  # the latter is how Python's parser reports deep nesting
            raise ValueError("it is nested too deeply") from None
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        return function_call(name, arguments), at

    def _find_call(self, one: str, probe: Callable[..., str]) -> tuple[int, int]:
        """Learn how a call is written, and return where the only one in `one` starts and ends."""
        key, value = one.index(_KEY), one.index(_VALUE)
        for brace in reversed([*re.finditer("{", one[:key])]):
            with suppress(ValueError):
                written, end = read_json(one, brace.start(), {})
                keys = {repr(item): field for field, item in written.items()}
                if repr(_NAME) in keys:
                    self._keys = keys[repr(_NAME)], keys[repr({_KEY: _VALUE})]
                    return brace.start(), end
        name = one.rindex(_NAME, 0, key)
        after_name = name + len(_NAME)
        lead = one[after_name:key]
        if lead.endswith("("):
            middle, self._arguments = lead[:-1], call_arguments.read_python
        elif lead.endswith("{"):
            quote = one[key + len(_KEY) : value].removeprefix(":")
            middle, self._arguments = lead[:-1], call_arguments.quoted_by(quote)
        elif found := re.search(r'{\s*"$', lead):
            middle = lead[: found.start()]
        else:
            middle, self._arguments = _tagged_arguments(lead, probe)
        self._middle = re.compile(_pattern(middle) + r"\s*")
        return name, self._arguments(one, after_name + len(middle), {})[1]

    def _start_of(self, opening: str, others: str) -> str:
        """The opening up to its first tag that only calls have. Without an opening, a call is the whole turn."""
        if opening.strip():
            own = (tag.end() for tag in re.finditer(_TAG, opening) if tag[0] not in others)
            return _pattern(opening[: next(own, None)]).removeprefix(r"\s*")
        if not self._keys:
            raise ValueError("nothing marks a call")
        return r"\A\s*(?=\{)" + "".join(rf'(?=(?s:.*)"{re.escape(key)}")' for key in self._keys)


def _tagged_arguments(lead: str, probe: Callable[..., str]) -> tuple[str, ReadArguments]:
    """For arguments between tags: the text between the name and the first of them, and their reader."""
    two = probe({_KEY: _VALUE, _OTHER_KEY: _NUMBER})
    shape = re.search(rf"{_KEY}(.*){_VALUE}(\s*(?:{_TAG}))(.*){_OTHER_KEY}(.*){_NUMBER}", two, re.DOTALL)
    if not shape:
        raise ValueError("its arguments are in an unknown notation")
    before_text, ending, opening, before_number = shape.groups()

    def padding(space: str) -> str:  # only the template's own whitespace is taken off a value
        return f"(?:{re.escape(space)})?"

    kind = _pattern(before_text)
    if before_number != before_text:
        kind = f"(?:{kind}|(?P<json>{_pattern(before_number)}))"
    inner = padding(before_text[len(before_text.rstrip()) :]) + "(?P<value>.*?)" + padding(ending.partition("<")[0])
    pair = rf"{_pattern(opening)}\s*(?P<key>[^<>\n]+?){kind}{inner}{re.escape(ending.lstrip())}"
    return lead.removesuffix(opening.lstrip()).rstrip(), call_arguments.tagged(re.compile(pair, re.DOTALL))


def _pattern(literal: str) -> str:
    """A pattern for the template's text, with any whitespace before each piece, and any name, id or index."""
    wildcards = {_NAME: _ANY_NAME, _ID: _ANY_NAME}
    pieces = _PIECE.findall(literal)
    return "".join(
        r"\s*" + (r"\d+" if piece.isdecimal() else wildcards.get(piece, re.escape(piece))) for piece in pieces
    )


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(f"{excerpt(text[at:], 40)} is out of place" if text[at:].strip() else "it is incomplete")


def _probe_tools() -> list[Tool]:
    properties = {_KEY: {"type": "string", "description": "a"}, _OTHER_KEY: {"type": "array", "description": "b"}}
    parameters = {"type": "object", "properties": properties, "required": []}
    return [{"type": "function", "function": {"name": _NAME, "description": "c", "parameters": parameters}}]

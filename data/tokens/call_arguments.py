"""The notations in which templates write a tool call's arguments. Each reader raises ValueError for a malformed one."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

# From a text, a position in it and the schemas of the tool's parameters, gives the arguments and where they end.
ReadArguments = Callable[[str, int, Mapping[str, Any]], tuple[Any, int]]
_JSON_NAMES = {"true": True, "false": False, "null": None}
_RAW_STRING = re.compile(r"""(?<=\w=)(["'])(.*?)\1(?=,\s*\w+=|\)\Z)""", re.DOTALL)
_BARE = re.compile(r"[^\s\[\]{}:,]+(?:\s+[^\s\[\]{}:,]+)*")


def _refuse(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decoder = json.JSONDecoder(strict=False, parse_constant=_refuse)


def read_json(text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(text, at)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is invalid ({error.msg})") from None


def read_python(text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
    """(a="x", b=[1, true]). Only literals are read, and nothing is evaluated."""
    for is_raw, closing in product((False, True), re.compile(r"\)").finditer(text, at)):
        written = text[at : closing.end()]
        with suppress(SyntaxError):
            call = ast.parse("f" + (_with_escapes(written) if is_raw else written), mode="eval").body
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("every argument needs a name")
            return {keyword.arg: _literal(keyword.value) for keyword in call.keywords}, closing.end()
    raise ValueError("its arguments are not valid Python")


def _with_escapes(arguments: str) -> str:
    """Some templates put a string between quotes as it is, whatever quotes and line breaks it holds."""
    return _RAW_STRING.sub(lambda found: repr(found[2]), arguments)


def quoted_by(quote: str) -> ReadArguments:
    """{a:QxQ,b:[1,true]}: JSON with bare keys, and strings between two of a token, without escapes."""
    token = re.compile(rf"{re.escape(quote)}(.*?){re.escape(quote)}|({_BARE.pattern})(?=\s*:)|.", re.DOTALL)

    def read(text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        parts, depth = [], 0
        for found in token.finditer(text, at):
            parts.append(json.dumps(found[found.lastindex]) if found.lastindex else found[0])
            if not (depth := depth + (found[0] == "{") - (found[0] == "}")):
                return read_json("".join(parts), 0, {})[0], found.end()
        raise ValueError("a brace is not closed")

    return read


def tagged(pair: re.Pattern[str]) -> ReadArguments:
    """Each argument between tags, with its `key` and `value`. A value is text unless its schema or `json` says not."""

    def read(text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        arguments = {}
        while found := pair.match(text, at):
            key, value, at = found["key"], found["value"], found.end()
            is_text = not found["json"] if "json" in pair.groupindex else _takes_text(schemas.get(key), value)
            arguments[key] = value if is_text else _typed(value)
        return arguments, at

    return read


def _takes_text(schema: Any, value: str) -> bool:
    if not isinstance(schema, dict) or (schema.get("nullable") and value in ("null", "None")):
        return False
    kinds = [option.get("type") for option in (schema, *schema.get("anyOf", ())) if isinstance(option, dict)]
    kinds = [name for kind in kinds for name in (kind if isinstance(kind, list) else [kind])]
    return "string" in kinds and not ("null" in kinds and value in ("null", "None"))


def _typed(value: str) -> Any:
    with suppress(ValueError):
        return _decoder.decode(value)
    with suppress(ValueError, SyntaxError):
        return _literal(ast.parse(value.strip(), mode="eval").body)
    return value


class _WithJsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _literal(node: ast.expr) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(_WithJsonNames().visit(node)), allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("an argument is not a plain value") from None

"""Tools and calls of them, in the nested form that chat templates read."""

from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.values import as_list, as_structure, is_blank, parsed

Tool = dict[str, Any]
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # the others are Llama's, LangChain's and Anthropic's
_SCHEMAS = ("parameters", "input_schema", "inputSchema")  # the others are Anthropic's, and Bedrock's and MCP's
_ABOUT_A_CALL = {"name", "id", "call_id", "type", "index", "description"}


def as_tools(value: object) -> list[Tool] | None:
    try:
        tools = as_structure(_decoded(value))
        if isinstance(tools, dict):  # one tool, or Bedrock's toolConfig
            tools = tools.get("tools", [tools] if tools else [])
        return [_without_nulls(_as_tool(tool)) for tool in as_list(tools) if tool is not None] or None
    except BadValue as error:
        raise BadValue(f"{error} If the column lists no tools, set data.columns.tools=none.") from None


def as_call(item: object) -> Tool:
    call = _as_function(item)
    function = {key: value for key, value in call["function"].items() if value is not None}
    if key := next((key for key in _ARGUMENTS if key in function), None):
        function["arguments"] = function.pop(key)
    elif others := sorted(function.keys() - _ABOUT_A_CALL):
        raise BadValue(f"a tool call has {excerpt(others)} and no arguments. Put those in an object named `arguments`.")
    arguments = function.get("arguments")
    return call | {"function": function | {"arguments": {} if is_blank(arguments) else _decoded(arguments)}}


def bare_calls(value: object) -> list[Tool]:
    """The calls that a value is, without a message around them. If it is anything else, none."""
    items = value if isinstance(value, list) else [value]
    functions = [(item.get("function") or item) if isinstance(item, dict) else None for item in items]
    if not all(map(_is_call, functions)):
        return []
    called = [as_call(function)["function"] for function in functions]
    return [{"type": "function", "function": {key: one[key] for key in ("name", "arguments")}} for one in called]


def listed(calls: object) -> list[Any]:
    found = _decoded(calls)
    return found if isinstance(found, list) else [found]


def _is_call(function: object) -> bool:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or "description" in function:
        return False
    others = function.keys() - _ABOUT_A_CALL
    return len(others) == 1 and others <= set(_ARGUMENTS) and isinstance(_decoded(function[others.pop()]), dict)


def _decoded(value: object) -> Any:
    """The list or the object that a string spells as JSON, however often it was encoded. Else as `parsed` gives it."""
    found = once = parsed(value)
    while isinstance(found, str) and found is not value:
        value, found = found, parsed(found)
    return found if isinstance(found, list | dict) else once


def _as_function(item: object) -> Tool:
    outer = _decoded(item)
    function = (outer.get("function") or outer.get("toolSpec") or outer) if isinstance(outer, dict) else None
    function = _decoded(function)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadValue(f"expected a tool or a tool call, found {excerpt(item)}. Write an object with a name.")
    return {"type": "function", "function": function} | ({"id": outer["id"]} if outer.get("id") else {})


def _as_tool(item: object) -> Tool:
    tool, function = _as_function(item), {}
    for key, value in tool["function"].items():
        if key in _SCHEMAS and value is not None:
            is_wrapped = isinstance(value, dict) and value.keys() == {"json"} and key == "inputSchema"
            function["parameters"] = _decoded(value["json"] if is_wrapped else value)
        elif key != "cache_control":
            function.setdefault(key, value)
    return tool | {"function": function}


def _without_nulls(schema: Any) -> Any:
    """A tool's schema without the nulls that a table adds for other rows' keys.

    A default of null is kept in a schema that has no other nulls, where nothing suggests that it was added.
    """

    def stripped(value: Any, spared: str | None) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item, spared) for key, item in value.items() if item is not None or key == spared}
        return [stripped(item, spared) for item in value] if isinstance(value, list) else value

    return schema if stripped(schema, "default") == schema else stripped(schema, None)

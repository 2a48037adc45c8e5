"""Tool definitions and tool calls: reading them into the form that chat templates take, or writing them as text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.turns import REASONING_KEYS, TOOL_RESULT, UNTRAINED, turn
from data.layouts.values import as_list, as_structure, is_blank, parameter_schemas, parse_json
from data.records import Message, Record, to_json

Tool = dict[str, Any]
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # the keys of OpenAI, Llama, LangChain and Anthropic
_SCHEMAS = ("parameters", "input_schema", "inputSchema")  # the keys of OpenAI, Anthropic, and Bedrock and MCP
_ABOUT_A_CALL = {"name", "id", "call_id", "type", "index", "description"}


def as_tools(value: object) -> list[Tool] | None:
    try:
        tools = as_structure(_decoded(value))
        if isinstance(tools, dict):  # one tool, or Bedrock's toolConfig
            tools = tools.get("tools", [tools] if tools else [])
        return [_without_nulls(_as_tool(tool)) for tool in as_list(tools) if tool is not None] or None
    except BadValue as error:
        raise BadValue(f"{error} If the column lists no tools, set data.columns.tools=none.") from None


def function_call(name: str, arguments: Any) -> Tool:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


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
    """The tool calls in a value that consists of nothing but calls. Any other value gives an empty list."""
    items = value if isinstance(value, list) else [value]
    functions = [(item.get("function") or item) if isinstance(item, dict) else None for item in items]
    if not all(map(_is_call, functions)):
        return []
    called = [as_call(function)["function"] for function in functions]
    return [function_call(one["name"], one["arguments"]) for one in called]


def listed(calls: object) -> list[Any]:
    found = _decoded(calls)
    return found if isinstance(found, list) else [found]


def _is_call(function: object) -> bool:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or "description" in function:
        return False
    others = function.keys() - _ABOUT_A_CALL
    return len(others) == 1 and others <= set(_ARGUMENTS) and isinstance(_decoded(function[others.pop()]), dict)


def _decoded(value: object) -> Any:
    """Decode a list or a dict that was JSON-encoded one or more times. Other values are treated as by `parse_json`."""
    found = once = parse_json(value)
    while isinstance(found, str) and found is not value:
        value, found = found, parse_json(found)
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

    `"default": null` is kept if the schema has no other nulls, because then nothing suggests that a table added it.
    """

    def stripped(value: Any, spared: str | None) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item, spared) for key, item in value.items() if item is not None or key == spared}
        return [stripped(item, spared) for item in value] if isinstance(value, list) else value

    return schema if stripped(schema, "default") == schema else stripped(schema, None)


def uses_tools(record: Record) -> bool:
    return bool(record.tools) or any(m["role"] == "tool" or "tool_calls" in m for m in record.messages)


def map_messages(record: Record, change: Callable[[Message], Message]) -> Record:
    completions = [list(map(change, completion)) for completion in record.completions]
    return replace(record, prompt=list(map(change, record.turns)), completions=completions)


def map_calls(message: Message, change: Callable[[Tool], Tool]) -> Message:
    return message | {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def without_unknown_null_arguments(record: Record) -> Record:
    """Remove the null arguments that a called tool does not take. A table adds these for other rows' arguments."""
    schemas = ((tool["function"]["name"], parameter_schemas(tool)) for tool in record.tools or ())
    parameters_of = {name: parameters for name, parameters in schemas if parameters is not None}

    def cleaned(call: Tool) -> Tool:
        function = call["function"]
        if function["name"] not in parameters_of or not isinstance(function.get("arguments"), dict):
            return call
        given = function["arguments"].items()
        arguments = {
            name: value for name, value in given if value is not None or name in parameters_of[function["name"]]
        }
        return call | {"function": function | {"arguments": arguments}}

    return map_messages(record, lambda message: map_calls(message, cleaned))


def calls_as_text(record: Record) -> Record:
    """Write tool calls and results into the turns' text, for a transcript."""

    def plain(message: Message) -> Message:
        if message["role"] == "tool":
            return turn("user", TOOL_RESULT + message["content"])
        calls = ["Tool call: " + to_json(call["function"]) for call in message.get("tool_calls", [])]
        kept = {key: message[key] for key in (*REASONING_KEYS, "weight", UNTRAINED) if key in message}
        return turn(message["role"], "\n".join(filter(None, [message["content"], *calls]))) | kept

    return map_messages(record, plain)


def tools_as_text(record: Record) -> Record:
    """Write the tool definitions as a turn before the first turn. `merge_speakers` later joins the two."""
    if not record.tools:
        return record
    listed = turn(record.turns[0]["role"], "\n".join(["Tools:", *(to_json(tool["function"]) for tool in record.tools)]))
    return replace(record, prompt=[listed, *record.turns], tools=None)

"""A message's content as a list of parts, as OpenAI, Anthropic, Bedrock and other trainers write it."""

from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.tools import listed
from data.layouts.turns import turn
from data.layouts.values import as_text, is_empty, is_media
from data.records import Turns, to_json

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
TOOL_PARTS = ("tool_call", "tool_use", "tool_result")
TEXT_KEYS = ("text", "value", "content")  # a part's text is under one of these, or under its type's name


def read_parts(parts: list[Any]) -> tuple[str, str, list[Any], Turns]:
    """The text, reasoning, tool calls and tool results. Anthropic and Bedrock put the results in a user turn."""
    texts, reasonings, calls, results = list[str](), list[str](), list[Any](), Turns()
    for given in parts:
        if isinstance(given, str):
            raise BadValue(
                f"a message's content is a list that holds the text {excerpt(given)}. Join its texts into one string."
            )
        part = typed(given) if isinstance(given, dict) else {}
        check_no_media(part)
        kind = part.get("type")
        if kind not in (*_TEXT_TYPES, *_REASONING_TYPES, *TOOL_PARTS):
            found = f"a part of type {excerpt(kind)}" if kind else excerpt(given)
            raise BadValue(f"only text and images can be trained on, found {found}. Remove such parts.")
        value = next((part[key] for key in (*TEXT_KEYS, kind) if part.get(key) is not None), None)
        if kind == "tool_call":
            calls += listed(part if value is None else value)
        elif kind == "tool_use":
            calls.append({"id": part.get("id"), "function": {"name": part.get("name"), "arguments": part.get("input")}})
        elif kind == "tool_result":
            answers = {"tool_call_id": as_text(part["tool_use_id"])} if part.get("tool_use_id") else {}
            results.append(turn("tool", text_of(serialized(value))) | answers)
        else:
            (texts if kind in _TEXT_TYPES else reasonings).append(as_text(value))
    return "".join(texts), "".join(reasonings), calls, results


def text_of(content: object) -> str:
    """The text of a system prompt or of a tool result. A list of parts is joined as paragraphs."""
    if not isinstance(content, list):
        return to_json(content) if isinstance(content, dict) else as_text(content)
    return "\n\n".join(filter(None, (read_parts([part])[0] for part in content)))


def serialized(result: Any) -> Any:
    """A tool's result as JSON if it is an object, or a list of values. Text and content parts pass through."""

    def is_part(item: object) -> bool:
        if not isinstance(item, dict):
            return False
        if (kind := typed(item).get("type")) in _TEXT_TYPES and item.get("type") is None and "text" in item:
            return not any(value is not None for key, value in item.items() if key != "text")  # or else a record
        return kind in (*_TEXT_TYPES, *_REASONING_TYPES, *TOOL_PARTS) or any(map(is_media, [*item, str(kind)]))

    is_data = isinstance(result, list) and bool(result) and not any(map(is_part, result))
    return to_json(result) if is_data or isinstance(result, dict) else result


def check_no_media(item: dict[str, Any]) -> None:
    """Raise BadValue if a message or a content part has an image, a video or audio."""
    for key, value in item.items():
        if is_media(key) and not is_empty(value):
            raise BadValue(
                f"a message has {excerpt(key)}, which cannot be trained on. Give an image as a content part of the "
                "type `image`, and remove other media."
            )


def typed(part: dict[str, Any]) -> dict[str, Any]:
    """A content part with a `type`. Bedrock's parts have none, and are recognised by their single key."""
    if part.get("type") == "redacted_thinking" or part.get("cachePoint"):
        return {"type": "text"}
    if part.get("type") is not None:
        return part
    if isinstance(call := part.get("toolUse"), dict):
        return call | {"type": "tool_use", "id": call.get("toolUseId")}
    if isinstance(result := part.get("toolResult"), dict):
        return result | {"type": "tool_result", "tool_use_id": result.get("toolUseId")}
    if isinstance(block := part.get("reasoningContent"), dict):
        reasoning = block.get("reasoningText")
        return {"type": "reasoning", "text": reasoning.get("text") if isinstance(reasoning, dict) else reasoning}
    if part.get("json") is not None:
        return {"type": "text", "text": to_json(part["json"])}
    return part | {"type": "text"} if "text" in part else part

"""A message's content as a list of parts, as OpenAI, Anthropic, Bedrock and other trainers write it."""

from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.tools import listed
from data.layouts.turns import turn
from data.layouts.values import as_text, is_empty, is_media
from data.records import Turns, to_json

_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("reasoning", "thinking")
TOOL_PARTS = ("tool_call", "tool_use", "tool_result")
TEXT_KEYS = ("text", "value", "content")  # the keys under which a part says something, besides its type's name


def read_parts(parts: list[Any]) -> tuple[str, str, list[Any], Turns]:
    """The text, thought, tool calls and tool results. Anthropic and Bedrock put the results in a user turn."""
    texts, thoughts, calls, results = list[str](), list[str](), list[Any](), Turns()
    for given in parts:
        if isinstance(given, str):
            raise BadValue(
                f"a message's content is a list that holds the text {excerpt(given)}. Join its texts into one string."
            )
        part = typed(given) if isinstance(given, dict) else {}
        check_no_media(part)
        kind = part.get("type")
        if kind not in (*_TEXTS, *_THOUGHTS, *TOOL_PARTS):
            found = f"a part of type {excerpt(kind)}" if kind else excerpt(given)
            raise BadValue(f"only text can be trained on, found {found}. Remove such parts.")
        said = next((part[key] for key in (*TEXT_KEYS, kind) if part.get(key) is not None), None)
        if kind == "tool_call":
            calls += listed(part if said is None else said)
        elif kind == "tool_use":
            calls.append({"id": part.get("id"), "function": {"name": part.get("name"), "arguments": part.get("input")}})
        elif kind == "tool_result":
            answers = {"tool_call_id": as_text(part["tool_use_id"])} if part.get("tool_use_id") else {}
            results.append(turn("tool", text_of(said)) | answers)
        else:
            (texts if kind in _TEXTS else thoughts).append(as_text(said))
    return "".join(texts), "".join(thoughts), calls, results


def text_of(content: object) -> str:
    """The text of a system prompt or of a tool's result, whose parts are paragraphs."""
    if not isinstance(content, list):
        return to_json(content) if isinstance(content, dict) else as_text(content)
    return "\n\n".join(filter(None, (read_parts([part])[0] for part in content)))


def check_no_media(item: dict[str, Any]) -> None:
    """Refuse a message or a part that has an image, a video or a sound beside its text."""
    for key, value in item.items():
        if is_media(key) and not is_empty(value):
            raise BadValue(f"only text can be trained on, found {excerpt(key)} in a message. Remove such parts.")


def typed(part: dict[str, Any]) -> dict[str, Any]:
    """A part with its `type`. Bedrock's have none, and say what they are by their one key."""
    if part.get("type") == "redacted_thinking" or part.get("cachePoint"):
        return {"type": "text"}
    if part.get("type") is not None:
        return part
    if isinstance(call := part.get("toolUse"), dict):
        return call | {"type": "tool_use", "id": call.get("toolUseId")}
    if isinstance(result := part.get("toolResult"), dict):
        return result | {"type": "tool_result", "tool_use_id": result.get("toolUseId")}
    if isinstance(reasoning := part.get("reasoningContent"), dict):
        thought = reasoning.get("reasoningText")
        return {"type": "reasoning", "text": thought.get("text") if isinstance(thought, dict) else thought}
    if part.get("json") is not None:
        return {"type": "text", "text": to_json(part["json"])}
    return part | {"type": "text"} if "text" in part else part

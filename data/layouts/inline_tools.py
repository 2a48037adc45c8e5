"""Parses tool use that is written inline in a message's text, as in Hermes' tags and xLAM's JSON.

The chat template then writes each tool, call and result once, in the format that the model's own parser reads.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace

from data.errors import BadValue
from data.layouts.tools import Tool, as_tools, bare_calls
from data.layouts.values import as_structure
from data.records import Message, Record, Turns

_LISTING, _CALL, _RESULT = (
    re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL) for tag in ("tools", "tool_call", "tool_response")
)
_ESCAPED_BREAK = re.compile(r"^\s*\\n|\\n\s*$")  # some Hermes rows have a literal \n inside each tag
_OBJECT = re.compile(r'(\[\s*)?\{\s*"')
_SENTENCE = re.compile(r".*?(?:[.!?] +|\n|$)")
_ON_THE_FORMAT = re.compile(
    r"</?tool(s|_call|_response)>|^# Tools$|^You may call one or more functions|for each tool call"
)


def parse_inline_tools(record: Record) -> Record:
    """Move inline tool use into structured fields, if the record has tools or uses tool tags."""
    if not record.tools and not any(map(_is_tagged, record.messages)):
        return record
    prompt, tools = record.turns, record.tools
    if prompt and prompt[0]["role"] == "system":
        text, tools = _without_listing(prompt[0]["content"], tools or [])
        if text != prompt[0]["content"]:
            prompt = ([prompt[0] | {"content": text}] if text else []) + prompt[1:]
    completions = list(map(_structured, record.completions))
    return replace(record, prompt=_structured(prompt), completions=completions, tools=tools or None)


def _is_tagged(message: Message) -> bool:
    """Whether a turn lists tools, ends in a call or is a result, in tags. A mere mention of the tags does not count."""
    role, text = message["role"], message["content"]
    if "</tool" not in text:
        return False
    if role == "system":
        return any(map(_tools_in, _LISTING.findall(text)))
    if role == "assistant":
        return text.rstrip().endswith("</tool_call>") and _with_calls(message) is not message
    return bool(_results_in(message))


def _structured(turns: Turns) -> Turns:
    structured = []
    for message in turns:
        if message["role"] == "assistant":
            structured.append(_with_calls(message))
        else:
            structured += [message | {"role": "tool", "content": text} for text in _results_in(message)] or [message]
    return structured


def _inside(tagged: str) -> str:
    return _ESCAPED_BREAK.sub("", tagged).strip()


def _results_in(message: Message) -> list[str]:
    """The results of a turn that holds nothing but results in tags."""
    text = message["content"]
    if not text.lstrip().startswith("<tool_response>") or _RESULT.sub("", text).strip():
        return []
    return list(map(_inside, _RESULT.findall(text)))


def _with_calls(message: Message) -> Message:
    """Parse the inline calls that follow a turn's reasoning. If a call is malformed, the turn is returned unchanged."""
    reasoning, closed, text = message["content"].rpartition("</think>")
    tagged = _CALL.findall(text)
    written = [as_structure(_inside(inside)) for inside in tagged or [text]]
    if tagged:  # inside the tag, a name without arguments is also a call
        written = [{"arguments": {}} | call if isinstance(call, dict) and len(call) == 1 else call for call in written]
    found = list(map(bare_calls, written))
    if not all(found):
        return message
    rest = _CALL.sub("", text).rstrip() if tagged else ""
    calls = message.get("tool_calls") or [call for calls in found for call in calls]
    return message | {"content": reasoning + closed + rest, "tool_calls": calls}


def _without_listing(system: str, tools: list[Tool]) -> tuple[str, list[Tool]]:
    """Remove the tool list and the tag instructions from a system prompt. Returns the rest and all the row's tools."""
    text, names = system, {tool["function"]["name"] for tool in tools}
    for tagged in _LISTING.finditer(system):
        if listed := _tools_in(tagged[1]):
            text = text.replace(tagged[0], "\n")
            tools = tools + [tool for tool in listed if tool["function"]["name"] not in names]
    if any(f'"{name}"' in text for name in names):
        text = _without_schemas(text, names)
    if text == system:
        return system, tools
    sentences = _SENTENCE.findall(_CALL.sub("<tool_call>", text))
    kept = "".join(sentence for sentence in sentences if not _ON_THE_FORMAT.search(sentence))
    return re.sub(r"\n{3,}", "\n\n", kept).strip(), tools


def _tools_in(listing: str) -> list[Tool]:
    """Parse tools from a JSON list, or from one JSON object per line."""
    for form in (_inside(listing), listing.strip().splitlines()):
        with suppress(BadValue):
            return as_tools(form) or []
    return []


def _without_schemas(text: str, names: set[str]) -> str:
    """Remove the JSON schemas of the named tools from a text."""
    at = 0
    while start := _OBJECT.search(text, at):
        try:
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            functions = [tool["function"] for tool in as_tools(value) or ()]
        except (ValueError, RecursionError):
            at = max(at, start.end())
            continue
        if functions and all(function["name"] in names and "description" in function for function in functions):
            text, at = text[: start.start()] + text[at:], start.start()
    return text

"""Conversations as messages and as Human/Assistant transcripts, and the way between the two."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from data.errors import Drop
from data.records import Message, Record, Turns

HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# In a turn merged from trained and untrained ones: the texts of the latter, or None for one that is more than text.
UNTRAINED = "untrained"
_TOOL_RESULT = "Tool result: "
_MARKER = re.compile(r"(?:^\n?|\n\n)(Human|Assistant):")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def join_distinct(texts: Iterable[str]) -> str:
    """The texts as paragraphs, without empty and repeated ones."""
    return "\n\n".join({text.strip(): text for text in texts if text.strip()}.values())


def thought_of(message: Message) -> str:
    """The thought that a turn holds under any of its keys."""
    return join_distinct(message[key] for key in THOUGHT_KEYS if key in message)


def without_thought(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def is_question(message: Message) -> bool:
    """Whether this is a user's turn, and not a tool's result that was written as one."""
    return message["role"] == "user" and not message["content"].startswith(_TOOL_RESULT)


def is_transcript(text: str) -> bool:
    return text.lstrip("\n").startswith("Human:")


def split_transcripts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The shared prompt and the two replies, split at the last assistant marker that both share."""
    at = commonprefix([chosen, rejected]).rfind(ASSISTANT)
    if at < 0:
        raise Drop("no shared prompt")
    at += len(ASSISTANT)
    return chosen[:at], chosen[at:], rejected[at:]


def as_messages(record: Record) -> Record:
    """A record of text as messages. A transcript is split into its turns; other text is one user turn."""
    if not isinstance(record.prompt, str):
        return record
    prompt, replies = [turn("user", record.prompt)], record.replies
    if is_transcript(record.prompt) and record.prompt.rstrip().endswith(ASSISTANT):
        parts = _MARKER.split(record.prompt.rstrip().removesuffix(ASSISTANT))[1:]
        roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
        prompt = [turn(role, text.removeprefix(" ")) for role, text in zip(roles, parts[1::2], strict=True)]
        replies = [reply.removeprefix(" ") for reply in replies]
    return replace(record, prompt=prompt, replies=[[turn("assistant", reply)] for reply in replies])


def transcript(turns: Turns) -> str:
    markers = {"system": "", "user": HUMAN + " ", "assistant": ASSISTANT + " "}
    return "".join(markers[message["role"]] + message["content"] for message in turns)


def as_transcript(record: Record) -> Record:
    """A record of messages as text. Each reply must be one turn."""
    if isinstance(record.prompt, str):
        return record
    replies = [" " + reply[0]["content"] for reply in record.replies]
    return replace(record, prompt=transcript(record.prompt) + ASSISTANT, replies=replies)


def merge_speakers(turns: Turns) -> Turns:
    """Join consecutive turns of one speaker, which many templates reject."""
    merged: Turns = []
    for message in turns:
        last = merged[-1] if merged else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            merged[-1] = _merged(last, message)
        else:
            merged.append(message)
    return merged


def _merged(first: Message, second: Message) -> Message:
    """Two turns of one speaker as one, with both thoughts, which is trained if either is."""
    merged = first | second | {"content": "\n\n".join(filter(None, (first["content"], second["content"])))}
    if thought_of(first) and thought_of(second):
        merged = without_thought(merged) | {THOUGHT_KEYS[0]: join_distinct(map(thought_of, (first, second)))}
    if is_trained(first) != is_trained(second):
        marked = second if is_trained(first) else first
        text = None if "tool_calls" in marked or thought_of(marked) else marked["content"].strip()
        del merged["weight"]
        merged[UNTRAINED] = [*first.get(UNTRAINED, ()), *([] if text == "" else [text])]
    return merged


def merge_record(record: Record) -> Record:
    """Merge speakers throughout. An assistant turn that ends the prompt becomes the start of each reply.

    Without replies its text stays in the prompt, for the model to continue. A transcript asks for a new turn instead.
    """
    assert not isinstance(record.prompt, str)
    prompt, replies = merge_speakers(record.prompt), record.replies
    if len(prompt) > 1 and (last := prompt[-1])["role"] == "assistant":
        says_nothing = not (last["content"] or thought_of(last) or "tool_calls" in last)
        if replies or record.adaptable or says_nothing:
            prompt, replies = prompt[:-1], [[last, *reply] for reply in replies]
    return replace(record, prompt=prompt, replies=[merge_speakers(reply) for reply in replies])


def uses_tools(record: Record) -> bool:
    conversations: list[Any] = [record.prompt, *record.replies]
    return bool(record.tools) or any(
        message["role"] == "tool" or "tool_calls" in message for turns in conversations for message in turns
    )


def without_foreign_nulls(record: Record) -> Record:
    """The record without the null arguments that a call's tool does not take: a table adds those of other rows."""
    takes = {}
    for tool in record.tools or ():
        parameters = tool["function"].get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            takes[tool["function"]["name"]] = parameters["properties"]

    def own(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if function["name"] not in takes or not isinstance(function.get("arguments"), dict):
            return call
        given = function["arguments"].items()
        arguments = {name: value for name, value in given if value is not None or name in takes[function["name"]]}
        return call | {"function": function | {"arguments": arguments}}

    def cleaned(turns: Turns) -> Turns:
        return [m | {"tool_calls": list(map(own, m["tool_calls"]))} if "tool_calls" in m else m for m in turns]

    assert not isinstance(record.prompt, str)
    return replace(record, prompt=cleaned(record.prompt), replies=list(map(cleaned, record.replies)))


def _dumped(items: list[Message]) -> list[str]:
    return [json.dumps(item["function"], ensure_ascii=False, default=str) for item in items]


def calls_as_text(record: Record) -> Record:
    """Write calls and results into the turns' text, for a template that cannot render them."""

    def plain(message: Message) -> Message:
        if message["role"] == "tool":
            return turn("user", _TOOL_RESULT + message["content"])
        calls = ["Tool call: " + call for call in _dumped(message.get("tool_calls", []))]
        kept = {key: message[key] for key in (*THOUGHT_KEYS, "weight", UNTRAINED) if key in message}
        return turn(message["role"], "\n".join(filter(None, [message["content"], *calls]))) | kept

    assert not isinstance(record.prompt, str)
    replies = [list(map(plain, reply)) for reply in record.replies]
    return replace(record, prompt=list(map(plain, record.prompt)), replies=replies)


def tools_as_text(record: Record) -> Record:
    """Write the list of tools before the first turn, which it joins when speakers are merged."""
    if not record.tools:
        return record
    assert not isinstance(record.prompt, str)
    listed = turn(record.prompt[0]["role"], "\n".join(["Tools:", *_dumped(record.tools)]))
    return replace(record, prompt=[listed, *record.prompt], tools=None)

"""Conversations as messages and as Human/Assistant transcripts, and the way between the two."""

import re
from collections.abc import Iterable
from dataclasses import replace
from os.path import commonprefix

from data.errors import Drop
from data.records import Message, Record, Turns

HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# In a turn merged from trained and untrained ones: the texts of the latter, or None for one that is more than text.
UNTRAINED = "untrained"
TOOL_RESULT = "Tool result: "
_MARKER = re.compile(r"(?:^\n?|\n\n)(Human|Assistant):")
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")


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
    return message["role"] == "user" and not message["content"].startswith(TOOL_RESULT)


def is_transcript(text: str) -> bool:
    return text.lstrip("\n").startswith("Human:")


def split_transcripts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The shared prompt and the two replies, split at the last assistant marker that both share."""
    at = commonprefix([chosen, rejected]).rfind(ASSISTANT)
    if at < 0:
        raise Drop("no shared prompt")
    at += len(ASSISTANT)
    return chosen[:at], chosen[at:], rejected[at:]


def split_helpsteer(prompt: object) -> object:
    """A prompt as messages if HelpSteer's markers divide it into turns, or else as it is."""
    if not isinstance(prompt, str) or len(parts := _HELPSTEER_TURN.split(prompt)) == 1:
        return prompt
    turns = [turn(role.lower(), text) for role, text in zip(["user", *parts[1::2]], parts[::2], strict=True)]
    return [message for message in turns if message["content"]]


def split_reply(turns: Turns) -> tuple[Turns, Turns]:
    """Split a conversation in two, before the assistant turns that end it."""
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    return turns[:end], turns[end:]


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
    prompt, replies = merge_speakers(record.turns), record.replies
    if len(prompt) > 1 and (last := prompt[-1])["role"] == "assistant":
        says_nothing = not (last["content"] or thought_of(last) or "tool_calls" in last)
        if replies or record.adaptable or says_nothing:
            prompt, replies = prompt[:-1], [[last, *reply] for reply in replies]
    return replace(record, prompt=prompt, replies=[merge_speakers(reply) for reply in replies])

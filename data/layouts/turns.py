"""Conversations as messages and as Human/Assistant transcripts, and conversions between the two."""

import re
from collections.abc import Iterable
from dataclasses import replace
from os.path import commonprefix

from data.errors import Drop
from data.records import Message, Record, Turns

HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The key under which a merged turn lists its untrained texts. None stands for an untrained turn that is not plain text.
UNTRAINED = "untrained"
TOOL_RESULT = "Tool result: "
_MARKER = re.compile(r"(?:^\n?|\n\n)(Human|Assistant):")
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def join_distinct(texts: Iterable[str]) -> str:
    """Join texts as paragraphs, skipping empty and repeated ones."""
    return "\n\n".join({text.strip(): text for text in texts if text.strip()}.values())


def reasoning_of(message: Message) -> str:
    """The reasoning that a turn holds under any of its keys."""
    return join_distinct(message[key] for key in REASONING_KEYS if key in message)


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def is_question(message: Message) -> bool:
    """Whether this is a real user turn, and not a tool result that was written as one."""
    return message["role"] == "user" and not message["content"].startswith(TOOL_RESULT)


def is_transcript(text: str) -> bool:
    return text.lstrip("\n").startswith("Human:")


def split_transcripts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The shared prompt and the two completions, split at the last assistant marker that both share."""
    at = commonprefix([chosen, rejected]).rfind(ASSISTANT)
    if at < 0:
        raise Drop("no shared prompt")
    at += len(ASSISTANT)
    return chosen[:at], chosen[at:], rejected[at:]


def split_helpsteer(prompt: object) -> object:
    """Split a prompt into messages at HelpSteer's turn markers. A prompt without markers is returned unchanged."""
    if not isinstance(prompt, str) or len(parts := _HELPSTEER_TURN.split(prompt)) == 1:
        return prompt
    turns = [turn(role.lower(), text) for role, text in zip(["user", *parts[1::2]], parts[::2], strict=True)]
    return [message for message in turns if message["content"]]


def split_completion(turns: Turns) -> tuple[Turns, Turns]:
    """Split a conversation in two, before the assistant turns that end it."""
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    return turns[:end], turns[end:]


def as_messages(record: Record) -> Record:
    """Convert a record of text to messages. A transcript is split into its turns; other text is one user turn."""
    if not isinstance(record.prompt, str):
        return record
    prompt, completions = [turn("user", record.prompt)], record.completions
    if is_transcript(record.prompt) and record.prompt.rstrip().endswith(ASSISTANT):
        parts = _MARKER.split(record.prompt.rstrip().removesuffix(ASSISTANT))[1:]
        roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
        prompt = [turn(role, text.removeprefix(" ")) for role, text in zip(roles, parts[1::2], strict=True)]
        completions = [completion.removeprefix(" ") for completion in completions]
    return replace(record, prompt=prompt, completions=[[turn("assistant", completion)] for completion in completions])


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
    """Merge two turns of one role. The result has the reasoning of both, and is trained if either turn is."""
    merged = first | second | {"content": "\n\n".join(filter(None, (first["content"], second["content"])))}
    if reasoning_of(first) and reasoning_of(second):
        merged = without_reasoning(merged) | {REASONING_KEYS[0]: join_distinct(map(reasoning_of, (first, second)))}
    if is_trained(first) != is_trained(second):
        masked = second if is_trained(first) else first
        text = None if "tool_calls" in masked or reasoning_of(masked) else masked["content"].strip()
        del merged["weight"]
        merged[UNTRAINED] = [*first.get(UNTRAINED, ()), *([] if text == "" else [text])]
    return merged


def merge_record(record: Record) -> Record:
    """Merge consecutive turns of one role. An assistant turn that ends the prompt becomes the start of each completion.

    If there are no completions, that turn stays in the prompt for the model to continue, except in a transcript.
    """
    prompt, completions = merge_speakers(record.turns), record.completions
    if len(prompt) > 1 and (last := prompt[-1])["role"] == "assistant":
        is_empty = not (last["content"] or reasoning_of(last) or "tool_calls" in last)
        if completions or record.adaptable or is_empty:
            prompt, completions = prompt[:-1], [[last, *completion] for completion in completions]
    return replace(record, prompt=prompt, completions=[merge_speakers(completion) for completion in completions])

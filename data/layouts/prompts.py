"""A row's prompt, from the columns that may hold its parts."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.messages import as_content, as_conversation, as_turns
from data.layouts.parts import text_of
from data.layouts.tools import as_tools, listed
from data.layouts.turns import as_messages, split_reply, turn
from data.layouts.values import as_structure, as_text, is_blank
from data.layouts.written_calls import with_structured_tools
from data.reading.rows import is_message
from data.records import Content, Record, Turns

Cells = dict[str, Any]
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "messages")
CONTEXT_COLUMNS = ("system", "history", "tools")
_NO_CHANCE = 8  # a text of so many characters is not part of its prompt by chance


def prompt_columns(cells: Cells) -> tuple[list[str], list[str]]:
    """The columns that form the prompt, and the other prompt columns."""
    given = [name for name in PROMPT_COLUMNS if name in cells]
    if len(given) < 2:
        return given, []
    if "messages" in given and _asks_more(cells["messages"], cells[given[0]]):
        return ["messages"], given[:-1]
    joined = "input" in given[1:] and not isinstance(cells[given[0]], list | dict)
    read = [given[0], "input"] if joined else given[:1]
    return read, [name for name in given if name not in read]


def _asks_more(messages: object, question: object) -> bool:
    """Whether a conversation's last question holds this one, and the conversation says more than it."""
    with suppress(BadValue):
        if isinstance(question, str) and question.strip():
            asked = split_reply(as_conversation(messages))[0]
            return holds(asked[-1:], [question]) and not holds(question, [message["content"] for message in asked])
    return False


def _prompt(cells: Cells) -> tuple[str, Content]:
    """The prompt's column, and the prompt. Another prompt column may only repeat it, or a part of it."""

    def content(name: str) -> Content:
        return as_conversation(cells[name]) if name == "messages" else as_content(cells[name])

    def asked(prompt: Content) -> list[str]:
        return [prompt] if isinstance(prompt, str) else [message["content"] for message in split_reply(prompt)[0]]

    if isinstance(text := cells.get("prompt"), str) and cells.keys().isdisjoint(PROMPT_COLUMNS[1:]):
        return "prompt", text
    (column, *extra), others = prompt_columns(cells)
    prompt = content(column)
    if extra and isinstance(prompt, str):
        more = as_text(cells["input"])
        if column != "prompt" or len(more) < _NO_CHANCE or not holds(prompt, [more]):
            prompt = join_input(prompt, more)
    for other in others:
        if not is_blank(cells[other]) and not holds(prompt, asked(content(other))):
            raise BadValue(
                f"{column} and {other} hold different prompts. Join them in one column, or name the one to read, "
                f"as in data.columns.prompt={column}, or a whole conversation in data.columns.messages."
            )
    return column, prompt


def holds(prompt: Content, texts: list[str]) -> bool:
    """Whether each of the texts is in the prompt, however it is spaced."""
    said = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    said = " ".join(said.split())
    return all(" ".join(text.split()) in said for text in texts)


def prompted(cells: Cells, replies: list[Content], **known: Any) -> Record:
    """A record from the row's prompt columns and these replies."""
    column, prompt = _prompt(cells)
    earlier = _history(cells["history"]) if "history" in cells else []
    if all(isinstance(part, str) for part in (prompt, *replies)):
        record = Record(prompt, replies, **known)
        # By the columns and not by their cells, so that all rows of a file take one form.
        if column not in ("instruction", "question") and cells.keys().isdisjoint(CONTEXT_COLUMNS):
            return record
        record = as_messages(record)
        return in_context(cells, earlier + record.turns, record.replies, adaptable=True, **known)
    turns = earlier + ([turn("user", prompt)] if isinstance(prompt, str) else prompt)
    said = [[turn("assistant", reply)] if isinstance(reply, str) else reply for reply in replies]
    if not said and column == "messages":
        turns = split_reply(turns)[0]
    if said and turns and turns[-1]["role"] == "assistant":
        if any(reply[-1:] == turns[-1:] for reply in said):
            turns = turns[:-1]
        elif column == "messages":
            raise BadValue(
                "the conversation ends with a reply, and another column holds a different one. To train on the "
                "conversation alone, set data.columns.completion=none. If its last turn is the start of the reply, "
                "name its column in data.columns.prompt. Otherwise remove that turn."
            )
    if said and said[0] and said[0][0]["role"] == "system" and turns and turns[0]["role"] != "system":
        turns = said[0][:1] + turns  # the replies are whole conversations, and only they hold the system turn
    said = [reply[len(turns) :] if reply[: len(turns)] == turns else reply for reply in said]
    return in_context(cells, turns, said, **known)


def in_context(cells: Cells, prompt: Turns, replies: list[Turns], **known: Any) -> Record:
    """A record of this prompt and these replies, with the row's system turn and tools."""
    prompt = _with_system(prompt, _system(cells.get("system", "")))
    tools = as_tools(cells["tools"]) if "tools" in cells else None
    return with_structured_tools(Record(prompt, replies, tools=tools, **known))


def _with_system(prompt: Turns, system: str) -> Turns:
    """The prompt with a column's system prompt, once."""
    if not (text := system.strip()):
        return prompt
    if own := list(takewhile(lambda message: message["role"] == "system", prompt)):
        if holds(own, [text]):
            return prompt
        if not holds(text, [message["content"] for message in own]):
            raise BadValue(
                f"the system column holds {excerpt(system)}, and the system turn {excerpt(own[0]['content'])}. "
                "Join them in one place, or set data.columns.system=none to read the turn alone."
            )
    elif len(text) >= _NO_CHANCE and not text.isalnum() and holds(prompt[:1], [text]):
        return prompt
    return [turn("system", system), *prompt[len(own) :]]


def _system(value: object) -> str:
    """A system prompt: text, a message, or a list of parts."""
    parts = as_structure(value)
    parts = [parts] if isinstance(value, dict) else parts
    if not isinstance(parts, list):
        return as_text(value)
    if parts and all(map(is_message, parts)):
        return "\n\n".join(message["content"] for message in as_turns(parts))
    is_text = isinstance(value, str) and not any(isinstance(part, dict) and "text" in part for part in parts)
    return as_text(value) if is_text else text_of(parts)


def join_input(instruction: str, extra: object) -> str:
    """An instruction followed by Alpaca's `input`, after a blank line."""
    return "\n\n".join(filter(None, (instruction, as_text(extra))))


def _history(value: object) -> Turns:
    turns, exchanges = [], [] if is_blank(value) else listed(value)
    if exchanges and all(map(is_message, exchanges)):
        return as_turns(exchanges)
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadValue(f"history holds {excerpt(exchange)}. Write it as messages, or as [question, answer] lists.")
        turns += [turn("user", as_text(exchange[0])), turn("assistant", as_text(exchange[1]))]
    return turns

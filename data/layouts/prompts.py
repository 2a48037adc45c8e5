"""Builds a row's prompt from its prompt, system, history and tools columns."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.inline_tools import parse_inline_tools
from data.layouts.messages import as_content, as_conversation, as_turns
from data.layouts.parts import text_of
from data.layouts.tools import as_tools, listed
from data.layouts.turns import as_messages, split_completion, turn
from data.layouts.values import as_structure, as_text, is_blank
from data.reading.rows import is_message
from data.records import Content, Record, Turns

Cells = dict[str, Any]
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "messages")
CONTEXT_COLUMNS = ("system", "history", "tools")
_SIGNIFICANT_CHARS = 8  # a text this long does not occur in a prompt by chance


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
    """Whether the conversation's last turn contains the question, and the conversation has more text than that."""
    with suppress(BadValue):
        if isinstance(question, str) and question.strip():
            turns = split_completion(as_conversation(messages))[0]
            return contains_all(turns[-1:], [question]) and not contains_all(question, [m["content"] for m in turns])
    return False


def _prompt(cells: Cells) -> tuple[str, Content]:
    """The prompt's column and the prompt. Any other prompt column may only repeat part or all of the prompt."""

    def content(name: str) -> Content:
        return as_conversation(cells[name]) if name == "messages" else as_content(cells[name])

    def questions(prompt: Content) -> list[str]:
        return [prompt] if isinstance(prompt, str) else [message["content"] for message in split_completion(prompt)[0]]

    if isinstance(text := cells.get("prompt"), str) and cells.keys().isdisjoint(PROMPT_COLUMNS[1:]):
        return "prompt", text
    (column, *extra), others = prompt_columns(cells)
    prompt = content(column)
    if extra and isinstance(prompt, str):
        more = as_text(cells["input"])
        if column != "prompt" or len(more) < _SIGNIFICANT_CHARS or not contains_all(prompt, [more]):
            prompt = join_input(prompt, more)
    for other in others:
        if not is_blank(cells[other]) and not contains_all(prompt, questions(content(other))):
            raise BadValue(
                f"{column} and {other} hold different prompts. Join them in one column, or name the one to read, "
                f"as in data.columns.prompt={column}, or a whole conversation in data.columns.messages."
            )
    return column, prompt


def contains_all(prompt: Content, texts: list[str]) -> bool:
    """Whether each of the texts occurs in the prompt, ignoring differences in whitespace."""
    content = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    content = " ".join(content.split())
    return all(" ".join(text.split()) in content for text in texts)


def prompted(cells: Cells, completions: list[Content], **known: Any) -> Record:
    """A record from the row's prompt columns and these completions."""
    column, prompt = _prompt(cells)
    earlier = _history(cells["history"]) if "history" in cells else []
    if all(isinstance(part, str) for part in (prompt, *completions)):
        record = Record(prompt, completions, **known)
        # This depends on the columns and not on their cells, so that all rows of a file get the same format.
        if column not in ("instruction", "question") and cells.keys().isdisjoint(CONTEXT_COLUMNS):
            return record
        record = as_messages(record)
        return with_system_and_tools(cells, earlier + record.turns, record.completions, adaptable=True, **known)
    turns = earlier + ([turn("user", prompt)] if isinstance(prompt, str) else prompt)
    sides = [[turn("assistant", side)] if isinstance(side, str) else side for side in completions]
    if not sides and column == "messages":
        turns = split_completion(turns)[0]
    if sides and turns and turns[-1]["role"] == "assistant":
        if any(completion[-1:] == turns[-1:] for completion in sides):
            turns = turns[:-1]
        elif column == "messages":
            raise BadValue(
                "the conversation ends with a completion, and another column holds a different one. To train on the "
                "conversation alone, set data.columns.completion=none. If its last turn is the start of the "
                "completion, name its column in data.columns.prompt. Otherwise remove that turn."
            )
    if sides and sides[0] and sides[0][0]["role"] == "system" and turns and turns[0]["role"] != "system":
        turns = sides[0][:1] + turns  # only the completions, as whole conversations, have the system turn
    sides = [completion[len(turns) :] if completion[: len(turns)] == turns else completion for completion in sides]
    return with_system_and_tools(cells, turns, sides, **known)


def with_system_and_tools(cells: Cells, prompt: Turns, completions: list[Turns], **known: Any) -> Record:
    """A record of this prompt and these completions, with the row's system turn and tools."""
    prompt = _with_system(prompt, _system(cells.get("system", "")))
    tools = as_tools(cells["tools"]) if "tools" in cells else None
    return parse_inline_tools(Record(prompt, completions, tools=tools, **known))


def _with_system(prompt: Turns, system: str) -> Turns:
    """Add the system column's text to the prompt, unless the prompt already contains it."""
    if not (text := system.strip()):
        return prompt
    if leading := list(takewhile(lambda message: message["role"] == "system", prompt)):
        if contains_all(leading, [text]):
            return prompt
        if not contains_all(text, [message["content"] for message in leading]):
            raise BadValue(
                f"the system column holds {excerpt(system)}, and the system turn {excerpt(leading[0]['content'])}. "
                "Join them in one place, or set data.columns.system=none to read the turn alone."
            )
    elif len(text) >= _SIGNIFICANT_CHARS and not text.isalnum() and contains_all(prompt[:1], [text]):
        return prompt
    return [turn("system", system), *prompt[len(leading) :]]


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

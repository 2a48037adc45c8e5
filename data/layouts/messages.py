"""Reading messages, however the file spells them."""

from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.parts import TEXT_KEYS, TOOL_PARTS, check_no_media, read_parts, typed
from data.layouts.tools import as_call, bare_calls, listed
from data.layouts.turns import THOUGHT_KEYS, join_distinct, turn
from data.layouts.values import as_list, as_structure, as_text, is_blank
from data.reading.rows import SAID
from data.records import Content, Turns

_CALLERS = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "added_user", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "added_assistant", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
}
# The keys with which trainers say whether a turn is trained, each with the value that says no.
_MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "has_loss", "compute_loss", "calculate_loss"), False),
    **dict.fromkeys(("output_with_loss", "train_on_turn", "do_train", "should_train", "is_trainable", "learn"), False),
    "masked": True,
}
_TRUTHS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_FOR_THE_API = ("cache_control", "signature")  # keys of a part that say nothing to a model
_EXCHANGES = (("input", "output"), ("human", "assistant"))  # as xtuner and ms-swift name a question and its answer
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id"}


def as_content(value: object) -> Content:
    if not isinstance(value, list | dict):
        return as_text(value)
    return [turn("assistant", "") | {"tool_calls": calls}] if (calls := bare_calls(value)) else as_turns(value)


def as_turns(value: object) -> Turns:
    """The messages of a cell. Turns of the role `tool_call` that follow each other are one turn's calls."""
    turns: Turns = []
    for item in [value] if isinstance(value, dict) else as_list(value):
        for message in _as_messages(item):
            is_call = "tool_calls" in message and _speaker(item) == "tool_call"
            if is_call and turns and "tool_calls" in turns[-1] and turns[-1].get("weight") == message.get("weight"):
                turns[-1]["tool_calls"] += message["tool_calls"]
            else:
                turns.append(message)
    return turns


def as_conversation(value: object) -> Turns:
    """A list of messages, or of exchanges that each hold a question and its answer, as turns."""
    return as_turns(without_exchanges(as_structure(value)))


def without_exchanges(items: object) -> object:
    """A list of exchanges as messages, in which the answer has an exchange's other keys. Anything else as it is."""
    if isinstance(items, list) and items and _exchange_keys(items[0]):
        return [message for item in items for message in _exchange(item)]
    return items


def _exchange_keys(item: object) -> tuple[str, str] | None:
    if not isinstance(item, dict) or not SAID.isdisjoint(item):
        return None
    return next((keys for keys in _EXCHANGES if not item.keys().isdisjoint(keys)), None)


def _exchange(item: Any) -> list[Any]:
    if not (keys := _exchange_keys(item)):
        return [item]
    system, question, answer = (as_text(item.get(key)) for key in ("system", *keys))
    turns = [turn(role, text) for role, text in (("system", system), ("user", question)) if text.strip()]
    if keys[1] in item:
        others = {key: value for key, value in item.items() if key not in ("system", *keys)}
        turns.append(others | turn("assistant", answer))
    return turns


def unread_keys(value: object) -> set[str]:
    """The keys of the messages in a cell, at any depth, whose values do not reach training."""
    if isinstance(value, list):
        return {key for item in value for key in unread_keys(item)}
    if not isinstance(value, dict):
        return set()
    in_parts = _unread_in_parts(value)
    if value.keys() <= _READ and ("role" in value or "from" in value):
        return in_parts
    if value.keys().isdisjoint(("role", "from")) or value.keys().isdisjoint(SAID):
        return unread_keys(list(value.values()))
    return in_parts | {key for key in value.keys() - _READ if not is_blank(value[key]) and not _is_followed(key, value)}


def _unread_in_parts(message: dict[str, Any]) -> set[str]:
    """The unread keys of a message's texts and thoughts. A mark is among them if it holds for only some parts."""
    parts = _parts(message)
    trained = _ROLES.get(_speaker(message)) == "assistant" and not _is_marked(message)
    return {
        f"content[].{key}"
        for part in map(typed, parts)
        if part.get("type") not in TOOL_PARTS
        for key, value in part.items()
        if key not in ("type", *TEXT_KEYS, *_FOR_THE_API, part.get("type"))
        and not is_blank(value)
        and _says_trained(key, value) is not trained
    }


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _is_marked(item: dict[str, Any]) -> bool:
    """Whether a message or a part is marked as not to be trained, itself or in each of its parts."""
    parts = _parts(item)
    is_marked = any(_says_trained(*entry) is False for entry in item.items())
    return is_marked or (bool(parts) and all(map(_is_marked, parts)))


def _speaker(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).strip().lower()


def _says_trained(key: str, value: object) -> bool | None:
    """What a mark says, or None if it is no mark or says more than yes or no, as a weight of 0.5 does."""
    truth = _TRUTHS.get(str(value).strip().lower()) if key in _MARKS else None
    return None if truth is None else truth != _MARKS[key]


def _is_followed(key: str, item: dict[str, Any]) -> bool:
    """Whether training does what this key asks. It never trains a turn that is not an assistant's."""
    is_assistant = _ROLES.get(_speaker(item)) == "assistant"
    if key in THOUGHT_KEYS:
        return is_assistant and isinstance(item[key], str)
    trained = _says_trained(key, item[key])
    return trained is False or (trained is True and is_assistant)


def _as_messages(item: object) -> Turns:
    """A message, after the tools' results that it holds as parts."""
    if not isinstance(item, dict) or not item.keys() & SAID:
        raise BadValue(f"expected a message, found {excerpt(item)}. Write role and content, or from and value.")
    speaker = _speaker(item)
    if speaker not in _ROLES:
        raise BadValue(f"unknown role {excerpt(speaker)}. Use system, user, assistant or tool.")
    content = item.get("value") if item.get("content") is None else item["content"]
    if len(item) == 2 and isinstance(content, str) and speaker not in _CALLERS:
        return [turn(_ROLES[speaker], content)]
    check_no_media(item)
    calls, thought, results = as_list(item.get("tool_calls")), "", Turns()
    if not calls and item.get("function_call"):
        calls = [item["function_call"]]
    if speaker in _CALLERS and not is_blank(content):
        calls, content = listed(content), ""
    if isinstance(content, list):
        content, thought, more, results = read_parts(content)
        calls = [*calls, *more]
    if results and not (content or calls):
        return results
    if results and _ROLES[speaker] == "assistant":
        raise BadValue("an assistant's turn holds a tool's result. Move the result to a turn of its own.")
    message = turn(_ROLES[speaker], as_text(content))
    if calls:
        message["tool_calls"] = list(map(as_call, calls))
    message |= {key: as_text(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    message |= {key: item[key] for key in THOUGHT_KEYS if item.get(key) and isinstance(item[key], str)}
    if thought:
        message[THOUGHT_KEYS[0]] = join_distinct([message.get(THOUGHT_KEYS[0], ""), thought])
    if message["role"] == "assistant" and _is_marked(item):
        message["weight"] = 0
    return [*results, message]

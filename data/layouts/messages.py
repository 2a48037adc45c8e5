"""Reads chat messages in the formats of the common trainers and APIs."""

from typing import Any

from data.errors import BadValue, excerpt
from data.layouts.parts import TEXT_KEYS, TOOL_PARTS, check_no_media, read_parts, serialized, typed
from data.layouts.tools import as_call, bare_calls, listed
from data.layouts.turns import REASONING_KEYS, join_distinct, turn
from data.layouts.values import as_list, as_structure, as_text, is_blank
from data.reading.rows import CONTENT_KEYS
from data.records import Content, Turns

_CALL_ROLES = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "added_user", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "added_assistant", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
}
# Loss flags: the keys by which trainers say whether a turn is trained, each with the value that means no.
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "has_loss", "compute_loss", "calculate_loss"), False),
    **dict.fromkeys(("output_with_loss", "train_on_turn", "do_train", "should_train", "is_trainable", "learn"), False),
    "masked": True,
}
_TRUTHS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_IGNORED_PART_KEYS = ("cache_control", "signature")  # keys of a content part that the model never sees
_EXCHANGES = (("input", "output"), ("human", "assistant"))  # the question and answer keys of xtuner and ms-swift
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id"}


def as_content(value: object) -> Content:
    if not isinstance(value, list | dict):
        return as_text(value)
    return [turn("assistant", "") | {"tool_calls": calls}] if (calls := bare_calls(value)) else as_turns(value)


def as_turns(value: object) -> Turns:
    """The messages in a cell. Consecutive messages with the role `tool_call` become the calls of one turn."""
    turns: Turns = []
    for item in [value] if isinstance(value, dict) else as_list(value):
        for message in _as_messages(item):
            is_call = "tool_calls" in message and _raw_role(item) == "tool_call"
            if is_call and turns and "tool_calls" in turns[-1] and turns[-1].get("weight") == message.get("weight"):
                turns[-1]["tool_calls"] += message["tool_calls"]
            else:
                turns.append(message)
    return turns


def as_conversation(value: object) -> Turns:
    """The turns of a list of messages, or of a list of exchanges that each hold a question and its answer."""
    return as_turns(exchanges_as_messages(as_structure(value)))


def exchanges_as_messages(items: object) -> object:
    """Convert a list of exchanges to messages; the answer gets the exchange's other keys. Other values pass through."""
    if isinstance(items, list) and items and _exchange_keys(items[0]):
        return [message for item in items for message in _exchange(item)]
    return items


def _exchange_keys(item: object) -> tuple[str, str] | None:
    if not isinstance(item, dict) or not CONTENT_KEYS.isdisjoint(item):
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
    as_content_parts = _unread_in_parts(value)
    if value.keys() <= _READ and ("role" in value or "from" in value):
        return as_content_parts
    if value.keys().isdisjoint(("role", "from")) or value.keys().isdisjoint(CONTENT_KEYS):
        return unread_keys(list(value.values()))
    return as_content_parts | {
        key for key in value.keys() - _READ if not is_blank(value[key]) and not _is_honoured(key, value)
    }


def _unread_in_parts(message: dict[str, Any]) -> set[str]:
    """The unread keys of a message's content parts. A loss flag counts as unread if it covers only some parts."""
    parts = _parts(message)
    trained = _ROLES.get(_raw_role(message)) == "assistant" and not _is_masked(message)
    return {
        f"content[].{key}"
        for part in map(typed, parts)
        if part.get("type") not in TOOL_PARTS
        for key, value in part.items()
        if key not in ("type", *TEXT_KEYS, *_IGNORED_PART_KEYS, part.get("type"))
        and not is_blank(value)
        and _says_trained(key, value) is not trained
    }


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _is_masked(item: dict[str, Any]) -> bool:
    """Whether a message or a content part is flagged as untrained, directly or in all of its parts."""
    parts = _parts(item)
    is_masked = any(_says_trained(*entry) is False for entry in item.items())
    return is_masked or (bool(parts) and all(map(_is_masked, parts)))


def _raw_role(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).strip().lower()


def _says_trained(key: str, value: object) -> bool | None:
    """Whether a loss flag says to train. None if the key is no loss flag or its value is not boolean, like 0.5."""
    truth = _TRUTHS.get(str(value).strip().lower()) if key in _LOSS_FLAGS else None
    return None if truth is None else truth != _LOSS_FLAGS[key]


def _is_honoured(key: str, item: dict[str, Any]) -> bool:
    """Whether training honours this key of a message. Only assistant turns are ever trained."""
    is_assistant = _ROLES.get(_raw_role(item)) == "assistant"
    if key in REASONING_KEYS:
        return is_assistant and isinstance(item[key], str)
    trained = _says_trained(key, item[key])
    return trained is False or (trained is True and is_assistant)


def _as_messages(item: object) -> Turns:
    """One message in the standard form, preceded by a tool message for each tool result among its content parts."""
    if not isinstance(item, dict) or not item.keys() & CONTENT_KEYS:
        raise BadValue(f"expected a message, found {excerpt(item)}. Write role and content, or from and value.")
    raw_role = _raw_role(item)
    if raw_role not in _ROLES:
        raise BadValue(f"unknown role {excerpt(raw_role)}. Use system, user, assistant or tool.")
    content = item.get("value") if item.get("content") is None else item["content"]
    if len(item) == 2 and isinstance(content, str) and raw_role not in _CALL_ROLES:
        return [turn(_ROLES[raw_role], content)]
    check_no_media(item)
    calls, reasoning, results = as_list(item.get("tool_calls")), "", Turns()
    if not calls and item.get("function_call"):
        calls = [item["function_call"]]
    if raw_role in _CALL_ROLES and not is_blank(content):
        calls, content = listed(content), ""
    if _ROLES[raw_role] == "tool":
        content = serialized(content)
    if isinstance(content, list):
        content, reasoning, more, results = read_parts(content)
        calls = [*calls, *more]
    if results and not (content or calls):
        return results
    if results and _ROLES[raw_role] == "assistant":
        raise BadValue("an assistant's turn holds a tool's result. Move the result to a turn of its own.")
    message = turn(_ROLES[raw_role], as_text(content))
    if calls:
        message["tool_calls"] = list(map(as_call, calls))
    message |= {key: as_text(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    message |= {key: item[key] for key in REASONING_KEYS if item.get(key) and isinstance(item[key], str)}
    if reasoning:
        message[REASONING_KEYS[0]] = join_distinct([message.get(REASONING_KEYS[0], ""), reasoning])
    if message["role"] == "assistant" and _is_masked(item):
        message["weight"] = 0
    return [*results, message]

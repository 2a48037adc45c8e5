"""Rows whose prompt an environment or an agent's function writes. Until then, a placeholder stands for it.

The placeholder differs between rows, so that they are held out independently.
"""

import re
from collections.abc import Mapping

import xxhash

from data.layouts.prompts import PROMPT_COLUMNS
from data.layouts.values import is_blank
from data.reading.rows import Row
from data.records import Content, to_json

_PLACEHOLDER = re.compile(r"\A\(the prompt of task [0-9a-f]{8}\)\Z")


def with_placeholder(row: Row, names: Mapping[str, str]) -> Row:
    """The row with a placeholder for a missing or empty prompt. `names` maps the standard columns to the row's."""
    text = f"(the prompt of task {xxhash.xxh32_hexdigest(to_json(row.values).encode(errors='replace'))})"
    column = next((names[name] for name in (*PROMPT_COLUMNS, "chosen", "text") if name in names), "prompt")
    if column not in row.values and column in names.values():  # a nested field
        return row
    prompt = row.values.get(column)
    if is_blank(prompt):
        return row._replace(values=row.values | {column: text})
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict) and prompt[-1].get("content") == "":
        return row._replace(values=row.values | {column: [*prompt[:-1], prompt[-1] | {"content": text}]})
    return row


def completed(prompt: Content, observation: str = "") -> Content:
    """The prompt without its placeholder, and with an environment's observation at its end."""
    if isinstance(prompt, str):
        return _PLACEHOLDER.sub("", prompt) + observation
    return [*prompt[:-1], prompt[-1] | {"content": completed(prompt[-1]["content"], observation)}]

"""Stored configs from before a default changed. What such a run did without a key becomes that key's value."""

from copy import deepcopy
from typing import Any


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, in today's keys and with their old meaning."""
    values = deepcopy(stored)
    train, data = values.get("train"), values.get("data")
    if not isinstance(train, dict) or not isinstance(data, dict) or "drop_last" in train:
        return values
    train["drop_last"] = values["mode"]["name"] != "iterative"
    data |= {"take": "first", "ties": "keep", "reasoning": "drop"}
    for source in data["sources"].values():
        source["chat"] = False
    if (lora := values["model"]["lora"])["rank"]:
        lora["stop_tokens"] = False
    return values

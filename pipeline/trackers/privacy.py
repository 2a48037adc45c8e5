"""Removes private values from the config that trackers receive."""

import re
from dataclasses import fields, is_dataclass, replace
from os.path import expanduser, isfile
from typing import Any

import xxhash

from conf.schema import Config

_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?.*", re.DOTALL)


def tracked_config(config: Config) -> Config:
    """The config without credentials and queries in URLs, and without the command of a server.

    Unless `log_samples` is set, prompt text such as a rubric is replaced by its hash, so runs can still be compared.
    """

    def cleaned(value: Any, name: str) -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{item.name: cleaned(getattr(value, item.name), item.name) for item in fields(value)}
            )
        if name == "template_options" and isinstance(value, dict):
            return {key: cleaned(part, name) for key, part in value.items()}
        if isinstance(value, dict):
            return {key: cleaned(part, _last_name(str(key))) for key, part in value.items()}
        if isinstance(value, list):
            return [cleaned(part, name) for part in value]
        if not isinstance(value, str):
            return value
        if name == "command":
            return "not shown"
        if _is_prompt_text(name, value):
            return value if config.log_samples else f"text {xxhash.xxh32_hexdigest(ascii(value).encode())}"
        return _URL_SECRETS.sub("", value) if re.match(r"\w+://", value) else value

    return cleaned(config, "")


def _last_name(key: str) -> str:
    """The last part of a key. A stage's settings may have dotted names."""
    return "template_options" if "template_options." in key else key.rpartition(".")[2]


def _is_prompt_text(name: str, value: str) -> bool:
    if name == "rubric":
        return not isfile(expanduser(value))  # noqa: PTH111, PTH113 - a Path refuses much that a rubric may say
    return name == "template_options" and not re.fullmatch(r"[\w.-]{,16}", value, re.ASCII)  # such as a prompt

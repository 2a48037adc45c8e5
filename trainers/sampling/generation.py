"""The sampling settings that a model's generation config asks for."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from conf.schema import Sampling
from trainers.models import tiny
from trainers.models.files import ModelFiles

_MOST = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1, "repetition_penalty": math.inf}


def own_sampling(files: ModelFiles, given: Sampling, auto: Collection[str]) -> tuple[Sampling, float]:
    """`given` with the model's value for each key in `auto`, and the model's repetition penalty.

    As in `generate`, a model without `do_sample` is greedy, unless a key that only sampling reads is given.
    """
    stored = _stored(files)
    values = {name: stored.get(name) for name in _MOST}
    # Configs hold such values as a top_k of -1, for "off".
    own: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, int | float) and 0 < v <= _MOST[k]}
    penalty = float(own.pop("repetition_penalty", 1))
    own = {name: int(value) if name == "top_k" else float(value) for name, value in own.items()}
    is_asked_to_sample = any(f"sampling.{name}" not in auto for name in ("top_k", "top_p", "min_p"))
    if not is_asked_to_sample and (not stored.get("do_sample") or stored.get("temperature") == 0):
        own["temperature"] = 0.0
    return replace(given, **{name: value for name, value in own.items() if f"sampling.{name}" in auto}), penalty


def _stored(files: ModelFiles) -> dict[str, Any]:
    """Its generation config, or else that of an adapter's base. Older models have these keys in config.json."""
    if files.path == tiny.NAME:
        return {"do_sample": True}
    file = files.file(GENERATION_CONFIG_NAME)
    if not file and files.base() != files:
        return _stored(files.base())
    file = file or files.file("config.json")
    return json.loads(file.read_text(encoding="utf-8")) if file else {}

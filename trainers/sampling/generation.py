"""Reads default sampling settings from a model's generation config."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from conf.schema import Sampling
from trainers.models import tiny
from trainers.models.files import ModelFiles

_MAX = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1, "repetition_penalty": math.inf}


def model_sampling_defaults(files: ModelFiles, given: Sampling, auto: Collection[str]) -> tuple[Sampling, float]:
    """`given` with the model's default for each key in `auto`, and the model's repetition penalty.

    As in `generate`, a model without `do_sample` is greedy, unless the user sets top_k, top_p or min_p.
    """
    stored = _generation_config(files)
    values = {name: stored.get(name) for name in _MAX}
    # Out-of-range values are ignored. Configs use them to turn a setting off, as in top_k=-1.
    defaults: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, int | float) and 0 < v <= _MAX[k]}
    penalty = float(defaults.pop("repetition_penalty", 1))
    defaults = {name: int(value) if name == "top_k" else float(value) for name, value in defaults.items()}
    is_asked_to_sample = any(f"sampling.{name}" not in auto for name in ("top_k", "top_p", "min_p"))
    if not is_asked_to_sample and (not stored.get("do_sample") or stored.get("temperature") == 0):
        defaults["temperature"] = 0.0
    return replace(given, **{name: value for name, value in defaults.items() if f"sampling.{name}" in auto}), penalty


def _generation_config(files: ModelFiles) -> dict[str, Any]:
    """The model's generation config, or that of an adapter's base. Older models keep these keys in config.json."""
    if files.path == tiny.NAME:
        return {"do_sample": True}
    file = files.file(GENERATION_CONFIG_NAME)
    if not file and files.base() != files:
        return _generation_config(files.base())
    file = file or files.file("config.json")
    return json.loads(file.read_text(encoding="utf-8")) if file else {}

"""The model card: the README.md of a saved model. It may be published, so it names no file, address or rubric."""

import re
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from conf.schema import FALLBACK_TEMPLATE, Config, Source
from data.hub import is_hub_id
from data.reading.files import file_format
from data.storage import user_path
from pipeline.config.settings import keys_that_may_change, settings
from pipeline.config.usage import is_used
from pipeline.reporting.pages import template
from pipeline.reporting.results import data_table, held_out_table
from pipeline.runs.summary import Summary

_DATA = ("data.sources.", "data.max_", "data.overlong", "data.chat", "data.template")
_HIDDEN = "not shown"


def is_on_the_hub(path: str | None) -> bool:
    """Whether this is an id of the form owner/name, as opposed to a file or a folder."""
    if not path or "/" not in path or not is_hub_id(path):
        return False
    return not Path(path).exists() and not file_format(Path(path))


def model_card(config: Config, summary: Summary) -> str:
    mode, model, commits = config.mode, config.model, summary.revisions or {}
    is_remote = is_hub_id(model.path) and not user_path(model.path).exists()  # or it could not have been loaded
    base = model.path if is_remote else None
    paths = {
        name: source.path for name, source in config.data.sources.items() if _is_hub_dataset(source, name, summary)
    }
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if mode.trains_reward_model else "text-generation",
        "base_model": base if is_on_the_hub(base) else None,
        "datasets": list(dict.fromkeys(paths.values())),
        "tags": ["preftune", mode.name],
    }
    sections: tuple[str, ...] = ("seed", "mode.", "train.", *_DATA)
    if mode.is_online:
        sections += ("sampling.", "reward.", "teacher.")
    if model.lora.rank:
        sections += ("model.lora.",)
    hub_keys = {*commits, *(f"data.sources.{name}.{key}" for name in paths for key in ("path", "subset", "split"))}
    may_change = keys_that_may_change(config)
    shown = {
        name: str(value) if name in hub_keys or _is_public(value, item) else _HIDDEN
        for name, value, item in settings(config)
        if name.startswith(sections) and value is not None and name not in may_change and is_used(name, config)
    }
    body = template("card.md").render(
        config=config,
        summary=summary,
        base=base,
        revision=commits.get("model.path", model.revision),
        reference=model.reference if "model.reference" in commits else "a local model",
        loss=None if shown.get("mode.loss") == _HIDDEN else mode.loss,
        options={name: value for name, value in config.data.template_options.items() if not _names_a_file(value)},
        paths={name: paths.get(name, "local data") for name in config.data.sources},
        settings=shown.items(),
        data=data_table(summary),
        results=held_out_table(summary),
    )
    return f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value})}---\n\n{body}\n"


def _is_hub_dataset(source: Source, name: str, summary: Summary) -> bool:
    """A relative path looks like a hub id too, and may be gone by now, so this checks which files the run read."""
    read = summary.data.train.sources.get(name) if summary.data else None
    was_local = read and not read.revision and any(Path(file).is_relative_to(str(source.path)) for file in read.files)
    return is_on_the_hub(source.path) and not was_local


def _is_public(value: object, item: Field[Any]) -> bool:
    """Whether a setting is safe to publish: a number, a name that preftune defines, or the name of a layer."""
    if item.metadata.get("choices") or item.name == "targets":
        return True
    if item.name == "loss":
        return ":" not in str(value)
    if item.name == "template":
        return value == FALLBACK_TEMPLATE
    if item.name == "template_options":
        return not _names_a_file(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(part, int | float) for part in parts)


def _names_a_file(value: object) -> bool:
    return bool(re.search(r"(?<![\w<])[~.]*/[\w.-]+/|://", str(value)))

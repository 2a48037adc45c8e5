"""The model card: the README.md of a saved model."""

import re
from pathlib import Path

import yaml

from conf.schema import Config
from data.hub import is_hub_id
from data.reading.files import file_format
from pipeline.config.checks import is_read
from pipeline.config.settings import settings
from pipeline.reporting.pages import as_markdown, template
from pipeline.reporting.results import data_table, held_out_table
from pipeline.runs.summary import Summary

_DATA = ("data.sources.", "data.max_", "data.overlong", "data.chat", "data.template")
_MAY_BE_PATHS = ("path", "eval_path", "reference", "template", "loss", "function", "rubric")


def is_on_the_hub(path: str | None) -> bool:
    """Whether this is an id of the form owner/name, as opposed to a file or a folder."""
    if not path or "/" not in path or not is_hub_id(path):
        return False
    return not Path(path).exists() and not file_format(Path(path))


def model_card(config: Config, summary: Summary) -> str:
    mode, paths = config.mode, {name: source.path for name, source in config.data.sources.items()}
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if mode.name == "reward" else "text-generation",
        "base_model": config.model.path if is_on_the_hub(config.model.path) else None,
        "datasets": [path for path in dict.fromkeys(paths.values()) if is_on_the_hub(path)],
        "tags": ["preftune", mode.name],
    }
    sections: tuple[str, ...] = ("seed", "mode.", "train.", *_DATA)
    if mode.is_online:
        sections += ("sampling.", "reward.")
    if config.model.lora.rank:
        sections += ("model.lora.",)
    shown = [
        (name, str(value))
        for name, value, item in settings(config)
        if name.startswith(sections) and value is not None and not item.metadata.get("free") and is_read(item, mode)
    ]
    body = template("card.md").render(
        config=config,
        summary=summary,
        paths=paths,
        continued=summary.continued and Path(summary.continued.folder).name,
        settings=shown,
        data=data_table(summary),
        results=held_out_table(summary),
    )
    return f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value})}---\n\n{body}\n"


def without_local_paths(card: str, config: Config) -> str:
    """The card with each of the run's files named without its folders. It may be a card that the user has edited."""
    short: dict[str, str] = {}
    for _, value, item in settings(config):
        if item.name in _MAY_BE_PATHS and value and "/" in value and not is_on_the_hub(value):
            if item.name == "rubric" and " " in value and not value.startswith(("/", "~/", "./", "../")):
                continue  # the rubric's own text
            name = _last_name(value)
            short |= {value: name, as_markdown(value): as_markdown(name)}
    if not short:
        return card
    return re.sub("|".join(map(re.escape, sorted(short, key=len, reverse=True))), lambda found: short[found[0]], card)


def _last_name(place: str) -> str:
    """The end of a path, or of an address without the query that may hold a key. A run's model keeps its run's name."""
    path = Path(place.partition("?")[0] if "://" in place else place)
    return f"{path.parent.name}/{path.name}" if path.name in ("model", "adapter", "best") else path.name

"""Writes config.md from the schema's fields and comments: python -m docs.make_config."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from conf import schema

PAGE = Path(__file__).with_name("config.md")
_HEADER = """# Config reference

Set a key as `key=value`, and a preset as `group=name`. These are the schema's defaults; presets in
`conf/` change some, and `preftune --cfg job` shows the result. A key marked * cannot alter the
result, and may change when a run resumes. A key that says "For: ..." is refused unless all of those conditions
hold. `python -m docs.make_config` writes this page from [conf/schema.py](../conf/schema.py).
"""
_SECTIONS = {
    "": schema.Config,
    "mode.": schema.Mode,
    "data.": schema.Data,
    "data.sources.NAME.": schema.Source,
    "data.columns.": schema.Columns,
    "data.votes.": schema.Votes,
    "model.": schema.Model,
    "model.lora.": schema.Lora,
    "train.": schema.Train,
    "sampling.": schema.Sampling,
    "reward.": schema.Reward,
    "reward.terms.NAME.": schema.Term,
    "agent.": schema.Agent,
    "teacher.": schema.Teacher,
    "generate.": schema.Generate,
    "plan.": schema.Hardware,
    "wandb.": schema.Wandb,
    "hub.": schema.Hub,
}


def _rows(prefix: str, section: Any) -> Iterator[str]:
    """Raises KeyError for a key without a comment."""
    found = re.findall(r"^    # (.+)\n    (\w+): (.+?) =", inspect.getsource(section), re.MULTILINE)
    comments = {name: (comment, kind) for comment, name, kind in found}
    for item in fields(section):
        (comment, kind), default, rules = comments[item.name], getattr(section(), item.name), item.metadata
        if is_dataclass(default) and not rules:
            continue
        kind = ", ".join(json.dumps(choice).strip('"') for choice in rules.get("choices", ())) or kind
        if condition := rules.get("used_when"):
            comment += f" For: {'; '.join(part.purpose for part in condition.parts)}."
        shown = default if isinstance(default, str) else json.dumps(default, default=lambda section: {})
        mark = " *" if rules.get("may_change_on_resume") else ""
        cells = [f"`{prefix}{item.name}`{mark}", kind.removesuffix(" | None"), f"`{shown}`"]
        yield f"| {' | '.join(cells)} | {comment.replace('<', '&lt;')} |"


def render() -> str:
    parts = [_HEADER]
    for prefix, section in _SECTIONS.items():
        table = ["| Key | Values | Default | Meaning |", "|---|---|---|---|", *_rows(prefix, section)]
        parts.append(f"## {prefix.rstrip('.') or 'Top level'}\n\n" + "\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

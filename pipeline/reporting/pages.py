"""The templates of the report and the model card, which escape a user's text as HTML or as Markdown."""

import re
from functools import cache

import jinja2

from pipeline.process.console import cell_text, printable


def as_markdown(value: object) -> str:
    """A value as one line of text, with whatever Markdown or HTML would act on escaped."""
    return re.sub(r"([\\`*\[\]<>|&$~#!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(printable(cell_text(value)).split()))


def _as_html(value: object) -> object:
    return value if hasattr(value, "__html__") else printable(cell_text(value))  # autoescaping follows


@cache
def template(name: str) -> jinja2.Template:
    html = name.endswith(".html")
    return jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.reporting"),
        autoescape=html,
        finalize=_as_html if html else as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)

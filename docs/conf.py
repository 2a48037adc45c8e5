"""Sphinx's settings for `make docs`. The README is the site's first page, and its links order the others."""

import re
from typing import Any

project = html_title = "preftune"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "benchmarks/README.md", "docs/*.md", "docs/reference.rst"]
html_theme = "furo"
html_show_copyright = html_show_sourcelink = html_copy_source = False
myst_heading_anchors = 3
default_role = "code"  # docstrings quote with single backticks
autodoc_member_order = "bysource"
autodoc_typehints = "none"
smartquotes = False


def _add_contents(app: Any, name: str, source: list[str]) -> None:
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((docs/.*?)\.md\)", source[0], re.MULTILINE)
        entries = [*pages, "docs/reference", "CHANGELOG", "CONTRIBUTING", "benchmarks/README"]
        source[0] += "\n".join(["\n```{toctree}\n:hidden:\n", *entries, "```\n"])


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)

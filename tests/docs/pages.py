"""The README and the pages under docs/, as text and as fenced blocks."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
_TITLE = re.compile(r'title="(.+)"')
_FIRST_LINE = re.compile(r"# ([\w./-]+\.\w+)\n")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    file: str | None  # the name under which the reader saves it


def tokens(path):
    """A page's tokens, with those inside its paragraphs and cells."""
    for token in MarkdownIt().enable("table").parse(path.read_text()):
        yield token
        yield from token.children or []


def blocks(path):
    for token in tokens(path):
        if token.type == "fence":
            named = _TITLE.search(token.info) or _FIRST_LINE.match(token.content)
            place = f"{path.name}, line {token.map[0] + 1}"
            yield Block(place, token.info.partition(" ")[0], token.content, named and named[1])

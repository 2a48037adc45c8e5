"""What the docs point to and quote: links, messages and settings."""

import ast
import re
from itertools import pairwise

import pytest

from conf.schema import Config
from pipeline.config.keys import find_key
from tests.docs.pages import PAGES, tokens
from tests.support import ROOT

OTHERS = [ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md")]
SOURCES = [
    path for name in ("conf", "data", "pipeline", "preftune", "trainers") for path in ROOT.glob(f"{name}/**/*.py")
]


def anchors(path):
    """Those that GitHub gives the page's headings."""
    titles = [token for before, token in pairwise(tokens(path)) if before.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def links(path):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(path)]
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", [*PAGES.values(), *OTHERS], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(page))) == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= set(links(PAGES["README.md"]))


def test_the_pages_that_the_source_names_exist():
    files = [*SOURCES, *(ROOT / "conf").rglob("*.yaml")]
    assert {page for path in files for page in re.findall(r"docs/([\w-]+\.md)", path.read_text())} <= PAGES.keys()


@pytest.mark.parametrize("page", PAGES)
def test_the_settings_in_the_text_exist(page):
    sections = "|".join(vars(Config()))
    for token in tokens(PAGES[page]):
        if token.type == "code_inline":
            for key in re.findall(rf"(?:^|[ '+])((?:{sections})\.[\w.]+)=", token.content):
                find_key(key)


def test_each_message_under_troubleshooting_is_in_the_source():
    def texts(path):
        """A file's strings but its docstrings, with ... for each value that is filled in."""
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value

    source = "\0".join(text for path in SOURCES for text in texts(path))
    cells = re.findall(r"^\| (`.*?) \|", PAGES["troubleshooting.md"].read_text(), re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall(r"`(.+?)`", cell)]
    assert quoted and [message for message in quoted if message not in source] == []

"""The site of `make docs`."""

import subprocess
import sys

import pytest

import data
import preftune
from tests.docs.pages import PAGES
from tests.support import ROOT


@pytest.mark.slow
def test_the_site_builds_without_warnings_and_finds_every_page_and_public_name(tmp_path):
    options = ["--fail-on-warning", "--quiet", "--conf-dir", ROOT / "docs"]
    subprocess.run([sys.executable, "-m", "sphinx", *options, ROOT, tmp_path], check=True)
    index = (tmp_path / "searchindex.js").read_text()
    assert [name for name in (*PAGES, *preftune.__all__, *data.__all__) if f'{name}"' not in index] == []

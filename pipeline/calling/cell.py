"""A run's report as the output of a notebook's cell."""

import base64
import gzip
import html
from functools import cache
from pathlib import Path

from pipeline.reporting.report import plotly_script, report_page

_STYLE = "width: 100%; height: 720px; border: 0; resize: vertical; background: white"
# This script replaces plotly.js in the page. It decompresses plotly.js, and then runs the scripts that came after it.
_UNPACK = """addEventListener('DOMContentLoaded', async () => {
  const packed = new Blob([Uint8Array.from(atob('PACKED'), letter => letter.charCodeAt(0))]);
  const plotly = await new Response(packed.stream().pipeThrough(new DecompressionStream('gzip'))).text();
  for (const text of [plotly, ...[...document.querySelectorAll('script[type=later]')].map(script => script.text)])
    document.body.append(Object.assign(document.createElement('script'), {text}));
});"""


def report_frame(folder: Path) -> str:
    return page_frame(report_page(folder))


def page_frame(report: str) -> str:
    """The report in a sandboxed frame, where it can reach neither the notebook nor the network.

    A notebook stores each output, so plotly.js goes in compressed.
    """
    before, plotly, after = report.partition(plotly_script())
    page = before + (_unpacker() if plotly else "") + after.replace("<script>", "<script type=later>")
    return f'<iframe title="Report" sandbox="allow-scripts" style="{_STYLE}" srcdoc="{html.escape(page)}"></iframe>'


@cache
def _unpacker() -> str:
    return _UNPACK.replace("PACKED", base64.b64encode(gzip.compress(plotly_script().encode(), 6, mtime=0)).decode())

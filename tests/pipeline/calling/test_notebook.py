"""The calls in a real kernel, and a run's report in a real browser."""

import json
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

import preftune
from tests.support import ROOT, environment

EXAMPLE = ROOT / "examples" / "preferences.ipynb"
INTERRUPTED = """
import asyncio, os, signal
asked = []
async def slow(prompts, replies):
    asked.append(await asyncio.sleep(0))
    if len(asked) == 1:
        os.kill(os.getpid(), signal.SIGINT)
    return [len(reply) for reply in replies]
try:
    preftune.train("mode=grpo", MODEL, *SETTINGS, *short, data=questions, reward=slow, run_dir="stopped")
except KeyboardInterrupt:
    print("The kernel lives:", preftune.load("stopped").summary["status"])
"""


def test_the_example_stores_no_outputs():
    cells = nbformat.read(EXAMPLE, 4).cells
    assert [cell.outputs for cell in cells if cell.get("outputs") or cell.get("execution_count")] == []


@pytest.mark.slow
def test_the_example_runs_in_a_kernel_with_one_bar_for_each_call(tmp_path):
    notebook = nbformat.reads(EXAMPLE.read_text().replace("model=smollm2", "model=tiny"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    homes = {name: str(tmp_path / name) for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "IPYTHONDIR")}
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment(**homes))
    training = [cell for cell in notebook.cells if cell.cell_type == "code" and "preftune.train(" in cell.source]
    for cell in training:
        (bar,) = [output for output in cell.outputs if output.output_type == "display_data"]
        assert "<progress" in bar.data["text/html"]
    printed = "".join(output.get("text", "") for cell in training for output in cell.outputs)
    assert "Results are in" in printed and "The kernel lives: interrupted" in printed
    assert "\x1b[?25l" not in printed  # a terminal's live display
    (shown,) = next(cell for cell in notebook.cells if cell.source == "run").outputs
    assert shown.data["text/html"].startswith("<iframe")


@pytest.mark.slow
def test_the_report_draws_in_its_frame_and_cannot_reach_the_notebook(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    folder = shutil.copytree(ROOT / "tests" / "released" / "v1" / "runs" / "finished", tmp_path / "run")
    text = '"></iframe><script>document.title = "changed"</script> &amp;'
    summary = json.loads((folder / "summary.json").read_text())
    summary["replies"] = [{"prompt": text, "before": "a", "after": "b"}]
    (folder / "summary.json").write_text(json.dumps(summary))
    output, errors = preftune.load(folder)._repr_html_(), []
    assert len(output) < 2_500_000
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("pageerror", errors.append)
        page.set_content(f"<title>notebook</title>{output}")
        (frame,) = page.main_frame.child_frames
        frame.wait_for_selector(".chart svg")
        assert text in frame.text_content("body") and (page.title(), errors) == ("notebook", [])
        assert frame.evaluate("try { parent.document.title } catch (error) { error.name }") == "SecurityError"

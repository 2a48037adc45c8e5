"""The calls in a real kernel, and a run's report in a real browser."""

import json
import shutil
from unittest.mock import patch

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

import preftune
from tests.support import ROOT, environment
from tests.tiny import TOKENIZER
from tests.trainers.memory.shapes import write_config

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


SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("sizes", "more"), [pytest.param(SMOLLM2, [], marks=pytest.mark.slow), ({}, ["model.quantization=nf4"])]
)
def test_the_example_fits_a_free_t4_with_its_own_model_or_an_8b_one(sizes, more, tmp_path):
    model = write_config(tmp_path / "model", **sizes)
    TOKENIZER.save_pretrained(tmp_path / "model")  # it has a token for each byte, so no example gets shorter
    names, wanted = {}, ("import preftune", "def ", "preftune.train(")
    with patch("preftune.train") as recorded:
        for cell in nbformat.read(EXAMPLE, 4).cells:
            if cell.cell_type == "code" and any(text in cell.source for text in wanted):
                exec(cell.source.replace("model=smollm2", model), names)
    calls = [call for call in recorded.call_args_list if "task=plan" not in call.args]
    assert len(calls) == 3 and {"plan.gpu_gb=16", "train.precision=fp16"} < set(names["T4"])
    for number, (given, options) in enumerate(calls if sizes else calls[:1]):
        options = options | {"run_dir": tmp_path / f"plan-{number}"}
        plan = preftune.train(*names["T4"], *given, *more, **options).summary["plan"]
        assert plan["fits"] and not plan["marginal"] and 0 < plan["host_gb"] < 0.8 * 13


@pytest.mark.slow
def test_the_example_runs_in_a_kernel_with_one_bar_for_each_call(tmp_path):
    notebook = nbformat.reads(EXAMPLE.read_text().replace("model=smollm2", "model=tiny"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    homes = {name: str(tmp_path / name) for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "IPYTHONDIR")}
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment(**homes))
    training = [cell for cell in notebook.cells if cell.cell_type == "code" and "preftune.train(" in cell.source]
    for cell in (cell for cell in training if "task=plan" not in cell.source):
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

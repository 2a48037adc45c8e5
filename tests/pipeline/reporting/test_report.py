"""report.html, in a browser where there is one, and the model card."""

import json
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from transformers import AutoModelForCausalLM

from data.errors import UserError
from pipeline.reporting.charts import charts, downsample
from pipeline.reporting.comparison import swept_settings
from pipeline.reporting.report import report_page, write_report
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Summary
from tests.support import configure, launch, pair_rows, plain_log_prob, run_in_process, snapshot, write_rows
from trainers.models import tiny

pytestmark = pytest.mark.xdist_group("report")  # the runs and the browser are made once
MARKUP = "</pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>{{ 7 * 7 }}"
ODD_NAME = "<img src=x>_a_.jsonl"
CHARTS = ["Loss", "Rewards", "Margin", "Accuracy", "Log-probabilities", "Gradient norm"]
CHARTS += ["Learning rate", "Speed (tokens per second)", "Memory (GB)"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A sweep of two DPO jobs, whose held-out pairs are the wrong way round, an iterative run and one of GRPO."""
    root = tmp_path_factory.mktemp("runs")
    rows = [row | {"prompt": MARKUP + row["prompt"]} for row in pair_rows(16)]
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[:12]]
    data = [
        f"data.path='{write_rows(root / ODD_NAME, rows)}'",
        f"data.eval_path={write_rows(root / 'test.jsonl', flipped)}",
    ]
    usual = ["model=tiny", "data=local", *data, "train.lr=1e-3", "sampling.max_new_tokens=4", f"cache_dir={root}"]
    usual += ["train.epochs=1", "data.chat=false"]
    launch(root, "-m", *usual, "mode.beta=0.5,0.05", "run_dir=sweep")
    rounds = ["mode=iterative", "reward=function", "reward.function=tests.rewards:letters", "mode.rounds=2"]
    write_report(run_in_process(root / "rounds", *usual, *rounds).folder)
    grpo = ["mode=grpo", *rounds[1:3], "mode.samples=2", "mode.beta=0.1", "train.eval_every=1"]
    write_report(run_in_process(root / "grpo", *usual, *grpo).folder)
    return root


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a report. It must ask for nothing but itself, and log no error, as a blocked request would."""
    context, pages, requests, errors = browser.new_context(offline=True), [], [], []

    def open_report(folder, width=1280):
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.set_viewport_size({"width": width, "height": 900})
        pages.append((folder / "report.html").as_uri())
        page.goto(pages[-1])
        page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(x => x.querySelector('.trace'))")
        return page

    yield open_report
    context.close()
    assert ([page.rpartition("/")[2] for page in requests], errors) == (["report.html"] * len(pages), [])


def drawn(page):
    """Each chart's title, with the points of each of its lines that is on the page."""
    script = """places => places.map(place => [place.previousElementSibling.textContent,
        place.data.slice(0, place.querySelectorAll('.scatterlayer .trace').length).map(line => [line.x, line.y])])"""
    return dict(page.locator(".chart").evaluate_all(script))


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def test_a_runs_charts_draw_without_the_network_and_its_text_stays_text(root, visit):
    page = visit(folder := root / "sweep" / next(path.name for path in (root / "sweep").glob("*0.5*")))
    curves, metrics = drawn(page), lines(folder)
    assert list(curves) == CHARTS
    assert curves["Loss"] == [
        [[1, 2], [line["train/loss"] for line in metrics[1:]]],
        [[0, 2], [line["eval/loss"] for line in metrics[::2]]],
    ]
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0
    assert sum(MARKUP in text for text in page.locator("pre").all_inner_texts()) == 1 + 10
    assert "The held-out loss is rising" in page.locator(".note h3").all_inner_texts()


def test_an_iterative_runs_report_plots_reward_against_kl_and_fits_a_phone(root, visit):
    page = visit(root / "rounds", width=360)
    rounds = [entry["eval"] for entry in json.loads((root / "rounds" / "summary.json").read_text())["rounds"]]
    assert drawn(page)["Held-out reward against KL"] == [[[r["kl"] for r in rounds], [r["reward"] for r in rounds]]]
    assert page.get_by_text("after", exact=True).count() == 5
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_grpo_runs_report_plots_reward_against_kl_and_keeps_the_two_kinds_of_kl_apart(root, visit):
    page, metrics = visit(root / "grpo"), lines(root / "grpo")
    curves = drawn(page)

    def logged(name):
        return [[line[key] for line in metrics if name in line] for key in ("step", name)]

    assert curves["Held-out reward against KL"] == [[logged("eval/kl")[1], logged("eval/reward")[1]]]
    assert curves["Reward"] == [logged("train/reward"), logged("eval/reward")] and logged("eval/reward")[0] == [0, 1, 2]
    assert curves["KL (nats per token)"] == [logged("train/kl")] and "KL" not in curves
    assert curves["Entropy (nats per token)"] == [logged("train/entropy")]
    assert page.get_by_text("after", exact=True).count() == 5


def test_a_sweeps_report_lays_the_jobs_over_each_other_and_tables_what_differs(root, visit):
    page = visit(root / "sweep")
    table = [row.split("\t")[:3] for row in page.locator("table").first.inner_text().splitlines()]
    assert table == [["job", "mode.beta", "status"], ["1", "0.05", "finished"], ["2", "0.5", "finished"]]
    assert len(drawn(page)["Rewards: chosen"]) == 4


def test_a_staged_run_has_one_report_with_each_stages_own_charts_in_order(root, visit, tmp_path):
    stages = {"iterative": root / "rounds", "dpo": next((root / "sweep").glob("*0.5*"))}
    for name, folder in stages.items():
        shutil.copytree(folder, tmp_path / name)
    (tmp_path / "stages.json").write_text(json.dumps({"format_version": 1, "stages": [*stages, "kto"]}))
    before = snapshot(tmp_path)
    text = report_page(tmp_path)
    assert snapshot(tmp_path) == before
    write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == text
    page = visit(tmp_path)
    headings = page.locator(".stage > summary").all_inner_texts()
    assert headings == ["Stage 1: iterative finished", "Stage 2: dpo finished"]
    for stage, folder in zip(page.locator(".stage").all(), stages.values(), strict=True):
        assert drawn(stage)["Loss"][0][1] == [line["train/loss"] for line in lines(folder)[1:]]


def test_the_most_wrong_pair_is_the_one_that_plain_forward_passes_find(root):
    (folder,) = (root / "sweep").glob("*0.5*")
    models = (
        AutoModelForCausalLM.from_pretrained(folder / "model"),
        tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config()),
    )
    encode = tiny.tiny_tokenizer().encode

    def reward(row, side):
        now, before = (plain_log_prob(m, encode(row["prompt"]), [*encode(row[side])[1:], 2]).item() for m in models)
        return 0.5 * (now - before)

    margins = {row["prompt"]: reward(row, "chosen") - reward(row, "rejected") for row in lines(root, "test.jsonl")}
    wrong = lines(folder, "held_out.jsonl")
    assert [case["margin"] for case in wrong] == pytest.approx(sorted(margins.values())[:10], abs=1e-3)
    assert wrong[0]["prompt"] == "<|begin|>" + min(margins, key=margins.get)


def test_a_run_that_is_still_going_has_a_report_too(root, tmp_path):
    shutil.copytree(root / "rounds", folder := tmp_path / "run", ignore=shutil.ignore_patterns("report.html"))
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"status": "running", "rounds": [], "eval": {}}))
    (folder / "metrics.jsonl").write_text('{"step": 1, "train/loss": 0.625}\n{"step": 2, "tra')
    launch(tmp_path, "task=report", "run_dir=run")
    page = (folder / "report.html").read_text()
    assert ">running</span>" in page and '"y": [0.625]' in page


def test_a_runs_warnings_are_in_its_report_as_text(root, tmp_path):
    shutil.copytree(root / "rounds", tmp_path / "run")
    path = tmp_path / "run" / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warnings": ["The <loss> was edited."]}))
    write_report(tmp_path / "run")
    assert "The &lt;loss&gt; was edited." in (tmp_path / "run" / "report.html").read_text()


def test_a_folder_without_a_run_and_a_report_of_the_users_own_are_refused(root, tmp_path):
    with pytest.raises(UserError, match="holds no run and no sweep"):
        write_report(tmp_path)
    (tmp_path / ".lock").touch()
    with pytest.raises(UserError, match="has not reached training"):
        write_report(tmp_path)
    shutil.copytree(root / "rounds", tmp_path / "run")
    (tmp_path / "run" / "report.html").write_text("my notes")
    with pytest.raises(UserError, match="was not written by preftune"):
        write_report(tmp_path / "run")
    assert (tmp_path / "run" / "report.html").read_text() == "my notes"


@pytest.mark.parametrize(("processor", "counts"), [("iter_dpo", [2, 2]), ("rs", [1, 2]), ("labels", [2, 1])])
def test_a_held_out_figure_of_another_kind_is_not_drawn_beside_trainings(processor, counts, tmp_path):
    config = configure("experiment=imdb_sentiment", f"mode.processor={processor}")
    line = dict.fromkeys(["step", "train/loss", "eval/loss", "train/kl", "eval/kl"], 1)
    assert [len(chart["data"]) for chart in charts([StoredRun(tmp_path, config, Summary(), [line])])] == counts


def test_a_sweep_over_datasets_names_them_in_one_column(tmp_path):
    jobs = [StoredRun(tmp_path, configure(f"data={name}"), Summary()) for name in ("hh", "[hh,shp]")]
    assert swept_settings(jobs) == [{"data": "hh"}, {"data": "hh, shp"}]


def test_a_long_curve_keeps_its_ends_and_its_spikes():
    whole = [(step, {1234: 9, 2345: -9}.get(step, step % 2)) for step in range(1, 4001)]
    curve = downsample(whole)
    assert {whole[0], (1234, 9), (2345, -9), whole[-1]} <= set(curve) <= set(whole) and len(curve) <= 802


def test_the_slider_smooths_a_noisy_curve_to_its_trend_and_the_best_step_is_marked(root, visit, tmp_path):
    folder = shutil.copytree(next((root / "sweep").glob("*0.5*")), tmp_path / "run")
    noisy = [{"step": at, "train/loss": at / 100 + (-1) ** at, "train/learning_rate": 1 / at} for at in range(1, 201)]
    write_rows(folder / "metrics.jsonl", noisy)
    summary = json.loads((folder / "summary.json").read_text())
    summary["best"] = {"step": 70, "metric": "eval/loss", "value": 0.25, "eval": {"loss": 0.25}}
    (folder / "summary.json").write_text(json.dumps(summary))
    write_report(folder)
    page = visit(folder)
    logged, (steps, smoothed) = drawn(page)["Loss"]
    assert logged[1] == [line["train/loss"] for line in noisy] and len(drawn(page)["Learning rate"]) == 1
    assert smoothed[30:-30] == pytest.approx([step / 100 for step in steps[30:-30]], abs=1e-4)
    assert page.evaluate("document.querySelector('.chart').layout.shapes[0].x0") == 70
    assert page.get_by_text("The best eval/loss was 0.25").count() == 1
    page.locator(".slider input").fill("0")
    assert drawn(page)["Loss"] == [logged]


def test_held_out_accuracy_has_wilsons_interval_and_pairs_of_one_prompt_count_once(run, tmp_path):
    def interval(rows):
        result = run(f"data.eval_path={write_rows(tmp_path / f'{len(rows)}.jsonl', rows)}", "train.max_steps=1")
        (chart,) = (chart for chart in charts([StoredRun.read(result.folder)]) if chart["title"] == "Accuracy")
        return chart["data"][-1]["customdata"][0]

    # Before training the accuracy is 0.5. For 5 of 10, tables of Wilson's interval give 0.2366 to 0.7634.
    assert interval(pair_rows(10)) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    twice = [row | {"rejected": row["rejected"] + end} for row in pair_rows(10) for end in ("", "!")]
    assert interval(twice) == pytest.approx((0.2366, 0.7634), abs=1e-4)


def test_the_model_card_gives_the_base_the_data_the_settings_and_the_results(root):
    (folder,) = (root / "sweep").glob("*0.5*")
    _, header, body = (folder / "model" / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["tags"] == ["preftune", "dpo"] and "datasets" not in header
    page = MarkdownIt("js-default", {"html": True}).render(body)
    cells = page.replace("</td>\n<td>", "|")
    assert "Base model:</strong> tiny" in page and "_a_.jsonl" not in page
    assert f"loss|0.6931|{lines(folder)[-1]['eval/loss']:.4f}" in cells and "local|training|16|16|none" in cells
    assert "mode.beta|0.5" in cells and "data.sources.local.split|not shown" in cells
    assert "mode.rounds" not in cells

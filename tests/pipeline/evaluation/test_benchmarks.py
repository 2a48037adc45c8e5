"""`benchmarks` on local task files, against lm-eval's own wrapper of transformers."""

import signal
import sys

import pytest
import yaml

from data.errors import UserError
from pipeline.reporting.report import report_page
from pipeline.reporting.verdict import verdict
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Benchmark
from tests.support import Result, launch, phrase, run_in_process, write_rows
from tests.teachers import write_model

slow = pytest.mark.slow
ROWS = [
    {"question": phrase(at, 2 + at * 3), "options": [phrase(at + n, 1 + n) for n in range(3)], "right": at % 3}
    for at in range(12)
]
ASKED = {"doc_to_text": "{{question}}:", "doc_to_target": "{{options[right]}}"}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "right"},
    "cloze": {"output_type": "loglikelihood", "num_fewshot": 1, "fewshot_split": "test"},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "free": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context is shorter than the longest questions."""
    return write_model(tmp_path_factory.mktemp("model"), 1, max_position_embeddings=128)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = {"data_files": {"test": str(write_rows(folder / "rows.jsonl", ROWS))}, "cache_dir": str(folder / "cache")}
    for name, own in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | ASKED | own))
    return {name: str(folder / f"{name}.yaml") for name in TASKS}


def by_lm_eval(model, files, limit=None):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    peer, manager = HFLM(str(model), device="cpu", dtype="float32"), TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(peer, tasks=files, limit=limit, task_manager=manager, bootstrap_iters=2)
    values = {f"{task}/{key}": value for task, own in found["results"].items() for key, value in own.items()}
    return {name.removesuffix(",none"): value for name, value in values.items() if name.endswith(",none")}


def values(results):
    return {name: own["value"] for name, own in results.items()}


def without_errors(results):
    return {name: value for name, value in results.items() if not name.endswith("_stderr")}


def test_each_kind_of_task_scores_as_in_lm_eval(model, files, tmp_path):
    given = (f"model.path={model}", f"benchmarks=[{','.join(files.values())}]", "benchmark_limit=10")
    result = run_in_process(tmp_path / "run", "task=eval", *given, "train.precision=fp32", f"cache_dir={tmp_path}")
    expected, line = by_lm_eval(model, list(files.values()), 10), result.lines()[0]
    assert values(result.summary["benchmarks"]) == pytest.approx(without_errors(expected), rel=1e-4)
    assert line["eval/choice/acc"] == expected["choice/acc"] > 0
    assert line["eval/choice/acc_stderr"] == pytest.approx(expected["choice/acc_stderr"])


@slow
def test_training_is_unchanged_and_is_measured_before_and_after(run, model, files):
    given = ("mode=sft", f"model.path={model}", "train.lr=1e-2", "train.eval_every=1")
    plain, result = run(*given), run(*given, f"benchmarks=[{files['choice']},{files['text']}]")
    assert result.curve() == plain.curve() and len(result.curve("eval/choice/acc")) == 2
    for name, weights in (("benchmarks_before", model), ("benchmarks", result.folder / "model")):
        expected = without_errors(by_lm_eval(weights, [files["choice"], files["text"]]))
        assert values(result.summary[name]) == pytest.approx(expected, rel=1e-4)
    assert "95% interval" in report_page(result.folder).partition("<h2>Benchmarks</h2>")[2]

    stored = StoredRun.read(result.folder)
    for after, said in (
        (0.5, "worse on benchmarks: choice/acc went from 0.8 to 0.5"),
        (0.6, "No benchmark got clearly worse"),
    ):
        stored.summary.benchmarks_before["choice/acc"] = Benchmark(0.8, 0.1, True)
        stored.summary.benchmarks["choice/acc"] = Benchmark(after, 0.1, True)
        assert said in verdict(stored)


@slow
def test_a_resumed_run_keeps_the_results_from_before_its_first_step(run, stop_at, model, files, pairs):
    given = ("mode=sft", f"model.path={model}", f"benchmarks=[{files['text']}]", "metric=eval/text/bits_per_byte")
    given += ("train.eval_every=1", "train.max_steps=3", f"data.eval_path={pairs}")
    stop_at(2, *given, number=signal.SIGTERM)
    resumed, whole = run(*given, folder="stopped").summary, run(*given).summary
    assert resumed["benchmarks_before"] == whole["benchmarks_before"] != whole["benchmarks"] == resumed["benchmarks"]


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_share_the_questions(model, files, tmp_path, parallel):
    given = ("task=eval", f"model.path={model}", f"benchmarks=[{','.join(files.values())}]", "train.precision=fp32")
    launch(tmp_path, *given, f"parallel={parallel}", "run_dir=two", ranks=2)
    expected = without_errors(by_lm_eval(model, list(files.values())))
    assert values(Result(tmp_path / "two").summary["benchmarks"]) == pytest.approx(expected, rel=1e-4)


@slow
def test_a_task_that_cannot_be_loaded_is_refused_before_training(run, tmp_path, monkeypatch):
    (tmp_path / "broken.yaml").write_text("task: [")
    for name, message in (("hellaswagg", "hellaswag"), ("no.yaml", "not a file"), (tmp_path / "broken.yaml", "loaded")):
        with pytest.raises(UserError, match=message):
            run(f"benchmarks=[{name}]", folder="refused")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match=r"preftune\[benchmarks\]"):
        run("benchmarks=[hellaswag]", folder="refused")
    assert not (tmp_path / "refused" / "metrics.jsonl").exists()

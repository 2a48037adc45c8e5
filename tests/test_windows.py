"""The product under the rules of tests/harness/windows.py. No test has run on Windows itself."""

import errno
import signal
import subprocess
from datetime import date
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from data import storage
from data.tokens.completion_text import Reasoning
from data.tokens.template import _dated
from tests.support import REWARDS, ROOT, Result, launch, pair_rows, write_rows
from tests.trainers.models.test_token_rows import LORA, base_model
from tests.trainers.rewards.samples import make_episode
from trainers.rewards import equality
from trainers.rewards.answers import KnownAnswer

WINDOWS = ROOT / "tests" / "harness" / "windows.py"
TINY = ("model=tiny", "data.path=rows.jsonl", "train.batch_size=2", "train.show_replies=0", "train.lr=1e-3")
SAMPLED = (*TINY, "train.max_steps=2", "sampling.max_new_tokens=3", "mode.samples=2", "reward=function")
STOPPED_AND_RESUMED = """
import signal, sys
from pathlib import Path
import preftune

def stop(step, metrics, model):
    if step == 3 and Path("stop").exists():
        Path("stop").unlink()
        signal.raise_signal(signal.SIGBREAK)

signal.signal(signal.SIGBREAK, lambda *_: None)
settings = [*sys.argv[1:], "train.max_steps=4", "train.save_every=1", "train.log_every=1", "train.eval_every=3"]
try:
    preftune.train(*settings, "data.path=missing.csv")
except preftune.UserError as error:
    print(error)
preftune.train(*settings, callbacks=[stop], run_dir="whole")
Path("stop").touch()
try:
    preftune.train(*settings, callbacks=[stop], run_dir="résumé")
except KeyboardInterrupt as error:
    print(error)
preftune.train(*settings, callbacks=[stop], run_dir="résumé")
"""


@pytest.fixture
def on_windows(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [row | {"chosen": f"{row['chosen']} 好"} for row in pair_rows(24)])
    return lambda *arguments, script=ROOT / "train.py": launch(tmp_path, str(script), *arguments, script=WINDOWS)


def test_a_refused_run_leaves_nothing_and_one_stopped_by_ctrl_break_resumes_exactly(on_windows, tmp_path):
    (script := tmp_path / "script.py").write_text(STOPPED_AND_RESUMED, encoding="utf-8")
    printed = on_windows(*TINY, script=script).stdout
    assert "missing.csv does not exist" in printed and not any((tmp_path / "outputs").iterdir())
    assert "Saved step 3" in printed
    assert Result(tmp_path / "résumé").lines() == Result(tmp_path / "whole").lines()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", *SAMPLED, "mode=grpo", f"reward.function={REWARDS}:letters,{REWARDS}:noisy"),
        (*SAMPLED, "mode=iterative", "mode.rounds=2", "mode.prompts=4", f"reward.function={REWARDS}:letters"),
        (*TINY, "stages=[sft,dpo]", "train.max_steps=2", "train.keep_best=true", "train.eval_every=1"),
    ],
    ids=["a sweep of grpo", "iterative", "stages with a best model"],
)
def test_each_kind_of_run_finishes(arguments, on_windows, tmp_path):
    on_windows(*arguments, "run_dir=run")
    runs = [Result(file.parent) for file in (tmp_path / "run").rglob("summary.json")]
    assert runs and all(run.summary["status"] == "finished" and run.weights() for run in runs)


@pytest.mark.slow
def test_the_math_worker_keeps_its_time_limit(monkeypatch, caplog):
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda line, **given: start([*line[:1], WINDOWS, *line[2:]], **given))
    monkeypatch.setattr(equality, "CPU_SECONDS", 3.0)
    monkeypatch.delattr(signal, "SIGPROF")
    term = KnownAnswer("gold", equality.MathEquality(), Reasoning())
    assert term([make_episode(r"\boxed{9^{9^{9^{9}}}}", gold=3), make_episode("3.0", gold=3)]) == [0, 1]
    assert "gets 0 if it takes over 3 s" in caplog.text


def test_a_write_waits_for_a_program_that_has_the_file_open(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(errno.EACCES, "in use")], Path.replace

    def replace_unless_open(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    storage.write_text(tmp_path / "it", "new")
    assert (tmp_path / "it").read_text() == "new" and not refusals


def test_a_full_disk_is_known_by_windows_words():
    assert storage.is_disk_full(RuntimeError("I/O error: There is not enough space on the disk. (os error 112)"))


def test_a_template_gets_a_date_without_padding():
    class Date(date):
        def strftime(self, code):
            if "-" in code:
                raise ValueError("Invalid format string")
            return super().strftime(code)

    source = _dated("%-d %d %-H %-b", Date(2026, 3, 5))
    assert all(f"replace({pair})" in source for pair in ("'%-d', '5'", "'%d', '05'", "'%-H', '0'", "'%-b', 'Mar'"))


@pytest.mark.slow
def test_token_rows_and_unused_tensors_are_saved_without_replacing_a_mapped_file(on_windows, tmp_path):
    file = f"{base_model(tmp_path)}/model.safetensors"
    save_file(load_file(file, backend="pread") | {"mtp.weight": torch.ones(2)}, file, {"format": "pt"})
    on_windows("model.path=base", "data.max_examples=4", *LORA, "run_dir=run")
    assert "mtp.weight" in Result(tmp_path / "run").weights()

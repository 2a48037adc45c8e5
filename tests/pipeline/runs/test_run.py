"""What a run writes stays whole, valid and its own, and repeating its command cleans up after a killed process."""

import json
import math
import os
import shutil
import threading

import pytest

from data.locks import FolderLost
from pipeline.runs.metrics import MetricsFile
from pipeline.runs.run import open_run
from pipeline.runs.state import TrainState
from tests.hooks import CALLBACK, after_steps
from tests.pipeline.whole_job import whole_job
from tests.support import configure, snapshot
from trainers.distributed.ranks import join_ranks
from trainers.training.writing import DeferredWriter

FILES = ("summary.json", "metrics.jsonl", "replies.jsonl")


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"a bare {name}"))


@pytest.mark.parametrize(
    "settings",
    [["train.max_steps=2"], ["train.max_steps=3", "train.log_every=9", "train.save_every=1"]],
    ids=["metrics", "checkpoint"],
)
def test_a_run_whose_folder_is_removed_and_reused_writes_nothing_more(run, tmp_path, settings, monkeypatch):
    folder, theirs, replaced, write = tmp_path / "shared", {}, threading.Event(), DeferredWriter.write_tensors
    monkeypatch.setattr(DeferredWriter, "write_tensors", lambda writer: replaced.wait(30) and write(writer))

    def replace_the_run(model):
        folder.rename(tmp_path / "trash")
        shutil.copytree(tmp_path / "trash", folder)
        theirs.update(snapshot(folder))
        replaced.set()

    with after_steps(1, replace_the_run), pytest.raises(FolderLost, match="shared was removed or moved"):
        run("mode=sft", *settings, CALLBACK, folder="shared")
    assert snapshot(folder) == theirs


def test_repeating_the_command_writes_a_lost_report_and_removes_partial_copies(tmp_path):
    whole_job(tmp_path, "run_dir=run")
    folder, scratch = tmp_path / "run", f".best.{'0' * 32}.part"
    (folder / "report.html").unlink()
    before = snapshot(folder)
    for name in (scratch, ".model.part", "checkpoints/.saving", ".mine.part"):
        (folder / name).mkdir(parents=True)
    whole_job(tmp_path, "run_dir=run")
    assert [path.name for path in folder.rglob(".*") if path.is_dir()] == [".mine.part"]
    assert snapshot(folder).items() - before.items() == {
        (folder / "report.html", (folder / "report.html").read_bytes())
    }
    os.utime(folder / "report.html", (0, 0))  # as one from before the run's end
    whole_job(tmp_path, "run_dir=run")
    assert (folder / "report.html").stat().st_mtime > 0


def test_a_step_stays_a_whole_number_and_is_repaired_where_it_was_not(tmp_path):
    saved = TrainState.parse({"step": 2, "summary": {}, "metrics": {"step": 2, "round/round": 1}}).metrics
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1.0, "a": NaN, "b": 2.0}\n{"step": 3}\n')
    file = MetricsFile(path)
    file.roll_back(2, saved)
    file.flush()
    assert path.read_text() == '{"step": 1, "b": 2.0}\n{"step": 2, "round/round": 1}\n'


def test_the_files_are_valid_json_and_the_log_is_plain_text(tmp_path):
    with open_run(configure("model=tiny", f"cache_dir={tmp_path}"), tmp_path / "run", join_ranks()) as run:
        run.start()
        run.summary.eval = {"odd": math.inf, "even": 1.0}
        run.log(1, {"train/\x1b[2Ja\nb": 1.0, "train/odd": math.nan})
        run.write_lines("replies.jsonl", [{"extra": [math.nan]}])
    summary, line, reply = (strict((run.folder / name).read_text()) for name in FILES)
    assert (summary["eval"], reply) == ({"even": 1.0}, {"extra": [None]})
    assert line == {"step": 1, "train/\x1b[2Ja\nb": 1.0}
    assert r"train/\x1b[2Ja\nb 1.0000  train/odd nan" in (run.folder / "log.txt").read_text()

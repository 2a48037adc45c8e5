import time

import numpy as np
import pytest
from bs4 import BeautifulSoup
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.summary.writer.record_writer import RecordWriter

from pipeline.trackers.tensorboard import TensorBoardTracker
from pipeline.trackers.tracker import TrackedRun
from tests.pipeline.trackers.reading import ODD_NAMES, TEXT, curves_of_file, events, start
from tests.support import configure, launch

ON = "trackers=[tensorboard]"
SAVING = ("train.batch_size=4", "train.max_steps=4", "train.save_every=2", "train.eval_every=2")


def assert_holds_the_metrics(folder):
    curves = curves_of_file(folder)
    assert "train/rewards/accuracies" in curves
    in_fp32 = {name: [(step, float(np.float32(value))) for step, value in curve] for name, curve in curves.items()}
    assert events(folder, "scalars") == in_fp32


def test_tensorboard_gets_the_metrics_the_settings_and_the_replies(run, pairs):
    replies = ("log_samples=true", "train.show_replies=2", "sampling.max_new_tokens=2")
    result = run(ON, *replies, f"data.eval_path={pairs}", "mode.beta=0.3")
    assert_holds_the_metrics(result.folder)
    texts = events(result.folder, "text")
    ((step, (header, *rows)),) = texts["replies"]
    assert (step, header, len(rows)) == (2, [b"prompt", b"before", b"after"], 2)
    assert [b"```\nmode.beta\n```", b"```\n0.3\n```"] in texts["settings"][0][1]
    assert events(result.folder, "hparams")


@pytest.mark.parametrize(
    ("crash", "earlier"), [(4, [ON]), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, [ON]), (4, [])])]
)
def test_after_a_restart_each_step_is_there_once(run, stop_at, pairs, crash, earlier):
    settings = (*SAVING, f"data.eval_path={pairs}", "data.max_eval_examples=2")
    stop_at(crash, *settings, *earlier)
    assert_holds_the_metrics(run(*settings, ON, folder="stopped").folder)


def test_an_attempt_with_other_settings_leaves_no_step(run, stop_at):
    stop_at(4, ON, "train.batch_size=2")
    assert_holds_the_metrics(run(ON, folder="stopped").folder)


def test_odd_names_arrive_and_text_stays_text(tmp_path):
    trackers = start(tmp_path, ON, "log_samples=true")
    trackers.log(1, {name: float(at) for at, name in enumerate(ODD_NAMES)})
    trackers.table(1, "replies", [{"reply": TEXT, "reward": None}, {"reply": "\ud800", "reward": 0.5}])
    trackers.finish("finished")
    assert events(tmp_path, "scalars") == {name: [(1, at)] for at, name in enumerate(ODD_NAMES)}
    ((_, cells),) = events(tmp_path, "text")["replies"]
    page = BeautifulSoup(text_array_to_html(np.array(cells, dtype=object), enable_markdown=True), "html.parser")
    assert [cell.text.strip() for cell in page("td")] == ["reply", "reward", TEXT, "", r"\ud800", "0.5000"]
    assert not page(["img", "strong", "h1"])


@pytest.mark.slow
def test_only_the_first_rank_logs_and_each_job_of_a_sweep_has_its_own(tmp_path):
    quick = ("model=tiny", "train.max_steps=2", "data.max_eval_examples=2", "train.show_replies=0")
    launch(tmp_path, "-m", *quick, ON, "mode.beta=0.1,0.5", "run_dir=sweep", ranks=2, fresh=True)
    files = sorted(tmp_path.rglob("*tfevents*"))
    assert len(files) == 2
    for file in files:
        assert_holds_the_metrics(file.parent.parent)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_logging_recovers_from_a_failed_write(tmp_path, monkeypatch):
    (tracker := TensorBoardTracker()).start(TrackedRun(configure(), tmp_path, "a", None, None, {}))
    tracker.flush()
    write, failures = RecordWriter.write, [OSError("No space left on device")]

    def failing_once(self, data):
        if failures:
            raise failures.pop()
        write(self, data)

    monkeypatch.setattr(RecordWriter, "write", failing_once)
    with pytest.raises(OSError, match="No space"):
        for _ in range(1000):  # until the writer's thread has met the error
            tracker.log(1, {"lost": 1.0})
            time.sleep(0.01)
    tracker.log(2, {"kept": 2.0})
    tracker.finish("finished")
    assert events(tmp_path, "scalars")["kept"] == [(2, 2.0)]

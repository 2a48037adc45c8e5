import errno
import sys
import threading
import time
from unittest.mock import Mock, call

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from data.errors import UserError
from pipeline.setup import models as model_stage
from pipeline.trackers.async_logger import AsyncLogger


def send_steps(logger, count):
    for step in range(count):
        logger.submit("log", lambda tracker, step=step: tracker.log(step, {}))
    logger.submit_finish("finished")


def test_calls_wait_in_order_for_a_slow_tracker_and_are_flushed_together(caplog):
    awake = threading.Event()
    tracker = Mock(start=Mock(side_effect=lambda _: awake.wait()))
    logger = AsyncLogger("slow", tracker, None)
    logger.wait_for_start(time.monotonic())
    send_steps(logger, 3)
    awake.set()
    logger.wait_for_end(time.monotonic(), 60)
    assert tracker.mock_calls == [call.start(None), *(call.log(step, {}) for step in range(3)), call.finish("finished")]
    assert "has not answered yet" in caplog.text


def test_failures_are_counted_and_later_calls_are_still_made(caplog):
    tracker = Mock(log=Mock(side_effect=[OSError("first"), SystemExit(1), None]))
    logger = AsyncLogger("faulty", tracker, None)
    send_steps(logger, 3)
    logger.wait_for_end(time.monotonic(), 60)
    assert (tracker.log.call_count, tracker.finish.call_count) == (3, 1)
    assert [message.partition(". ")[0] for message in caplog.messages] == [
        "faulty could not log: first",
        "faulty failed 2 times, and may lack some of this run",
    ]


def test_a_tracker_that_hangs_is_left_and_gets_no_later_call(caplog):
    entered, awake = threading.Event(), threading.Event()
    tracker = Mock(log=Mock(side_effect=lambda *_: entered.set() or awake.wait()))
    logger = AsyncLogger("stuck", tracker, None)
    send_steps(logger, 3)
    entered.wait(60)
    logger.wait_for_end(time.monotonic(), 0)
    awake.set()
    logger.wait_for_end(time.monotonic(), 60)
    assert (tracker.log.call_count, tracker.finish.call_count) == (1, 0)
    assert "stuck does not answer, so 3 queued calls are dropped" in caplog.text


def test_a_full_disk_under_a_tracker_does_not_end_the_run(run, monkeypatch, caplog):
    monkeypatch.setattr(RecordWriter, "flush", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert run("trackers=[tensorboard]").summary["status"] == "finished"
    assert caplog.text.count("No space left") == 1
    assert not [thread for thread in threading.enumerate() if thread.name == "preftune-TensorBoard"]


@pytest.mark.parametrize(
    ("name", "missing", "advised"),
    [
        ("tensorboard", "torch.utils.tensorboard", "pip install tensorboard"),
        ("mlflow", "mlflow", "pip install mlflow-skinny"),
        ("mlflow", "alembic", "pip install .*alembic"),
    ],
)
def test_a_missing_package_is_refused_before_weights_load(run, mlflow, monkeypatch, tmp_path, name, missing, advised):
    monkeypatch.delitem(sys.modules, f"pipeline.trackers.{name}", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(model_stage, "LoadedModel", None)
    with pytest.raises(UserError, match=advised):
        run(f"trackers=[{name}]", folder="refused")
    assert not (tmp_path / "refused").exists()

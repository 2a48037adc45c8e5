import json
import os
import socket
import threading
from pathlib import Path

import pytest

from pipeline.runs.summary import Summary
from pipeline.trackers import tracker
from pipeline.trackers.async_logger import AsyncLogger
from tests.pipeline.trackers.reading import ODD_NAMES, TEXT, client, curves_of_file, curves_of_mlflow, start
from tests.support import COSTS, configure, free_port

ON = "trackers=[mlflow]"


def test_mlflow_gets_the_metrics_the_settings_and_the_replies(run, pairs, mlflow, store, monkeypatch):
    replies = ("log_samples=true", "train.show_replies=2", "sampling.max_new_tokens=2")
    result = run(ON, *replies, f"data.eval_path={pairs}", "mode.beta=0.3")
    run_id, reader = result.summary["mlflow_id"], client(mlflow)
    assert curves_of_mlflow(mlflow, run_id) == curves_of_file(result.folder)
    tracked = reader.get_run(run_id)
    assert (tracked.info.status, tracked.info.run_name, tracked.data.params["mode.beta"]) == (
        "FINISHED",
        "run-0",
        "0.3",
    )
    assert reader.get_experiment(tracked.info.experiment_id).name == os.environ["MLFLOW_EXPERIMENT_NAME"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", reader.tracking_uri)  # in 3.4, `load_table` searches the global store
    table = reader.load_table(tracked.info.experiment_id, "replies/step-2.json", run_ids=[run_id])
    assert list(table["prompt"]) == [reply["prompt"] for reply in result.summary["replies"]]
    assert (store / "mlflow.db").exists()


def test_a_restart_joins_its_run_and_doubles_only_what_it_measures_anew(run, stop_at, pairs, mlflow):
    settings = (ON, f"data.eval_path={pairs}", "train.batch_size=4", "train.save_every=2", "train.eval_every=2")
    run_id = stop_at(4, *settings).summary["mlflow_id"]
    assert client(mlflow).get_run(run_id).info.status == "FAILED"
    assert len(curves_of_mlflow(mlflow, run_id)["train/loss"]) > 2  # steps beyond the checkpoint
    result = run(*settings, "train.micro_tokens=9999", folder="stopped")
    tracked, found = client(mlflow).get_run(result.summary["mlflow_id"]), curves_of_mlflow(mlflow, run_id)
    assert (tracked.info.run_id, tracked.info.status) == (run_id, "FINISHED")
    assert tracked.data.tags["train.micro_tokens"] == "9999"
    for name, curve in curves_of_file(result.folder).items():
        assert (list(dict(found[name]).items()) if name in COSTS else found[name]) == curve


def test_a_restart_whose_tracked_run_is_gone_sends_all_again(tmp_path, mlflow):
    summary = Summary(mlflow_id="0" * 32)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "a": 0.5}\n{"step": 2, "a": 0.25}\n')
    start(tmp_path, ON, summary=summary, resume_step=1).finish("interrupted")
    assert curves_of_mlflow(mlflow, summary.mlflow_id) == {"a": [(1, 0.5)]}
    assert client(mlflow).get_run(summary.mlflow_id).info.status == "KILLED"


def test_odd_names_stay_apart_and_text_stays_text(tmp_path, mlflow, caplog):
    trackers = start(
        tmp_path, ON, "log_samples=true", "+data.sources.mine.path=" + "x" * 7000, summary=(summary := Summary())
    )
    trackers.log(1, {name: float(at) for at, name in enumerate(ODD_NAMES)})
    for _ in range(2):
        trackers.table(1, "samples", [{"reply": TEXT, "reward": None}])
    trackers.finish("finished")
    curves = curves_of_mlflow(mlflow, summary.mlflow_id)
    assert sorted(curves.values()) == [[(1, at)] for at in range(len(ODD_NAMES))]
    assert sum(name.startswith("eval/a b _new_/loss-") for name in curves) == 2
    file = client(mlflow).download_artifacts(summary.mlflow_id, "samples/step-1.json", str(tmp_path))
    assert json.loads(Path(file).read_bytes()) == {"columns": ["reply", "reward"], "data": [[TEXT, None]]}
    assert "MLflow could not" not in caplog.text


def test_the_users_own_run_stays_active_and_untouched(tmp_path, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client(mlflow).tracking_uri)
    with mlflow.start_run() as own:
        before = dict(os.environ)
        trackers = start(tmp_path, ON, summary=(summary := Summary()))
        trackers.log(1, {"a": 1.0})
        trackers.finish("finished")
        assert (mlflow.active_run().info.run_id, dict(os.environ)) == (own.info.run_id, before)
        after = mlflow.get_run(own.info.run_id)
        assert (after.info.status, after.data.metrics, after.data.params) == ("RUNNING", {}, {})
    assert curves_of_mlflow(mlflow, summary.mlflow_id) == {"a": [(1, 1.0)]}


def test_jobs_and_stages_can_be_told_apart(tmp_path, mlflow):
    (staged := tmp_path / "sweep" / "lr=2").mkdir(parents=True)
    (staged / "stages.json").write_text('{"stages": ["sft"]}')
    found = []
    for folder, sweep in (
        (staged.with_name("lr=1"), staged.parent),
        (staged / "sft", staged.parent),
        (staged / "dpo", None),
    ):
        start(folder, ON, summary=(summary := Summary()), sweep=sweep).finish("finished")
        tracked = client(mlflow).get_run(summary.mlflow_id)
        found.append((tracked.info.run_name, tracked.data.tags["preftune.group"]))
    assert found == [("lr=1", "sweep"), ("lr=2/sft", "sweep"), ("lr=2/dpo", "lr=2")]


def test_a_dead_server_is_one_warning_without_its_password(run, mlflow, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    result = run(ON)
    assert result.summary["status"] == "finished"
    assert caplog.text.count("MLflow could not start") == 1 and "hunter2" not in caplog.text


def test_a_server_that_never_answers_does_not_hold_the_run(run, mlflow, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "START_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert run(ON).summary["status"] == "finished"
    assert "MLflow does not answer" in caplog.text


def test_values_that_a_store_refused_are_sent_later(tmp_path, mlflow, monkeypatch):
    from pipeline.trackers.mlflow import MlflowTracker

    start(tmp_path, ON, summary=(summary := Summary())).finish("failed")
    direct = MlflowTracker(summary.mlflow_id, print)
    direct.start(tracker.TrackedRun(configure(ON, f"cache_dir={tmp_path}"), tmp_path, "a", None, None, {}))
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_batch", lambda *_, **__: 1 / 0)
        for step in range(3):
            direct.log(step, {"a": 0.5})
            with pytest.raises(ZeroDivisionError):
                direct.flush()
    direct.finish("finished")
    assert curves_of_mlflow(mlflow, summary.mlflow_id) == {"a": [(step, 0.5) for step in range(3)]}


def test_a_store_that_answers_after_the_last_step_gets_all_and_its_id_is_kept(run, mlflow, monkeypatch):
    ended, create, wait = threading.Event(), mlflow.MlflowClient.create_run, AsyncLogger.wait_for_end
    monkeypatch.setattr(AsyncLogger, "wait_for_start", lambda *_: None)
    monkeypatch.setattr(AsyncLogger, "wait_for_end", lambda *given: ended.set() or wait(*given))
    monkeypatch.setattr(mlflow.MlflowClient, "create_run", lambda *a, **k: ended.wait() and create(*a, **k))
    result = run(ON)
    assert curves_of_mlflow(mlflow, result.summary["mlflow_id"]) == curves_of_file(result.folder)

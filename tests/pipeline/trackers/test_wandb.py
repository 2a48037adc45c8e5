import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pipeline.runs.stored import read_lines
from tests.pipeline.test_sweeps import QUICK
from tests.support import ROOT, launch
from trainers.training.sequence_trainer import SequenceTrainer


class TestWandb:
    @pytest.fixture
    def wandb(self, monkeypatch):
        """A stand-in for the library, which records its runs."""
        monkeypatch.delenv("WANDB_MODE")
        stand_in = SimpleNamespace(runs=[], has_key=True, reachable=True, Settings=dict, Table=dict)

        def init(**options):
            if options["mode"] == "online" and not stand_in.reachable:
                raise TimeoutError("no answer")
            run = SimpleNamespace(options=options, logged=[], summary={}, define_metric=lambda *_, **__: None)
            run.log, run.finish = run.logged.append, lambda exit_code: setattr(run, "exit_code", exit_code)
            stand_in.runs.append(run)
            return run

        stand_in.init, stand_in.login = init, lambda **_: stand_in.has_key
        monkeypatch.setitem(sys.modules, "wandb", stand_in)
        return stand_in

    def test_it_is_off_unless_asked_for(self, run, wandb):
        run()
        assert not wandb.runs

    def test_it_gets_the_config_the_metrics_and_the_replies(self, run, wandb, pairs):
        result = run("wandb.mode=online", f"data.eval_path={pairs}", "train.show_replies=2", "log_samples=true")
        (tracked,) = wandb.runs
        assert (tracked.options["config"]["mode"]["beta"], tracked.exit_code) == (0.1, 0)
        before, first, second, after = tracked.logged[:-1]
        assert [before, first, second | after] == read_lines(result.folder / "metrics.jsonl")
        assert len(tracked.logged[-1]["replies"]["data"]) == 2

    def test_a_crash_is_marked_failed_and_a_restart_joins_the_same_run(self, run, wandb, monkeypatch):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(SequenceTrainer, "queue", lambda *_: 1 / 0)
            run("wandb.mode=online", folder="again")
        run("wandb.mode=online", folder="again")
        run("wandb.mode=online")
        assert [tracked.exit_code for tracked in wandb.runs] == [1, 0, 0]
        first, restarted, other = (tracked.options["id"] for tracked in wandb.runs)
        assert first == restarted != other

    @pytest.mark.parametrize("lacking", ["has_key", "reachable"])
    def test_without_a_key_or_a_network_it_logs_offline(self, run, wandb, lacking, caplog):
        setattr(wandb, lacking, False)
        assert run("wandb.mode=online").summary["status"] == "finished"
        assert [tracked.options["mode"] for tracked in wandb.runs] == ["offline"]
        assert "wandb sync" in caplog.text


@pytest.mark.slow  # wandb waits out 15 seconds of timeouts that it has no setting for
def test_real_wandb_falls_back_to_offline_when_its_server_does_not_answer(tmp_path):
    (script := tmp_path / "impatient.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nimport train\nfrom pipeline.trackers import tracker\n"
        "tracker.START_TIMEOUT = 10\ntrain.main()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "WANDB_API_KEY": "a" * 40}
        done = launch(
            tmp_path, *QUICK, "wandb.mode=online", "run_dir=run", script=script, WANDB_MODE="online", **server
        )
    assert "Logging offline instead" in done.stdout
    assert "could not start offline" not in done.stdout
    assert len(list((tmp_path / "run" / "wandb").glob("offline-run-*"))) == 1


@pytest.mark.slow
def test_real_wandb_records_nothing_of_the_host_the_command_or_the_checkout(tmp_path):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in ("init", "commit --allow-empty -m first", "remote add origin private-remote"):
        subprocess.run([*git, *words.split()], cwd=tmp_path, check=True, capture_output=True)
    launch(tmp_path, *QUICK, "wandb.mode=offline", "run_dir=run", fresh=True, WANDB_HOST="private-host")
    (folder,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    (record,) = (file.read_bytes() for file in folder.glob("*.wandb"))
    assert b"train/loss" in record and not [file for file in (folder / "files").rglob("*") if file.is_file()]
    private = ("private-remote", "private-host", socket.gethostname(), "wandb.mode=offline", sys.executable)
    assert [text for text in private if text.encode() in record] == []

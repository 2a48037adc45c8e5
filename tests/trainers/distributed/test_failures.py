"""What a rank concludes from the nodes' heartbeats. test_hosts.py loses real hosts."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from data.errors import UserError
from tests.support import launch
from trainers.distributed import failures
from trainers.distributed.store import connect


def verdict(monkeypatch, heartbeats_at, seconds=200):
    """The second at which a rank leaves, and why, if the heartbeats at each second are these."""
    clock, left = [0], []

    def tick(timeout):
        clock[0] += timeout
        failures._heartbeats[:] = [b"%d" % beats for beats in heartbeats_at(clock[0])]
        return bool(left) or clock[0] > seconds

    def at_once(target, daemon):
        return SimpleNamespace(start=target)

    event = SimpleNamespace(wait=tick, set=lambda: None)
    monkeypatch.setattr(failures, "threading", SimpleNamespace(Event=lambda: event, Thread=at_once))
    monkeypatch.setattr(failures, "_heartbeats", [b"%d" % beats for beats in heartbeats_at(0)])
    monkeypatch.setattr(failures, "_leave", lambda cause: left.append((clock[0], cause.partition(" has ")[0])))
    with failures.requiring_heartbeats():
        return left


@pytest.mark.parametrize(
    ("heartbeats_at", "expected"),
    [
        (lambda second: (second, second, min(second, 10)), [(70, "node 2")]),
        (lambda second: (min(second, 11), min(second, 10), min(second, 11)), [(70, "node 0")]),
        (lambda second: (second, 1 + second // 59), []),
        (lambda second: (second, 0), [(60, "node 1")]),
    ],
    ids=["a node is lost", "the store is lost", "a node is slow", "a node is lost before its first beat"],
)
def test_a_rank_leaves_after_a_minute_without_a_nodes_heartbeat(monkeypatch, heartbeats_at, expected):
    assert verdict(monkeypatch, heartbeats_at) == expected


@pytest.mark.parametrize(("is_closed", "expected"), [(False, []), (True, [(70, "node 0")])])
def test_a_lone_nodes_ranks_outlast_a_suspended_launcher_but_not_a_killed_one(monkeypatch, is_closed, expected):
    monkeypatch.setattr(failures, "_store_closed", SimpleNamespace(is_set=lambda: is_closed))
    assert verdict(monkeypatch, lambda second: [min(second, 10)]) == expected


@pytest.mark.parametrize("text", ["0", "2m", "-1", "7.5"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("PREFTUNE_NODE_TIMEOUT", text)
    with pytest.raises(UserError, match="whole number of seconds, at least 5"):
        verdict(monkeypatch, lambda second: (1, 1))


# torchrun does not count the restarts that another node has caused.
RESTARTED = """
import os, sys
os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
for name in ("failures", "ranks"):  # a fork has imported them already
    sys.modules.pop(f"trainers.distributed.{name}", None)
from trainers.distributed.failures import SharedCall
from trainers.distributed.ranks import join_ranks

ranks, call = join_ranks(), SharedCall()
if ranks.main:
    call.abort(15)
ranks.gather(call.abort_signal())
assert call.abort_signal() == 15
"""


def test_ranks_hear_each_other_whatever_restarts_their_launchers_have_counted(tmp_path):
    (script := tmp_path / "restarted.py").write_text(RESTARTED)
    done = launch(tmp_path, ranks=2, script=script, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


STORE = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
store.set("key", "value")
print(store.port, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_read_outlasts_a_store_that_stalls(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", STORE], stdin=-1, stdout=-1, text=True) as server:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", server.stdout.readline())
        store, process = connect(), psutil.Process(server.pid)
        process.suspend()
        threading.Timer(6, process.resume).start()
        assert store.multi_get(["key"]) == [b"value"]

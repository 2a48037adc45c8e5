"""What a rank concludes from the nodes' heartbeats. test_hosts.py loses real hosts."""

from types import SimpleNamespace

import pytest

from data.errors import UserError
from trainers.distributed import failures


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
        (lambda second: (second, max(0, second - 150)), []),
    ],
    ids=["a node is lost", "the store is lost", "a node is slow", "a node starts late"],
)
def test_a_rank_leaves_after_a_minute_without_a_nodes_heartbeat(monkeypatch, heartbeats_at, expected):
    assert verdict(monkeypatch, heartbeats_at) == expected


@pytest.mark.parametrize("text", ["0", "2m", "-1", "7.5"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("PREFTUNE_NODE_TIMEOUT", text)
    with pytest.raises(UserError, match="whole number of seconds, at least 5"):
        verdict(monkeypatch, lambda second: (1, 1))

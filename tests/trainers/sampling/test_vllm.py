"""Sampling on a server that works, and on one that is busy, sleeps, restarts, dies or holds the wrong weights."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import count, pairwise

import pytest

from data.errors import ServerLost
from tests.trainers.sampling.served import ASKED_TO_STOP, on, opened, opinionated_model, plain_model, saved
from tests.trainers.sampling.stand_in import DROP
from trainers.sampling import completions

LORA = "model.lora.rank=4"
SLOW = pytest.mark.slow
SAMPLES = 2  # to a prompt, by which a batch's requests differ from the probe's


def at_request(number, server, act):
    """Make the server do something once, at the nth request of a batch. What that returns is its answer."""
    seen = count(1)
    server.before = lambda route, body: act() if body.get("n") == SAMPLES and next(seen) == number else None


def held_back(server):
    """Make the server hold the requests of the first batch, and return what lets them go on."""
    release = threading.Event()

    def hold(route, body):
        if body.get("n") == SAMPLES:
            release.wait(20)

    server.before = hold
    return release


def test_the_generation_config_does_not_reach_the_sampling_and_log_probabilities_are_tempered(serve, tmp_path):
    server = serve(saved(opinionated_model(), tmp_path / "opinionated"))
    with opened(
        tmp_path, *on(server), f"model.path={saved(plain_model(), tmp_path / 'plain')}", "sampling.temperature=0.7"
    ) as session:
        rollouts = session.sample(16)
        assert session.error(rollouts) < 1e-4
    assert any(token in ASKED_TO_STOP for rollout in rollouts for token in rollout.completion_ids[:-1])
    assert all(
        r.finished == (r.completion_ids[-1] == 2) and (r.finished or len(r.completion_ids) == 4) for r in rollouts
    )
    seeds = sorted(body["seed"] for body in server.bodies("completions") if body["stop_token_ids"])
    assert len(seeds) == 4 and min(later - earlier for earlier, later in pairwise(seeds)) >= 16


def test_top_k_and_min_p_reach_the_sampling_and_not_the_probe(serve, tmp_path):
    server = serve()
    with opened(tmp_path, *on(server)) as session:
        sampler = session.rollouts.server
        sampler.settings = replace(sampler.settings, top_k=3, min_p=0.2)  # which mode=grpo refuses with vLLM
        session.sample()
    asked = {(body["n"] == SAMPLES, body["top_k"], body["min_p"]) for body in server.bodies("completions")}
    assert asked == {(True, 3, 0.2), (False, 0, 0.0)}


def test_a_token_that_the_model_lacks_halts_the_run_and_names_the_server(serve, tmp_path):
    server = serve()
    with opened(tmp_path, *on(server)) as session:
        for token in (-1, session.policy.scorer.model.config.vocab_size):
            choice = {"token_ids": [token, 2], "finish_reason": "stop", "logprobs": {"token_logprobs": [-1, -1]}}
            answer = {"choices": [choice | {"index": at} for at in range(SAMPLES)]}
            at_request(1, server, lambda answer=answer: answer)
            with pytest.raises(ServerLost, match=f"{server.url} sampled the token id {token},"):
                session.sample()


@pytest.mark.parametrize(
    ("settings", "newer"), [((), True), pytest.param((LORA,), True, marks=SLOW), pytest.param((), False, marks=SLOW)]
)
def test_a_server_that_is_busy_sleeps_or_restarts_gives_the_same_samples(settings, newer, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "_POLL_SECONDS", 0.05)
    server = serve(newer=newer)

    def sleep():
        server.answer("sleep", {"level": "2"})

    aborted = {"choices": [{"index": at, "token_ids": [], "finish_reason": "abort"} for at in range(SAMPLES)]}
    mishaps = [lambda: 503, lambda: aborted, sleep, server.restart, lambda: server.restart() or DROP]
    with opened(tmp_path, *on(server), "sampling.max_new_tokens=2", *settings) as session:
        session.update()
        expected = session.sample()
        assert session.error(expected) < 1e-4
        for mishap in mishaps:
            at_request(3, server, mishap)
            rollouts = session.sample()
            assert rollouts == expected and session.error(rollouts) < 1e-4


def test_a_batch_in_flight_is_of_the_weights_it_began_with_through_a_restart_and_an_evaluation(serve, tmp_path):
    server = serve()
    with opened(tmp_path, *on(server)) as session:
        session.update()
        expected, release = session.sample(), held_back(server)
        wait = session.start()
        session.update()
        server.restart()
        threading.Timer(0.1, release.set).start()
        assert session.error(session.sample(3)) < 1e-4
        sampled = wait()
        assert [r.logprobs for r in sampled] == [r.logprobs for r in expected] and session.error(sampled) > 0.1
        assert len(list((session.run.folder / ".vllm").iterdir())) == 1


def test_the_turns_of_episodes_share_one_limit_on_requests(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(completions, "_MAX_CONCURRENT", 2)
    server, release, held, polls = serve(), threading.Event(), [], count(1)

    def hold(route, body):
        if route == "completions" and not release.is_set():
            held.append(body)
            release.wait(20)
        elif route == "is_sleeping" and len(held) >= 2 and next(polls) == 5:
            release.set()

    def play(rows, make_service):
        service = make_service(len(rows))
        turns = [service.request(row, [5 + row], [row], 1) for row in rows]
        return lambda: [turn.result() for turn in turns]

    with opened(tmp_path, *on(server)) as session:
        session.sample()
        server.before = hold
        turns = session.rollouts.server.play(4, play)()
    assert len(held) == 2 and [(turn.input.ids, len(turn.ids)) for turn in turns] == [([5 + n], 1) for n in range(4)]


def test_a_run_that_fails_with_a_batch_in_flight_leaves_nothing_behind(serve, tmp_path):
    server = serve()
    release = held_back(server)
    with pytest.raises(ZeroDivisionError), opened(tmp_path, *on(server), LORA) as session:
        wait = session.start()
        assert server.adapters
        raise ZeroDivisionError
    assert not server.adapters and not (tmp_path / "run" / ".vllm").exists()
    with pytest.raises(CancelledError):
        wait()
    release.set()


def test_a_server_that_stays_busy_silent_or_dead_is_given_up_with_its_command(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(completions, "_TOKEN_SECONDS", 0.0)
    server = serve()
    with opened(tmp_path, *on(server)) as session:
        session.sample()
        session.rollouts.server._client.patience = 0.3
        for route, cause in (("reset_prefix_cache", "busy for 0.3 s"), ("completions", "has finished no completion")):
            server.before = lambda asked, body, route=route: 429 if asked == route else None
            with pytest.raises(ServerLost, match=cause):
                session.sample()
        server.stop()
        with pytest.raises(ServerLost, match=rf"(?s)does not answer.*vllm serve {server.path} --host 127\.0\.0\.1"):
            session.sample()


@pytest.mark.parametrize(
    ("ignored", "dtype", "size"),
    [("collective_rpc", "bfloat16", 1e-4), ("reset_prefix_cache", "float32", 0.02)],
)
def test_stale_weights_are_noticed_even_below_the_noise_of_bf16(ignored, dtype, size, serve, tmp_path):
    server = serve(dtype=dtype)
    with opened(tmp_path, *on(server)) as session:
        for _ in range(2):
            assert session.error(session.sample()) < 0.1
            session.update(size)
        server.before = lambda route, body: {"success": True} if route == ignored else None
        with pytest.raises(ServerLost, match="holds stale weights"):
            session.sample()


def test_another_base_under_the_adapter_is_noticed(serve, base, tmp_path):
    server = serve(saved(plain_model(seed=1), tmp_path / "other"))
    with (
        opened(tmp_path, *on(server), f"model.path={base}", LORA) as session,
        pytest.raises(ServerLost, match="holds another model"),
    ):
        session.sample()


def test_raw_log_probabilities_are_noticed_on_a_server_that_does_not_tell_its_settings(serve, tmp_path):
    server = serve(processed=False, newer=False)
    with (
        opened(tmp_path, *on(server), "sampling.temperature=0.7") as session,
        pytest.raises(ServerLost, match=r"(?s)nats per token from.*--logprobs-mode"),
    ):
        session.sample()


def test_a_server_that_goes_its_own_way_is_stopped_and_left_alive(serve, tmp_path):
    server = serve()
    cut_short = {"choices": [{"index": at, "token_ids": [9], "finish_reason": "length"} for at in range(SAMPLES)]}
    with opened(tmp_path, *on(server)) as session:
        for act, cause in (
            (lambda: cut_short, "rules of its own"),
            (lambda: {"choices": [{"text": "no ids"}]}, "not vLLM's"),
            (lambda: setattr(server, "label", "theirs"), "another client"),
        ):
            server.before = lambda route, body, act=act: act() if body.get("n") == SAMPLES else None
            with pytest.raises(ServerLost, match=cause):
                session.sample()

        def unshared(route, body):
            if route == "collective_rpc":
                body["kwargs"]["weights_path"] = body["kwargs"]["weights_path"].replace(".vllm", "elsewhere")

        server.before = unshared
        with pytest.raises(ServerLost, match=r"set sampling\.folder"):
            session.sample()
    assert server.model is not None

"""vLLM itself, on the CPU and started by the command that a run prints: the stand-in is like it, and GRPO learns."""

import shlex
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import httpx
import psutil
import pytest
from peft import LoraConfig, get_peft_model

from data.errors import ServerLost
from tests.trainers.sampling.served import (
    PROMPTS,
    RealServer,
    asleep_in_steps,
    on,
    opened,
    opinionated_model,
    plain_model,
    saved,
    token_log_probs,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]

LORA = "model.lora.rank=8"
LONG = [3 + at * 7 % 250 for at in range(200)]  # more than a block of the prefix cache


@contextmanager
def started(shared, folder, model, settings, *flags):
    """A server, as a user starts it whose run has found none."""
    server = RealServer(shared / "vllm" / "serve.sh", saved(model, folder / "model"), folder / "vllm.log")
    with pytest.raises(ServerLost) as refusal, opened(folder, *on(server), "sampling.patience=0.01", *settings):
        pass
    server.start(str(refusal.value).splitlines()[-1], *flags)
    try:
        server.wait()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def for_lora(shared, tmp_path_factory):
    """It may also sleep, and follows its model's generation config."""
    flags = ("--enable-sleep-mode", "--generation-config", "auto")
    with started(shared, tmp_path_factory.mktemp("lora"), opinionated_model(), [LORA], *flags) as server:
        yield server


def conversation(server, folder):
    """Yields a name and the server's answer for each route and each trap, and leaves the server as it was."""

    def ask(route, body=None, method="POST"):
        reply = httpx.request(method, server.url + route, json=body, trust_env=False, timeout=120)
        if not reply.is_success:
            return [reply.status_code, bool(reply.json()["error"]["message"])]
        return reply.json() if reply.text.startswith("{") else reply.text

    def draw(**changes):
        body = {"model": server.path, "prompt": LONG[:9], "max_tokens": 6, "temperature": 0, "logprobs": 0}
        body |= {"return_token_ids": True, "return_weight_versions": True, "ignore_eos": True, "repetition_penalty": 1}
        return ask("/v1/completions", {key: value for key, value in (body | changes).items() if value is not None})

    def tokens(**changes):
        return [choice["token_ids"] for choice in draw(**changes)["choices"]]

    def first_tokens(**changes):
        """The log-probability of each first token of many draws."""
        choices = draw(max_tokens=1, n=32, seed=0, **changes)["choices"]
        return {str(choice["token_ids"][0]): choice["logprobs"]["token_logprobs"][0] for choice in choices}

    def reload(path):
        return ask(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)} if path else {}}
        )

    def load(name, path, **more):
        return ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder / path), **more})

    for route in (
        "/health",
        "/version",
        "/v1/models",
        "/server_info?config_format=json",
        "/weight_info",
        "/is_sleeping",
    ):
        yield route, ask(route, method="GET")
    yield "greedy", draw()
    yield "no log-probabilities", draw(logprobs=None)
    yield "a stop token", draw(stop_token_ids=[tokens()[0][2]])
    yield "its own stop tokens", draw(ignore_eos=None, max_tokens=20)
    yield "its own penalty", tokens(repetition_penalty=None, max_tokens=40)
    yield "its own top k", first_tokens(temperature=2.0)
    yield "the nucleus", first_tokens(temperature=0.3, top_k=0, top_p=0.2)
    free = {"temperature": 1.0, "top_k": 0}
    yield "neighbouring seeds", tokens(n=3, seed=5, **free)[1:] == tokens(n=2, seed=6, **free)
    yield "too many tokens", draw(prompt=[*LONG, *LONG[:50]], max_tokens=10)
    yield "too long a prompt", draw(prompt=[*LONG, *LONG[:56]])
    yield "too hot", draw(temperature=2.5)
    yield "an unknown model", draw(model="unknown")

    tokens(prompt=LONG)
    yield "a label", ask("/update_weight_version", {"new_version": "other"})
    yield "a reload", reload(folder / "other")
    stale = tokens(prompt=LONG)
    yield "a reset", ask("/reset_prefix_cache")
    yield "stale until the reset", stale != tokens(prompt=LONG)
    yield "the other weights", draw(prompt=LONG)
    yield "the models after a reload", ask("/v1/models", method="GET")
    yield "a reload without a path", [reload(None), draw()]
    yield "a reload from nowhere", [reload(folder / "missing"), ask("/health", method="GET")]
    yield "its own weights again", [reload(server.path), ask("/update_weight_version", {"new_version": "default"})]
    yield "as at first", [ask("/reset_prefix_cache"), draw()]

    yield "an adapter", [load("a", "adapter-4"), draw(model="a"), ask("/v1/models", method="GET")]
    yield "a name in use", load("a", "adapter-8")
    yield "in place", [load("a", "adapter-8", load_inplace=True), ask("/reset_prefix_cache"), draw(model="a")]
    yield "too high a rank", load("b", "adapter-16")
    yield "an adapter from nowhere", load("c", "missing")
    yield "unloading", [ask("/v1/unload_lora_adapter", {"lora_name": "a"}) for _ in range(2)] + [draw(model="a")]

    yield "sleep", [ask("/sleep?level=1"), ask("/is_sleeping", method="GET")]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(draw)
        yield "a request waits", not wait([waiting], 1).done
        yield "while asleep", [ask("/sleep?level=2"), ask("/reset_prefix_cache"), ask("/weight_info", method="GET")]
        yield "waking", [ask(f"/wake_up?tags={tag}") for tag in ("weights", "weights", "kv_cache")]
        yield "the request", len(waiting.result()["choices"])


def known_part(real, own):
    """The real answer without the fields that the stand-in leaves out, and with its numbers where they are close."""
    if isinstance(real, dict) and isinstance(own, dict):
        drawn = all(key.isdigit() for key in own)
        return {key: known_part(value, own.get(key)) for key, value in real.items() if key in own or drawn}
    if isinstance(real, list) and isinstance(own, list) and len(real) == len(own):
        return list(map(known_part, real, own))
    return own if isinstance(real, float) and own == pytest.approx(real, abs=1e-4) else real


def test_the_stand_in_answers_as_vllm_does(for_lora, serve, tmp_path):
    saved(plain_model(seed=1), tmp_path / "other")
    for rank in (4, 8, 16):
        settings = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(plain_model(), settings).save_pretrained(tmp_path / f"adapter-{rank}")
    own = dict(conversation(serve(for_lora.path, lora_rank=8, length=256), tmp_path))
    real = dict(conversation(for_lora, tmp_path))
    assert known_part(real, own) == own
    assert own["neighbouring seeds"] and own["stale until the reset"] and own["a request waits"]


@pytest.mark.parametrize(
    "settings",
    [(LORA,), (LORA, "model.quantization=nf4"), (LORA, "model.lora.targets=[q_proj,lm_head]"), (), (LORA,)],
    ids=["LoRA", "QLoRA", "merged", "full weights", "LoRA after them"],
)
def test_vllm_samples_with_the_policys_tempered_log_probabilities_after_each_update(settings, for_lora, tmp_path):
    with opened(tmp_path, *on(for_lora), "sampling.temperature=0.7", *settings) as session:
        for asleep in (False, True):
            session.update()
            if asleep:
                httpx.post(f"{for_lora.url}/sleep?level=2", trust_env=False).raise_for_status()
            assert session.error(session.sample()) < 1e-4


def learns(run, held_out, server, *settings):
    """Require that the held-out reward rises. Returns the most that the server was from the policy for a token."""
    steps = ("train.max_steps=15", "train.batch_size=2", "mode.samples=8", "train.log_every=1", "train.eval_every=10")
    sampled = ("sampling.max_new_tokens=4", "sampling.eval_samples=32", "data.max_length=256", held_out)
    reward = ("reward=function", "reward.function=tests.trainers.sampling.served:lower_case")
    result = run("mode=grpo", *steps, *sampled, *reward, *on(server), *settings, rows=PROMPTS)
    before, after = (result.summary[key]["reward"] for key in ("eval_before", "eval"))
    assert before < 0.2 and after > 0.7
    return max(result.curve("train/sampling/sampling_logp_difference/max"))


def test_grpo_learns_with_lora_on_a_colocated_vllm_that_it_finds_asleep(for_lora, run, held_out, monkeypatch):
    httpx.post(f"{for_lora.url}/sleep?level=2", trust_env=False).raise_for_status()
    asleep = asleep_in_steps(monkeypatch, for_lora.url)
    settings = (LORA, "train.lr=0.02", "train.batch_size=4", "train.max_steps=30", "sampling.colocate=true")
    assert learns(run, held_out, for_lora, *settings) < 1e-3
    assert asleep == [True] * 30


def test_grpo_learns_with_full_weights_on_a_colocated_vllm_that_it_starts(shared, run, held_out, tmp_path, monkeypatch):
    server = RealServer(
        shared / "vllm" / "serve.sh", saved(plain_model(tie_word_embeddings=True), tmp_path / "m"), None
    )
    program = tmp_path / "vllm"  # the script takes a port after the model, which the run's --port overrides
    program.write_text(f'#!/bin/sh\nmodel=$2\nshift 2\nexec {shlex.quote(str(server.script))} "$model" 1 "$@"\n')
    program.chmod(0o700)
    asleep, before = asleep_in_steps(monkeypatch, server.url), psutil.Process().children(recursive=True)
    settings = (f"sampling.command='HF_HUB_OFFLINE=1 {program} serve'", "sampling.patience=180")
    assert learns(run, held_out, server, *settings, "sampling.colocate=true", "train.lr=0.01") < 1e-3
    assert asleep == [True] * 15 and psutil.Process().children(recursive=True) == before
    log = (tmp_path / "run-0" / "vllm.log").read_text()
    assert "to fall asleep" in log and log.endswith("The command ended with the code 0.\n")


def test_grpo_learns_through_vllm_with_full_weights_ahead(for_lora, run, held_out):
    assert learns(run, held_out, for_lora, "train.lr=0.01", "sampling.ahead=true") > 0.1


def test_an_agents_turns_on_vllm_have_the_policys_log_probabilities(for_lora, tmp_path):
    with opened(tmp_path, *on(for_lora), "data.chat=auto", f"agent.function={__name__}:twice") as session:
        session.update()
        turns = [turn for episode in session.sample() for turn in episode.turns]
        assert len(turns) == 2 * 2 * len(PROMPTS)
        with session.policy.scorer.plain() as model:
            for turn in turns:
                assert turn.logprobs == pytest.approx(token_log_probs(model, turn.input.ids, turn.ids), abs=1e-4)


def twice(row, base_url):
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(2):
        answer = httpx.post(f"{base_url}/chat/completions", json={"messages": messages}, trust_env=False, timeout=120)
        messages += [answer.json()["choices"][0]["message"], {"role": "user", "content": "Again."}]

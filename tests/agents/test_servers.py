"""The episodes' address with real clients, and real MCP servers."""

import json
import shlex
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from transformers.utils import get_json_schema

from data.errors import UserError
from tests.agents.given import add
from tests.agents.scripted import TOKENIZER, call, play, results
from tests.support import free_port

SUM, QUESTION, TOOLS = call("add", a=1, b=2), [{"role": "user", "content": "Sum?"}], [get_json_schema(add)]
SERVER = [sys.executable, str(Path(__file__).with_name("mcp_tools.py"))]


def post(url, **body):
    with httpx.Client(verify=False, trust_env=False, timeout=60) as client:
        return client.post(f"{url}/chat/completions", json={"messages": QUESTION} | body)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_client_gets_calls_and_the_ids_that_are_recorded(streams):
    from openai import OpenAI

    seen = []

    def agent(row, base_url):
        client, messages = OpenAI(base_url=base_url, api_key="any"), list(QUESTION)
        assert client.models.list().data
        while True:
            given = {"model": "any", "messages": messages, "tools": TOOLS, "extra_body": {"return_token_ids": True}}
            if streams:
                chunks = list(
                    client.chat.completions.create(**given, stream=True, stream_options={"include_usage": True})
                )
                answer, message, usage = chunks[0], chunks[0].choices[0].delta, chunks[-1].usage
            else:
                answer = client.chat.completions.create(**given)
                message, usage = answer.choices[0].message, answer.usage
            seen.append((answer.prompt_token_ids, answer.choices[0].token_ids))
            assert usage.total_tokens == sum(map(len, seen[-1]))
            if not message.tool_calls:
                return len(message.content)
            (asked,) = message.tool_calls
            result = add(**json.loads(asked.function.arguments))
            messages += [message, {"role": "tool", "tool_call_id": asked.id, "content": str(result)}]

    (episode,) = play(['Tool call:{"name":"add","arguments":{"a":1,"b":2}}', "Three."], function=agent)
    assert (episode.trace.failure, episode.trace.rewards, results(episode)) == (None, {"agent": 6}, ["3"])
    assert seen == [(turn.input.ids, turn.ids) for turn in episode.turns]
    assert episode.to_response().branches == []


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_of_the_openai_agents_framework_runs_unchanged(streams):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    async def solve(row, base_url):
        model = agents.OpenAIChatCompletionsModel("any", AsyncOpenAI(base_url=base_url, api_key="any"))
        agent = agents.Agent("adder", instructions="Add.", model=model, tools=[agents.function_tool(add)])
        if not streams:
            return float((await agents.Runner.run(agent, row["prompt"])).final_output)
        result = agents.Runner.run_streamed(agent, row["prompt"])
        assert [event async for event in result.stream_events()]
        return float(result.final_output)

    episodes = play([SUM, "3"], [SUM, SUM, "6"], function=solve)
    assert [(e.trace.failure, e.trace.rewards["agent"], results(e)) for e in episodes] == [
        (None, 3, ["3"]),
        (None, 6, ["3"] * 2),
    ]


def test_an_address_honours_limits_refuses_bad_requests_and_is_its_episodes_alone():
    seen = {}

    def agent(row, url):
        seen["url"] = url
        seen["refused"] = [post(url, messages=[]), post(url, messages=[{"role": "x", "content": ""}]), post(url, n=2)]
        seen["refused"].append(post(url.replace("/v1", "x/v1")))
        seen["cut"], seen["stopped"] = post(url, max_tokens=3), post(url, stop="Obs")
        seen["long"] = post(url, messages=[{"role": "user", "content": "x" * 5000}])
        post(url).raise_for_status()

    (episode,) = play(["Hello there", "Act. Obs: made up"], function=agent, max_turns=3)
    assert [answer.status_code for answer in seen["refused"]] == [400, 400, 400, 404]
    choices = [seen[name].json()["choices"][0] for name in ("cut", "stopped")]
    assert [(c["message"]["content"], c["finish_reason"]) for c in choices] == [("Hel", "length"), ("Act. ", "stop")]
    assert [TOKENIZER.decode(turn.ids) for turn in episode.turns] == ["Hel", "Act. Obs"]
    assert seen["long"].json()["error"]["code"] == "context_length_exceeded"
    assert (episode.trace.ending, episode.trace.failure, episode.finished) == ("agent.max_turns", None, False)
    assert seen["url"].startswith("http://127.0.0.1:") and len(seen["url"].split("/")[3]) >= 32


def test_neither_a_stop_text_nor_a_refused_request_reaches_later_turns():
    def agent(row, url):
        assert post(url, messages=[{"role": "user", "content": "x" * 5000}]).status_code == 400
        message = post(url, stop=["\nSeen:"]).json()["choices"][0]["message"]
        post(url, messages=[*QUESTION, message, {"role": "user", "content": "Seen: 42"}])

    (episode,) = play(["Act\nSeen: 7", "Done."], function=agent)
    assert TOKENIZER.decode(episode.turns[1].input.ids).endswith("Act<|end|><|user|>Seen: 42<|end|><|assistant|>")
    assert [message["content"] for message in episode.trace.completion] == ["Act", "Seen: 42", "Done."]
    assert episode.finished


def test_an_agent_that_raises_hangs_or_returns_text_costs_its_episode():
    release = threading.Event()

    def agent(row, url):
        post(url)
        return [lambda: 1 / 0, release.wait, lambda: "1", lambda: 2][int(row["prompt"])]()

    raised, hung, worded, fine = (episode.trace for episode in play(*[["Hi."]] * 4, function=agent, timeout=1.5))
    release.set()
    assert "ZeroDivisionError" in raised.failure and "a number or None" in worded.failure
    assert (hung.ending, hung.rewards, fine.rewards) == ("agent.timeout", {"agent": 0}, {"agent": 2})


@pytest.mark.slow
def test_an_mcp_command_is_started_again_after_it_crashes_and_is_stopped_at_the_end():
    before = set(psutil.Process().children(recursive=True))
    (episode,) = play([SUM, call("add", a="x", b=1), call("crash"), SUM, "Done."], mcp=shlex.join(SERVER))
    assert [text if "error" not in text[:9] else None for text in results(episode)] == ["3", None, None, "3"]
    assert episode.trace.errors == 2 and '"name": "add", "description": "Adds."' in TOKENIZER.decode(episode.prompt_ids)
    (blocked,) = play([call("block")], mcp=shlex.join(SERVER), timeout=1)
    assert blocked.trace.ending == "agent.timeout"
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_an_mcp_server_at_an_address():
    url = f"http://127.0.0.1:{(port := free_port())}/mcp"
    for missing in (url, "no-such-program"):
        with pytest.raises(UserError, match="does not list its tools"):
            play(mcp=missing)
    with subprocess.Popen([*SERVER, str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            assert [results(episode) for episode in play(*[[SUM, "Done."]] * 3, mcp=url)] == [["3"]] * 3
        finally:
            server.kill()

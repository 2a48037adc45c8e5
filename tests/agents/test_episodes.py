"""Episodes with tools and environments that behave, and with some that do not."""

import asyncio
import signal
import sqlite3
import sys
import threading
import time

import pytest

from data.errors import UserError
from tests.agents.given import Counter, add
from tests.agents.scripted import TOKENIZER, call, play, results
from trainers.agents.calculator import calculate

SUM = call("add", a=1, b=2)


def tool(function):
    function.__doc__ = "Does it."
    return function


def test_results_go_back_to_the_model_and_each_turn_continues_the_last():
    (episode,) = play([f"Let me see.\n{SUM}\n{call('add', a=3, b=4)}", "Done."], tools=[add])
    first, second = episode.turns
    assert results(episode) == ["3", "7"] and episode.text == "Done." and episode.finished
    assert second.input.ids[: len(first.input.ids + first.ids)] == first.input.ids + first.ids
    assert TOKENIZER.decode(second.input.ids).endswith("<|user|>Tool result: 3\n\nTool result: 7<|end|><|assistant|>")
    assert (episode.trace.calls, episode.trace.errors, episode.to_response().branches) == (2, 0, [])


def test_errors_go_back_to_the_model_and_are_counted():
    @tool
    def leave():
        sys.exit("Gone.")

    @tool
    def huge():
        raise KeyError(10**5000)

    script = [call("huge"), call("add", a=1), call("other"), call("leave"), 'Tool call: {"name": ', "Done."]
    (episode,) = play(script, tools=[add, leave, huge])
    causes = ["KeyError", "missing 1 required", "no tool named 'other'", "Gone.", "malformed"]
    assert all(
        text.startswith("{'error': ") and cause in text for text, cause in zip(results(episode), causes, strict=True)
    )
    assert (episode.trace.calls, episode.trace.errors, episode.trace.malformed, episode.finished) == (5, 5, 1, True)


def test_no_tool_is_run_after_the_last_turn():
    (episode,) = play([SUM] * 9, tools=[add], max_turns=3)
    assert (len(episode.turns), results(episode), episode.finished) == (3, ["3", "3"], False)


@pytest.mark.parametrize("size", [5000, 50_000_000])
def test_a_flood_ends_its_episode_alone_and_is_not_kept(size):
    flood = tool(lambda: "x" * size)
    flood.__name__ = "flood"
    flooded, other = play([call("flood")], [SUM, "Done."], tools=[add, flood])
    assert (flooded.finished, flooded.trace.ending, other.finished) == (False, "data.max_length", True)
    assert results(flooded) == ["x" * 2000]


def test_tools_run_concurrently_and_episodes_advance_apart():
    together, later = threading.Barrier(2, timeout=20), threading.Event()

    @tool
    def meet():
        return together.wait()

    @tool
    def wait():
        return later.wait(20)

    @tool
    async def wake():
        later.set()

    scripts = [call("wait"), "Done."], [SUM, call("meet") * 2, call("wake"), "Done."]
    waiting, waking = play(*scripts, tools=[add, meet, wait, wake])
    assert results(waiting) == ["True"] and sorted(results(waking)) == ["0", "1", "3", "None"]


@pytest.mark.parametrize(
    "kind",
    ["spin", "idle", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sleep", "spin_loop", "block_loop"))],
)
def test_a_tool_that_hangs_costs_one_episode(kind):
    ended, began, release = threading.Event(), threading.Event(), threading.Event()

    def spin():
        began.set()
        try:
            while True:
                time.sleep(0)
        finally:
            ended.set()

    def sleep():
        began.set()
        release.wait()

    async def idle():
        began.set()
        await asyncio.to_thread(release.wait)

    async def spin_loop():
        spin()

    async def block_loop():
        sleep()

    @tool
    def after():
        return began.wait()

    @tool
    async def fine():
        return "fine"

    tools = [tool(locals()[kind]), after, fine]
    hung, other = play([call(kind)], [call("after"), call("fine"), "Done."], tools=tools, timeout=0.5)
    release.set()
    assert (hung.finished, hung.trace.ending, hung.trace.errors) == (False, "agent.timeout", 1)
    assert other.finished and results(other) == ["True", "fine"]
    assert "spin" not in kind or ended.wait(20)


@pytest.mark.slow
def test_a_coroutine_that_never_yields_does_not_cost_the_others_their_time():
    began = threading.Event()

    @tool
    async def spin():
        while not began.is_set():
            await asyncio.sleep(0)
        while True:
            time.sleep(0)

    @tool
    async def nap():
        began.set()
        return await asyncio.sleep(0.2, "awake")

    hung, other = play([call("spin")], [call("nap"), "Done."], tools=[spin, nap], timeout=0.7)
    assert (hung.trace.ending, other.finished, results(other)) == ("agent.timeout", True, ["awake"])


def test_an_environment_that_hangs_gets_no_more_than_its_groups_lowest_reward():
    class Stuck(Counter):
        def add(self, a: int, b: int):
            while True:
                time.sleep(0.01)

        add.__doc__ = Counter.add.__doc__

    hung, _ = play([SUM], ["Done."], environment=Stuck, columns=[{"answer": -3}], timeout=0.3, as_group=True)
    assert (hung.finished, hung.trace.rewards) == (False, {"Stuck": -3})


def test_tools_that_need_the_main_thread_get_it():
    database = sqlite3.connect(":memory:")

    @tool
    def query():
        return database.execute("select 7").fetchone()[0]

    @tool
    def alarm():
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        return "set"

    (episode,) = play([call("query"), call("alarm"), call("query"), "Done."], tools=[query, alarm])
    assert results(episode) == ["7", "set", "7"]


def test_each_episode_has_its_own_environment_which_adds_to_the_prompt_and_gives_the_reward():
    episodes = play([SUM + SUM, "Done."], ["Done."], environment=Counter, columns=[{"answer": 10}, {"answer": 20}])
    assert [episode.prompt for episode in episodes] == ["0 Start at 10.", "1 Start at 20."]
    assert [episode.trace.rewards for episode in episodes] == [{"Counter": 16}, {"Counter": 20}]
    assert results(episodes[0]) == ["13", "16"]


def test_rows_choose_among_environments_which_may_be_async_or_bound_to_their_thread():
    class Stored:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        async def reset(self):
            return None

        def query(self):
            """Asks."""
            return self.database.execute("select 7").fetchone()[0]

        async def get_reward(self):
            return True

    columns = [{"environment": "stored"}, {"environment": "counter"}]
    kinds = {"stored": Stored, "counter": Counter}
    stored, counter = play([call("query"), "Done."], [call("query"), "Done."], environment=kinds, columns=columns)
    assert (results(stored), stored.trace.rewards, counter.trace.errors) == (["7"], {"Stored": 1.0}, 1)
    assert "query" not in TOKENIZER.decode(counter.prompt_ids)
    with pytest.raises(UserError, match="one of: stored, counter"):
        play(["Done."], environment=kinds)


def test_an_environment_that_fails_to_reset_costs_one_episode():
    failed, other = play([], ["Done."], environment=Counter, columns=[{"answer": Unprintable()}, {}])
    assert "ZeroDivisionError" in failed.trace.failure and not failed.turns and other.finished


class Unprintable:
    def __format__(self, spec):
        return 1 / 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [time.sleep]}, "cannot be described"),
        ({"tools": [add], "environment": Counter}, "Two tools are named add"),
        ({"environment": dict}, "no method `reset`"),
        ({"environment": lambda: 1 / 0}, "cannot be made: ZeroDivisionError"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(given, message):
    with pytest.raises(UserError, match=message):
        play(**given)


def test_the_calculator_is_exact_and_runs_no_code():
    assert [calculate(text) for text in ("0.1 + 0.2", " -(7 - 9) * 3", "1/4")] == ["0.3", "6", "0.25"]
    for text in ("9**9**9", "__import__('os')", "1/0", "1 +", "'a' * 9"):
        with pytest.raises(ValueError, match=r"This|Use only"):
            calculate(text)

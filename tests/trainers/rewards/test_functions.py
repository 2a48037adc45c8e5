"""The two forms of a reward function, and what a function may answer."""

import asyncio
import math
import sys
from functools import partial

import pytest
import trl.rewards as shipped

from data.errors import UserError
from tests.trainers.rewards.samples import CHAT, of_functions, reply, totals

SAID = [{"role": "assistant", "content": "Hi there"}]


def test_trls_own_format_and_length_rewards_work_unchanged():
    rewards = of_functions(
        shipped.think_format_reward,
        shipped.get_repetition_penalty_reward(ngram_size=2),
        shipped.get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=2),
    )
    grades, _ = rewards([reply("<think>Hm</think>Yes", ids=[1, 2, 3]), reply("Yes", ids=[5] * 5)])
    assert [grade.terms for grade in grades] == [{"a": 1, "b": 0, "c": 0}, {"a": 0, "b": -0.75, "c": -0.5}]
    assert [grade.reward for grade in grades] == [1, -57.5]


@pytest.mark.slow
def test_trls_own_accuracy_rewards_work_unchanged():
    reasoning = partial(shipped.reasoning_accuracy_reward, reasoning_delimiters=["So"])
    rewards = of_functions(shipped.accuracy_reward, reasoning, shipped.get_cosine_scaled_reward(max_len=4))
    cases = [(r"So \boxed{\frac{1}{3}}", r"\frac{1}{3}"), (r"\boxed{2}", "3"), ("So what", "unknown")]
    grades, _ = rewards([reply(text, solution=solution) for text, solution in cases])
    assert [grade.terms for grade in grades] == [{"a": 1, "b": 1, "c": 0.75}, {"a": 0, "b": 0, "c": -0.75}, {}]
    assert grades[2].extra["solution"] == "unknown" and grades[2].reward is None


def test_trls_form_gets_trls_keywords_and_logs_through_them():
    seen = {}

    def function(**given):
        seen.update(given)
        given["log_metric"]("odd", 1)
        given["log_metric"]("odd", 0)
        given["log_extra"]("note", ["x", {3}])
        return [1, 2]

    rewards = of_functions(function)
    rewards.max_steps, rewards.steps_per_epoch = 20, 10
    grades, logged = rewards([reply("Hi there", level=3), reply(" on", "Go", ids=[7])], step=5)
    state = seen.pop("trainer_state")
    del seen["log_metric"], seen["log_extra"]
    expected = {"prompts": [CHAT, "Go"], "completions": [SAID, " on"], "completion_ids": [[1, 2], [7]]}
    assert seen == expected | {"level": [3, None]}
    assert (state.global_step, state.max_steps, state.epoch) == (5, 20, 0.5)
    assert (logged, [grade.extra for grade in grades]) == ({"odd": [1, 0]}, [{"note": "x"}, {"note": "{3}"}])


def forgiving(prompts, completions, **kwargs):
    try:
        return [len(completions[0][-1].get("content"))]
    except Exception:
        return [0]


def insisting(prompts, completions, **kwargs):
    assert completions == [SAID]
    return [8]


def decorated(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize(
    "function",
    [
        lambda completions, **kwargs: [8 * (completions == [SAID])],
        lambda completions, level, **kwargs: [8 * (completions == [SAID] and level == [3])],
        lambda level, completions, **kwargs: [8 * (completions == [SAID] and level == [3])],
        lambda prompts, level, completions, **kwargs: [8 * (completions == [SAID] and level == [3])],
        lambda prompts, completions, completion_ids, **kwargs: [8 * (completions == [SAID])],
        lambda prompts, completions, level, **kwargs: [len(c[0]["content"]) for c in completions],
        lambda prompts, completions, **kwargs: [len(message["content"]) for message in completions[0]],
        lambda prompts, completions, **kwargs: [len((prompts[0] + completions[0])[1]["content"])],
        lambda prompts, completions, **kwargs: [4 * len(kwargs.get("completion_ids")[0])],
        lambda prompts, completions, **kwargs: [len(completions[0][-1].get("content"))],
        insisting,
        decorated(lambda completions, **kwargs: [8 * (completions == [SAID])]),
    ],
)
@pytest.mark.parametrize("for_grpo", [False, True])
def test_a_function_that_is_written_for_trl_gets_messages(function, for_grpo):
    rewards = of_functions(function, for_grpo=for_grpo)
    assert [totals(rewards, reply("Hi there", level=3)) for _ in range(2)] == [[8], [8]]


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, replies: [len(replies[0])],
        lambda prompts, replies, **columns: [len(replies[0]) * (columns == {"level": [3], "completions": ["old"]})],
        lambda asked, said, completions: [len(said[0]) * (completions == ["old"])],
        lambda prompts, completions: [len(completions[0]) * (type(completions[0]) is str)],
        lambda prompts, completions, level, **columns: [len(completions[0])],
        lambda prompts, completions, **kwargs: [8 * ("there" in completions[0] and completions[0][0] == "H")],
        lambda prompts, replies, completion_ids: [len(replies[0]) * (completion_ids == [[1, 2]])],
        decorated(lambda prompts, replies, level, completions: [len(replies[0])]),
    ],
)
def test_a_function_of_prompts_and_replies_gets_strings_whatever_it_calls_them(function):
    assert totals(of_functions(function), reply("Hi there", level=3, completions="old")) == [8]


@pytest.mark.parametrize("wrap", [lambda function: function, decorated])
def test_a_function_that_runs_either_way_gets_trls_call_for_grpo_and_else_the_first_releases(wrap):
    seen = []

    def function(prompts, completions, **kwargs):
        seen.append((type(completions[0]), completions, sorted(kwargs)))
        return [0]

    for for_grpo in (True, False):
        totals(of_functions(wrap(function), for_grpo=for_grpo), reply("Hi there", level=3))
    keywords = ["completion_ids", "level", "log_extra", "log_metric", "trainer_state"]
    assert seen == [(list, [SAID], keywords), (str, ["Hi there"], ["level"])]
    assert totals(of_functions(wrap(forgiving), for_grpo=True), reply("Hi there")) == [8]
    assert totals(of_functions(wrap(lambda prompts, replies: [len(replies[0])]), for_grpo=True), reply("Hi")) == [2]


@pytest.mark.parametrize("for_grpo", [False, True])
def test_a_column_that_only_other_batches_have_is_none(for_grpo, caplog):
    rewards = of_functions(
        lambda completions, **kwargs: [kwargs["level"] == [None]],
        lambda completions, level, **kwargs: [level == [None]],
        lambda prompts, replies, **columns: [columns["level"] == [None] and replies == ["A"]],
        for_grpo=for_grpo,
    )
    rewards.expect_columns(["level"])
    assert totals(rewards, reply("A")) == [111] and not caplog.text


def test_a_function_of_the_first_release_may_still_tell_rows_apart_by_their_columns():
    rewards = of_functions(lambda prompts, completions, **columns: [len(columns)], lambda p, r, level=[5]: level)
    rewards.expect_columns(["level"])
    assert totals(rewards, reply("A")) == [50]


def test_a_fault_in_a_function_that_took_strings_is_not_hidden_by_giving_it_messages():
    rewards = of_functions(lambda prompts, completions, level, **kwargs: [len(completions[0]) + level[0]])
    with pytest.raises(UserError, match="Given strings, it raised TypeError"):
        totals(rewards, reply("Hi", level="3"))

    def function(prompts, completions, **kwargs):
        assert completions[0]
        return [len(completions[0])]

    rewards = of_functions(function)
    assert totals(rewards, reply("Hi")) == [2]
    with pytest.raises(UserError, match="raised AssertionError"):
        totals(rewards, reply(""))


def test_a_column_that_no_row_has_is_none_for_trls_form_with_a_warning(caplog):
    rewards = of_functions(lambda completions, solution, **kwargs: solution)
    assert totals(rewards, reply("A", answer=1)) == totals(rewards, reply("A", answer=1)) == [None]
    assert caplog.text.count("takes the column 'solution', and gets None: the rows have only ['answer']") == 1


def test_none_and_nan_leave_a_term_out_and_infinity_is_refused():
    rewards = of_functions(lambda p, r: [1, None, math.nan], lambda p, r: [2, 3, None], length_penalty=0.25)
    grades, _ = rewards([reply("x")] * 3)
    assert [(grade.reward, grade.terms) for grade in grades] == [(20.5, {"a": 1, "b": 2}), (29.5, {"b": 3}), (None, {})]
    assert grades[2].skipped == {"a": "returned nan", "b": "returned None"}
    with pytest.raises(UserError, match="returned -inf for the reply 'x'"):
        totals(of_functions(lambda p, r: [-math.inf]), reply("x"))


def test_async_terms_run_together_on_one_lasting_loop_also_inside_a_running_one():
    barrier = asyncio.Barrier(2)  # neither passes alone, and it belongs to its first loop

    async def meeting(prompts, completions, factor, **kwargs):
        await asyncio.wait_for(barrier.wait(), 10)
        return [factor * (completions == [SAID])]

    class Meeting:
        async def __call__(self, prompts, replies):
            await asyncio.wait_for(barrier.wait(), 10)
            return [len(replies[0])]

    rewards = of_functions(partial(meeting, factor=2), Meeting(), lambda p, r: [3])

    async def notebook_cell():
        return totals(rewards, reply("Hi there"))

    assert totals(rewards, reply("Hi there")) == asyncio.run(notebook_cell()) == [382]


@pytest.mark.parametrize(("fault", "said"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit")])
def test_an_async_function_that_fails_in_a_task_of_its_own_stops_with_the_cause(fault, said):
    async def part():
        fault()

    async def function(completions, **kwargs):
        return await asyncio.gather(part())

    with pytest.raises(UserError, match=rf"The reward a raised {said} \(.*test_functions.py, line"):
        totals(of_functions(function), reply("x"))


def test_extra_values_must_be_one_for_each_reply():
    rewards = of_functions(lambda completions, log_extra, **kwargs: log_extra("note", [1]) or [0, 0])
    with pytest.raises(UserError, match="log_extra 1 values of 'note' for 2 replies"):
        totals(rewards, reply("x"), reply("y"))

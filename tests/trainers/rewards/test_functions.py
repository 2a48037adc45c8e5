"""The two forms of a reward function, and what a function may answer."""

import asyncio
import math
import os
import sys
from functools import partial, wraps

import pytest
import torch
import trl.rewards as shipped

from data.errors import UserError
from tests.trainers.rewards.samples import CHAT, make_episode, of_functions, totals

SAID = [{"role": "assistant", "content": "Hi there"}]


def test_trls_own_format_and_length_rewards_work_unchanged():
    rewards = of_functions(
        shipped.think_format_reward,
        shipped.get_repetition_penalty_reward(ngram_size=2),
        shipped.get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=2),
    )
    grades, _ = rewards([make_episode("<think>Hm</think>Yes", ids=[1, 2, 3]), make_episode("Yes", ids=[5] * 5)])
    assert [grade.terms for grade in grades] == [{"a": 1, "b": 0, "c": 0}, {"a": 0, "b": -0.75, "c": -0.5}]
    assert [grade.reward for grade in grades] == [1, -57.5]


@pytest.mark.slow
def test_trls_own_accuracy_rewards_work_unchanged():
    reasoning = partial(shipped.reasoning_accuracy_reward, reasoning_delimiters=["So"])
    rewards = of_functions(shipped.accuracy_reward, reasoning, shipped.get_cosine_scaled_reward(max_len=4))
    cases = [(r"So \boxed{\frac{1}{3}}", r"\frac{1}{3}"), (r"\boxed{2}", "3"), ("So what", "unknown")]
    grades, _ = rewards([make_episode(text, solution=solution) for text, solution in cases])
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
    grades, logged = rewards([make_episode("Hi there", level=3), make_episode(" on", "Go", ids=[7])], step=5)
    state = seen.pop("trainer_state")
    del seen["log_metric"], seen["log_extra"]
    expected = {"prompts": [CHAT, "Go"], "completions": [SAID, " on"], "completion_ids": [[1, 2], [7]]}
    assert seen == expected | {"level": [3, None]}
    assert (state.global_step, state.max_steps, state.epoch) == (5, 20, 0.5)
    assert (logged, [grade.extra for grade in grades]) == ({"odd": [1, 0]}, [{"note": "x"}, {"note": "{3}"}])


def decorated(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        lambda completions: [completions == [SAID]],
        lambda prompts, completions: [(prompts, completions) == ([CHAT], [SAID])],
        lambda asked, completions: [(asked, completions) == ([CHAT], [SAID])],
        lambda prompts, completions, /, level: [(prompts, completions, level) == ([CHAT], [SAID], [3])],
        lambda level, completions, **kwargs: [(level, completions) == ([3], [SAID])],
        lambda prompts, completions, **kwargs: [(completions, kwargs["completion_ids"]) == ([SAID], [[1, 2]])],
        lambda *args, **kwargs: [kwargs["completions"] == [SAID]],
        decorated(lambda prompts, completions, **kwargs: [completions == [SAID]]),
        lambda replies: [replies == ["Hi there"]],
        lambda replies, prompts: [(prompts, replies) == ([CHAT], ["Hi there"])],
        lambda level, replies: [(level, replies) == ([3], ["Hi there"])],
        lambda *, replies, completions: [(replies, completions) == (["Hi there"], [SAID])],
        lambda prompts, replies, **columns: [(replies, columns) == (["Hi there"], {"level": [3]})],
        lambda prompts, replies, completion_ids, other=5: [(completion_ids, other) == ([[1, 2]], 5)],
        lambda asked, said, level: [(asked, said, level) == ([CHAT], ["Hi there"], [3])],
        lambda *both: [both == ([CHAT], ["Hi there"])],
        decorated(lambda prompts, replies, level: [replies == ["Hi there"]]),
    ],
)
def test_the_parameters_names_decide_what_a_function_gets(function):
    assert totals(of_functions(function), make_episode("Hi there", level=3)) == [1]


@pytest.mark.parametrize(
    "function",
    [
        lambda responses, answer: [],
        lambda answer, responses: [],
        lambda prompts, answer, **kwargs: [],
        lambda outputs, prompts: [],
    ],
)
def test_a_parameter_that_would_get_something_else_by_position_is_refused(function):
    with pytest.raises(UserError, match="Name the parameter for the completions' texts `replies`"):
        of_functions(function).expect_columns(["answer"])


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_function_runs_in_the_callers_gradient_mode_and_cannot_stay_in_inference_mode(has_gradients):
    mode = torch.inference_mode()

    def staying(replies):
        found = torch.is_grad_enabled()
        mode.__enter__()
        return [found]

    try:
        with torch.set_grad_enabled(has_gradients):
            assert totals(of_functions(staying), make_episode("x")) == [has_gradients]
        weight = torch.ones(1, requires_grad=True)
        (weight * torch.full((1,), 3.0)).backward()
        assert weight.grad == 3
    finally:
        with torch.enable_grad():
            mode.__exit__(None, None, None)


def test_a_function_that_raises_is_called_once():
    calls = []
    with pytest.raises(UserError, match="raised KeyError"):
        totals(
            of_functions(lambda prompts, completions, **kwargs: calls.append(1) or kwargs["level"]), make_episode("Hi")
        )
    assert calls == [1]


def test_a_column_is_none_for_a_row_that_lacks_it_and_refused_if_all_do():
    rewards = of_functions(
        lambda completions, **kwargs: [kwargs["level"] == [None]],
        lambda prompts, replies, level: [level == [None]],
        lambda prompts, replies, **columns: [columns["level"] == [None]],
    )
    rewards.expect_columns(["level"])
    assert totals(rewards, make_episode("A")) == totals(rewards, make_episode("A", level=None)) == [111]
    with pytest.raises(UserError, match=r"The reward b failed: .* no 'level', only \['answer'\]"):
        rewards.expect_columns(["answer"])


def test_none_and_nan_leave_a_term_out_and_infinity_is_refused():
    rewards = of_functions(lambda p, r: [1, None, math.nan], lambda p, r: [2, 3, None], length_penalty=0.25)
    grades, _ = rewards([make_episode("x")] * 3)
    assert [(grade.reward, grade.terms) for grade in grades] == [(20.5, {"a": 1, "b": 2}), (29.5, {"b": 3}), (None, {})]
    assert grades[2].skipped == {"a": "returned nan", "b": "returned None"}
    with pytest.raises(UserError, match="returned -inf for 'x'"):
        totals(of_functions(lambda p, r: [-math.inf]), make_episode("x"))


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
        return totals(rewards, make_episode("Hi there"))

    assert totals(rewards, make_episode("Hi there")) == asyncio.run(notebook_cell()) == [382]


@pytest.mark.parametrize(("fault", "said"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit")])
def test_an_async_function_that_fails_in_a_task_of_its_own_stops_with_the_cause(fault, said):
    async def part():
        fault()

    async def function(completions, **kwargs):
        return await asyncio.gather(part())

    with pytest.raises(UserError, match=rf"The reward a raised {said} \(.*test_functions.py, line"):
        totals(of_functions(function), make_episode("x"))


def test_extra_values_must_be_one_for_each_completion():
    rewards = of_functions(lambda completions, log_extra, **kwargs: log_extra("note", [1]) or [0, 0])
    with pytest.raises(UserError, match="log_extra 1 values of 'note' for 2 completions"):
        totals(rewards, make_episode("x"), make_episode("y"))


def test_extra_values_are_valid_json():
    values = [{"ratio": math.nan, "ends": torch.tensor([math.inf, 2])}]
    grades, _ = of_functions(lambda completions, log_extra: log_extra("note", values) or [0])([make_episode("x")])
    assert grades[0].extra == {"note": {"ratio": None, "ends": [None, 2]}}


@pytest.mark.parametrize("value", [10**400, -(10**5000), 1e308, -1e20], ids="abcd")
def test_a_number_too_large_to_train_on_is_refused(value):
    with pytest.raises(UserError, match=r"The reward a returned .* Return numbers within"):
        totals(of_functions(lambda p, r: [value]), make_episode("x"))


@pytest.mark.parametrize("kind", [asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, MemoryError, BaseException])
def test_whatever_a_function_raises_is_an_error_that_names_it(kind):
    def plain(replies):
        raise kind

    async def awaited(replies):
        raise kind

    for function in (plain, awaited):
        with pytest.raises(UserError, match=f"The reward a raised {kind.__name__}"):
            totals(of_functions(function), make_episode("x"))


def test_what_a_function_changes_in_the_process_is_put_back(tmp_path):
    def state():
        made = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return os.path.realpath("."), sys.stdout, made.requires_grad, made.dtype, made.device, torch.get_num_threads()

    def meddling(replies):
        os.chdir(tmp_path)
        sys.stdout = None
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.set_autocast_enabled("cpu", True)
        return [0]

    async def moving(replies):
        os.chdir(tmp_path)
        return [0]

    before = state()
    assert totals(of_functions(meddling, lambda replies: [state() == before], moving), make_episode("x")) == [10]
    assert state() == before

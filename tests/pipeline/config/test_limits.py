"""Settings on either side of what the checks allow."""

import pytest

from data.errors import UserError
from tests.support import configure


@pytest.mark.parametrize("loss", ["sigmoid", "robust"])
def test_label_smoothing_stays_below_a_half_where_a_preference_says_nothing(loss):
    configure(f"mode.loss={loss}", "mode.label_smoothing=0.49")
    with pytest.raises(UserError, match=r"must be below 0\.5"):
        configure(f"mode.loss={loss}", "mode.label_smoothing=0.5")


@pytest.mark.parametrize("processor", ["iter_dpo", "ranked", "labels", "rs"])
def test_greedy_samples_are_refused_where_a_prompts_samples_are_compared(processor):
    with pytest.raises(UserError, match=r"sampling\.temperature above 0"):
        configure("mode=iterative", f"mode.processor={processor}", "sampling.temperature=0")


@pytest.mark.parametrize("overrides", ["mode.processor=csft", "mode.processor=rs mode.threshold=0.5"])
def test_greedy_samples_will_do_where_each_is_judged_alone(overrides):
    assert configure("mode=iterative", *overrides.split(), "sampling.temperature=0").sampling.temperature == 0


@pytest.mark.parametrize("name", ["mine.py:loss", "package.mine:loss", "mine:loss", "package.mine.loss"])
def test_a_users_loss_may_have_options_however_it_is_named(name):
    assert configure(f"mode.loss={name}", "+mode.options.margin=2").mode.options == {"margin": 2}


@pytest.mark.parametrize("processor", ["iter_dpo", "ranked", "csft"])
def test_a_threshold_is_refused_where_it_would_be_ignored(processor):
    with pytest.raises(UserError, match=r"mode\.threshold has no effect"):
        configure("mode=iterative", f"mode.processor={processor}", "mode.threshold=1")


def test_a_custom_algorithm_may_read_any_key_of_the_mode():
    mode = configure("mode=sft", "mode.algorithm=a.py:A", "+mode.options.a=2", "mode.gamma=1", "mode.clip=0.1").mode
    assert (mode.options, mode.gamma, mode.clip) == ({"a": 2}, 1, 0.1)


@pytest.mark.parametrize("task", ["train", "plan", "inspect"])
def test_callbacks_are_accepted_wherever_training_keys_are(task):
    assert configure(f"task={task}", "callbacks=[mine.py:watch]").callbacks == ["mine.py:watch"]

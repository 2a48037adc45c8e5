import pytest

from conf.schema import Data, Mode
from pipeline.config import rules
from tests.support import configure

SMALL, LARGE = 576, 4096


def rate(*overrides, width=SMALL, steps=1000):
    return rules.learning_rate(configure(*overrides), width, steps).value


@pytest.mark.parametrize(
    ("mode", "small", "large"), [("dpo", 5e-6, 5e-7), ("kto", 5e-6, 5e-7), ("sft", 2e-5, 1e-5), ("grpo", 2e-6, 1e-6)]
)
def test_a_long_run_gets_the_rate_that_is_usual_for_its_mode_and_size(mode, small, large):
    assert (rate(f"mode={mode}"), rate(f"mode={mode}", width=LARGE)) == (small, large)
    assert large < rate(f"mode={mode}", width=2048) < small


def test_adapters_take_a_higher_rate_which_falls_with_their_alpha():
    assert rate("model.lora.rank=16") == pytest.approx(15 * 5e-6)
    assert rate("model.lora.rank=64", "model.lora.alpha=32") == rate("model.lora.rank=16")
    assert rate("model.lora.rank=64") == pytest.approx(7.5 * 5e-6, rel=0.02)


def test_a_short_run_takes_a_higher_rate_and_a_large_model_still_a_low_one():
    assert rate(steps=10) == rate(steps=30) > rate(steps=120) > rate(steps=500)
    assert rate(width=LARGE, steps=10) == 1e-6


def test_a_short_run_on_repetitive_replies_takes_a_lower_rate():
    fresh = [list(range(20 * at, 20 * at + 11)) for at in range(12)]  # 9 triples each
    assert [rules.variety(fresh[:count] * (12 // count)) for count in (12, 6, 1)] == [1, 0.5, pytest.approx(1 / 3)]
    rates = [rules.learning_rate(configure(), SMALL, steps, 0.5).value for steps in (30, 500)]
    assert rates == [rate(steps=30) / 2, rate(steps=500)]


def test_a_loss_that_imitates_takes_the_rate_of_sft():
    assert rate("mode.loss=orpo") == rate("mode=sft") > rate("mode.loss=ipo")


@pytest.mark.parametrize(("loss", "beta"), [(None, 0.1), ("ipo", 0.1), ("simpo", 2.0), ("sigmoid_norm", 5.0)])
def test_beta_follows_the_loss(loss, beta):
    assert rules.for_loss(Mode(loss=loss))["mode.beta"].value == beta


def test_classes_are_balanced_unless_their_weights_are_given():
    assert rules.for_loss(Mode("kto"))["mode.balance"].value is True
    assert rules.for_loss(Mode("kto", undesirable_weight=2.0))["mode.balance"].value is False


@pytest.mark.parametrize(
    ("length", "template", "options", "tokens"),
    [
        (8192, "{{ content }}", {}, 512),
        (32768, "<think>", {}, 4096),
        (32768, "<think>", {"enable_thinking": False}, 512),
        (4096, "<think>", {}, 2048),
        (600, None, {}, 300),
    ],
)
def test_a_sample_has_room_for_an_answer_and_its_reasoning_within_the_context(length, template, options, tokens):
    assert rules.max_new_tokens(Data(max_length=length, template_options=options), template).value == tokens


@pytest.mark.parametrize(("steps", "epochs"), [(1, 5), (7, 5), (12, 3), (29, 2), (30, 1), (5000, 1)])
def test_a_small_file_gets_more_epochs(steps, epochs):
    assert rules.epochs(configure("data.max_examples=51"), 50, steps)["train.epochs"].value == epochs
    assert rules.epochs(configure("data.max_examples=50"), 50, steps)["train.epochs"].value == 1

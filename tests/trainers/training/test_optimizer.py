"""The schedule, and the seam that any optimizer fits."""

import math
from functools import partial

import pytest
import torch
from transformers import get_scheduler

from conf.schema import Train
from tests.pipeline.runs.test_restarts import assert_identical
from trainers.distributed.ranks import join_ranks
from trainers.training import loop
from trainers.training.checkpoints import Checkpoints
from trainers.training.optimizer import gradient_norm, learning_rate, update


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_are_those_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    oracle = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10)
    for done in range(10):
        config = Train(lr=0.3, schedule=schedule, warmup_steps=warmup)
        assert learning_rate(config, done, 10) == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


def test_a_fraction_of_the_epochs_and_of_the_steps_is_rounded_up_as_in_transformers(run):
    result = run("train.batch_size=2", "train.epochs=1.3", "train.warmup_ratio=0.2", "train.schedule=constant")
    assert result.curve("train/learning_rate") == pytest.approx(
        [0, 1e-3 / 3, 2e-3 / 3, *[1e-3] * 8]
    )  # 10.4 steps, 2.2 of 11


class Counting(torch.optim.Optimizer):
    """Its state is unlike AdamW's: bytes, a tensor of another shape, and plain numbers for a weight and a group."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(signs=torch.zeros_like(weight, dtype=torch.int8), norms=torch.ones(3), count=0)
                state["signs"] += weight.grad.sign().to(torch.int8)
                state["norms"][state["count"] % 3] = weight.grad.norm()
                state["count"] += 1
                weight -= group["lr"] * state["signs"] * state["norms"].sum() / (state["count"] + group["calls"])


OPTIMIZERS = {
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "AdamW": torch.optim.AdamW,
    "AMSGrad": partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    "SGD": torch.optim.SGD,
    "SGD with momentum": partial(torch.optim.SGD, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "a user's": Counting,
}
any_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def started(make):
    """A model whose last layer is never used, and its optimizer."""
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Linear(4, 3), torch.nn.Linear(2, 2)])
    return model, make(model.parameters(), lr=0.1)


def backward(model, step):
    loss = model[0](torch.arange(4.0).roll(step)).square().sum() * 10 ** (step % 2)
    loss.backward()
    return loss.detach()


def train(model, optimizer, steps, max_norm=0.5):
    for step in steps:
        update(optimizer, 0.1, backward(model, step), gradient_norm(model), max_norm)
    return model.state_dict()


@any_optimizer
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e9])
def test_any_optimizer_is_given_the_clipped_gradient(make, max_norm):
    model, optimizer = started(make)
    for step in range(3):
        backward(model, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(train(*started(make), range(3), max_norm), model.state_dict())


@any_optimizer
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_neither_the_weights_nor_the_state(make, fault):
    model, optimizer = started(make)
    train(model, optimizer, [0])
    loss = backward(model, 7)
    (loss if fault == "loss" else model[0].bias.grad).mul_(math.inf)
    update(optimizer, 0.1, loss, gradient_norm(model), 0.5)
    torch.testing.assert_close(train(model, optimizer, [1]), train(*started(make), [0, 1]), rtol=0, atol=0)


@any_optimizer
def test_a_checkpoint_holds_whatever_state_the_optimizer_has(make, tmp_path):
    checkpoints, (model, optimizer) = Checkpoints(tmp_path, join_ranks(), keep=1), started(make)
    train(model, optimizer, range(2))
    checkpoints.save("step-2", model, optimizer, {})
    model, optimizer = started(make)
    checkpoints.latest().load(model, optimizer)
    assert model[1].weight not in optimizer.state
    torch.testing.assert_close(train(model, optimizer, range(2, 5)), train(*started(make), range(5)), rtol=0, atol=0)


def test_a_run_with_another_optimizer_resumes_exactly(run, stop_at, monkeypatch):
    usual = ("train.batch_size=4", "train.save_every=2")
    adamw = run(*usual)
    monkeypatch.setattr(loop, "make_optimizer", lambda model, config: Counting(model.parameters(), config.lr))
    stop_at(4, *usual)
    assert_identical(continued := run(*usual, folder="stopped"), run(*usual))
    assert continued.curve() != adamw.curve()

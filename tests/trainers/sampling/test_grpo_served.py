"""Whole GRPO runs on the stand-in for vLLM: in turn, ahead, on two ranks, and with a server that dies."""

import threading
from itertools import count

import pytest
import torch

from data.errors import ServerLost
from tests.support import Result, launch
from tests.trainers.sampling.served import SMALL, on
from tests.trainers.sampling.stand_in import DROP
from trainers.training.token_trainer import TokenTrainer

SAMPLES, BATCH = 3, 2  # by the first, a batch's requests differ from the probe's and the evaluation's
GRPO = ("mode=grpo", *SMALL, f"mode.samples={SAMPLES}", f"train.batch_size={BATCH}", "train.max_steps=3")
STEPS = (*GRPO, "train.lr=0.01", "train.log_every=1", "sampling.temperature=0.7")
LORA = ("model.lora.rank=4", "mode.beta=0.1")
GAP = "train/sampling/sampling_logp_difference/max"


def dies(server, when):
    """Make the server drop all requests from the first of which `when` holds, until `server.before` is set again."""
    dead = threading.Event()

    def before(route, body):
        if when(body):
            dead.set()
        return DROP if dead.is_set() else None

    server.before = before


def in_batch(number):
    requests = count()
    return lambda body: body.get("n") == SAMPLES and next(requests) // BATCH == number - 1


def revive(server):
    server.restart()
    server.before = lambda route, body: None


def completions(result, step):
    return [line["reply_ids"] for line in result.lines("samples.jsonl") if line["step"] == step]


def same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=tolerance)


def test_ahead_a_batch_is_sampled_while_the_last_one_trains_from_the_weights_before_it(run, serve, monkeypatch):
    server, asked, trained, overlaps = serve(), threading.Event(), threading.Event(), []
    unchanged = run(*STEPS, *on(server), "train.lr=1e-12")
    second, queue = in_batch(2), TokenTrainer.queue

    def hold(route, body):
        if second(body):
            asked.set()
            overlaps.append(trained.wait(5))

    def train(self, *arguments):
        overlaps.append(asked.wait(5))
        queued = queue(self, *arguments)
        trained.set()
        return queued

    server.before = hold
    monkeypatch.setattr(TokenTrainer, "queue", train)
    ahead = run(*STEPS, *on(server), "sampling.ahead=true")
    assert overlaps == [True] * (BATCH + 3)
    assert completions(ahead, 2) == completions(unchanged, 2) and completions(ahead, 3) != completions(unchanged, 3)
    first, *later = ahead.curve(GAP)
    assert first < 1e-4 and min(later) > 0.1
    assert [body.get("n") for body in server.bodies("completions")].count(SAMPLES) == 2 * 3 * BATCH


@pytest.mark.parametrize(
    "settings", [(), *(pytest.param(more, marks=pytest.mark.slow) for more in (LORA, ("mode.updates=2",)))]
)
def test_a_dead_server_ends_the_run_with_a_checkpoint_from_which_it_resumes(settings, run, serve, capsys):
    server = serve()
    settings = (*STEPS, *on(server), *settings)
    whole = run(*settings)
    dies(server, in_batch(2))
    with pytest.raises(ServerLost, match=r"(?s)does not answer.*vllm serve"):
        run(*settings, "sampling.patience=0.3", folder="halted")
    step = 2 if "mode.updates=2" in settings else 1
    assert f"Saved step {step}." in capsys.readouterr().out
    revive(server)
    again = run(*settings, folder="halted")
    assert "Resuming from" in capsys.readouterr().out
    same_weights(again, whole)
    assert again.lines("samples.jsonl") == whole.lines("samples.jsonl") and again.curve(GAP) == whole.curve(GAP)
    assert step == 2 or max(whole.curve(GAP)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("place", ["ahead", "evaluation"])
def test_a_server_that_dies_in_the_background_or_in_an_evaluation_costs_no_step(place, run, serve, held_out):
    server, evaluated = serve(), count()
    settings = (*STEPS, *on(server), held_out, "sampling.ahead=true", "train.eval_every=1")
    in_evaluation = lambda body: body.get("n") == 1 and next(evaluated) == 4  # noqa: E731
    dies(server, in_batch(3) if place == "ahead" else in_evaluation)
    with pytest.raises(ServerLost, match="does not answer"):
        run(*settings, "sampling.patience=0.3", folder="halted")
    revive(server)
    server.requests.clear()
    result = run(*settings, folder="halted")
    assert [body.get("n") for body in server.bodies("completions")].count(SAMPLES) == BATCH
    assert [line["step"] for line in result.lines("samples.jsonl")] == sorted([1, 2, 3] * BATCH * SAMPLES)
    assert len(result.curve()) == 3 and len(result.curve("eval/reward")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("parallel=fsdp",), ("parallel=fsdp", *LORA), ("parallel=ddp", *LORA)])
def test_two_ranks_lose_a_server_together_and_end_as_one_process_does(settings, run, serve, pairs, tmp_path):
    server, result = serve(), Result(tmp_path / "ranks")
    data = ("data=local", f"data.path={pairs}", "data.eval_fraction=0")
    settings = (*STEPS, *on(server), *data, "train.precision=fp32", "train.eps=1e-3", *settings)
    alone = run(*settings)
    dies(server, in_batch(2))
    done = launch(tmp_path, *settings, f"run_dir={result.folder}", "sampling.patience=0.3", ranks=2, check=False)
    assert done.returncode and "Saved step 1." in done.stdout and "repeat the command:" in done.stdout + done.stderr
    revive(server)
    launch(tmp_path, *settings, f"run_dir={result.folder}", ranks=2)
    assert all(completions(result, step) == completions(alone, step) for step in (1, 2, 3))
    assert max(result.curve(GAP)) < 1e-4
    same_weights(result, alone, 1e-5)

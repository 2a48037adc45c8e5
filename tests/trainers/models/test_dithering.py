"""In 16 bits, a run sees its smallest updates, and saves the model that it measured."""

import math
import signal
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.pipeline.tasks.test_export import export
from tests.support import Result, launch
from tests.tiny import saved, tiny_model
from tests.trainers.architectures import build
from trainers.models.dithering import Dithering
from trainers.scoring.probe import choose_packing, probe_batch
from trainers.scoring.scorer import Scorer

MATRIX = "model.layers.0.mlp.up_proj.weight"


def held_out(pairs):
    return f"data.eval_path={pairs}", "data.chat=false"


@pytest.fixture
def usual(tmp_path, pairs):
    """A checkpoint in bf16, and updates that add up to less than half of most weights' rounding step."""
    source = saved(tiny_model().bfloat16(), tmp_path / "source")
    return f"model.path={source}", "train.lr=5e-6", "train.max_steps=4", "train.schedule=constant", *held_out(pairs)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_a_tenth_of_a_rounding_step_moves_a_tenth_of_the_weights_and_no_update_moves_none(precision):
    model = tiny_model()
    weight = model.get_parameter(MATRIX).data.fill_(1.5)
    weight[0] = 0
    start, dithering = weight.clone(), Dithering(model, precision)
    dithering.spread()
    spread = weight.clone()
    assert torch.equal(weight.to(precision).float(), start) and not torch.equal(weight, start)
    dithering.spread()
    assert torch.equal(weight, spread)
    step = torch.finfo(precision).eps
    weight[1:] += step / 10
    dithering.settle()
    assert set(weight[1:].flatten().tolist()) == {1.5, 1.5 + step}
    assert (weight[1:] > 1.5).float().mean().item() == pytest.approx(0.1, abs=0.015)


def test_each_column_of_a_wide_matrix_follows_the_update_and_a_second_run_moves_other_weights():
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight = weight = torch.nn.Parameter(torch.full((512, 4096), 1.5))
    step = torch.finfo(torch.bfloat16).eps
    for _ in range(2):
        dithering = Dithering(model, torch.bfloat16)
        dithering.spread()
        weight.data += step / 10
        dithering.settle()
    steps = (weight.data - 1.5) / step
    assert steps.mean(0).std().item() == pytest.approx(math.sqrt(2 * 0.1 * 0.9 / 512), rel=0.2)
    assert (steps == 2).float().mean().item() == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("layout", ["padded", "with the model's own head"])
@pytest.mark.parametrize("family", ["gpt2", "phi", "mixtral", "qwen3_next"])
def test_dithering_changes_no_score(family, layout):
    scorer = Scorer(build(family).bfloat16().float(), torch.bfloat16)
    if layout == "padded":
        choose_packing(scorer, layout, 64)
    batch, weights = probe_batch(scorer), deepcopy(scorer.model.state_dict())
    before = scorer(batch)
    Dithering(scorer.model, torch.bfloat16, casts_head=bool(scorer.logits)).spread()
    assert torch.equal(scorer(batch), before)
    assert not all(torch.equal(weights[name], now) for name, now in scorer.model.state_dict().items())


def test_weights_that_hold_more_than_16_bits_are_left_exact():
    model = tiny_model()
    start, dithering = model.get_parameter(MATRIX).clone(), Dithering(model, torch.bfloat16)
    dithering.spread()
    dithering.settle()
    assert torch.equal(model.get_parameter(MATRIX), start)


def test_a_short_run_in_bf16_reports_what_fp32_learns_and_what_the_saved_model_does(run, usual, pairs):
    exact, rounded = (run(*usual, f"train.precision={name}") for name in ("fp32", "bf16"))
    models = f"model.path={rounded.folder / 'model'}", usual[0].replace("path", "reference", 1)
    measured = run("task=eval", *models, *held_out(pairs))
    margin = rounded.summary["eval"]["rewards/margins"]
    assert rounded.curve()[0] == pytest.approx(math.log(2), abs=1e-4)
    assert margin == pytest.approx(exact.summary["eval"]["rewards/margins"], rel=0.1)
    assert margin == pytest.approx(measured.summary["eval"]["rewards/margins"], rel=0.1)


def test_a_resumed_run_and_an_exported_checkpoint_give_the_same_weights(run, stop_at, usual):
    usual = (*usual, "train.precision=bf16", "train.save_every=4", "train.keep_checkpoints=2")
    whole = run(*usual)
    stop_at(2, *usual, number=signal.SIGTERM)
    torch.testing.assert_close(run(*usual, folder="stopped").weights(), whole.weights(), rtol=0, atol=0)
    export(f"checkpoint={whole.folder / 'checkpoints' / 'step-4'}")
    torch.testing.assert_close(Result(whole.folder / "exports" / "step-4").weights(), whole.weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_sharded_ranks_round_the_same_weights_up_as_one_process(run, usual, pairs, tmp_path):
    usual = (*usual, "train.precision=bf16", "train.max_steps=1", "train.lr=2e-5")
    launch(tmp_path, f"data.path={pairs}", *usual, "parallel=fsdp", "run_dir=two", ranks=2)
    models = (tmp_path / "source", run(*usual).folder / "model", tmp_path / "two" / "model")
    start, one, two = (AutoModelForCausalLM.from_pretrained(path).get_parameter(MATRIX).float() for path in models)
    assert (one != two).sum() < 0.1 * (one != start).sum()

from statistics import fmean

import pytest
import torch

from data.errors import UserError
from tests.support import pair_rows
from tests.tiny import TOKENIZER, log_prob, saved
from tests.trainers.architectures import build

ROWS = pair_rows(3)


def balance(model, row, side):
    ids = torch.tensor([[*TOKENIZER(row["prompt"] + row[side]).input_ids, TOKENIZER.eos_token_id]])
    return model(ids, output_router_logits=True).aux_loss


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_router_loss_is_transformers_for_each_sequence_however_the_work_is_split(family, run, tmp_path):
    model = build(family)
    router = sum(balance(model, row, "chosen") for row in ROWS) / 3
    tokens = sum(len(row["chosen"]) + 1 for row in ROWS)
    loss = 2 * router - sum(log_prob(model, row["prompt"], row["chosen"]) for row in ROWS) / tokens
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    usual = ("mode=sft", f"model.path={saved(model, tmp_path / 'model')}", "train.batch_size=3", "mode.router_weight=2")
    for split in ("train.micro_tokens=1", "train.gradient_checkpointing=true", "train.layout=padded"):
        (line,) = run(*usual, split, rows=ROWS).lines()
        found = [line[f"train/{name}"] for name in ("router_loss", "loss", "grad_norm")]
        assert found == pytest.approx([router.item(), loss.item(), norm.item()], rel=1e-4)


def test_an_example_with_several_completions_counts_once(run, tmp_path):
    model, rows = (
        build("mixtral"),
        [{"prompt": "Q", "responses": ["a", "bb", "ccc"]}, {"prompt": "R", "responses": ["d", "e"]}],
    )
    means = [
        fmean(balance(model, row | {"it": completion}, "it").item() for completion in row["responses"]) for row in rows
    ]
    result = run(f"model.path={saved(model, tmp_path / 'm')}", "train.batch_size=2", "mode.router_weight=1", rows=rows)
    assert result.curve("train/router_loss") == pytest.approx([fmean(means)], rel=1e-4)


def test_a_model_without_a_router_is_refused(run):
    with pytest.raises(UserError, match=r"no router.*mode\.router_weight"):
        run("mode.router_weight=0.01")


def test_the_reference_needs_no_router_and_the_policy_does(run, tmp_path):
    dense, moe = (saved(build(family), tmp_path / family) for family in ("qwen3", "phimoe"))
    result = run(f"model.path={moe}", f"model.reference={dense}", "mode.router_weight=0.1", "train.max_steps=1")
    assert result.curve("train/router_loss") == pytest.approx([2], abs=0.6)
    with pytest.raises(UserError, match="has no router"):
        run(f"model.path={dense}", "mode.router_weight=0.1")

"""peft's other LoRA settings, against peft itself in a plain loop."""

import json
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import preftune
from data.errors import UserError
from tests.support import REWARDS, pair_rows, plain_log_prob
from tests.tiny import tiny_model
from trainers.models import tiny

slow = pytest.mark.slow
LORA, IDS = "model.lora.rank=4", torch.arange(10, 40)[None]
SFT = ("mode=sft", LORA, "data.shuffle=false", "train.schedule=constant", "train.max_grad_norm=1e9", "train.eps=1e-4")
SETTINGS = {
    "rslora": ("model.lora.rslora=true", {"use_rslora": True}),
    "dora": ("model.lora.dora=true", {"use_dora": True}),
    "norm": ("model.lora.modules_to_save=[norm]", {"modules_to_save": ["model.norm"]}),
}


def plain_steps(model):
    tokenizer, weights = tiny.tiny_tokenizer(), [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, eps=1e-4, weight_decay=0)
    for rows in (pair_rows(16)[:8], pair_rows(16)[8:]):
        replies = [[*tokenizer.encode(row["chosen"], add_special_tokens=False), tokenizer.eos_token_id] for row in rows]
        scores = [
            plain_log_prob(model, tokenizer.encode(row["prompt"]), own) for row, own in zip(rows, replies, strict=True)
        ]
        (-sum(scores) / sum(map(len, replies))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("name", SETTINGS)
def test_a_lora_setting_trains_and_merges_as_in_peft(run, name):
    setting, stored = SETTINGS[name]
    start, result = run(*SFT, setting, "train.lr=0"), run(*SFT, setting, "train.micro_tokens=60")
    assert stored.items() <= json.loads((result.folder / "adapter" / "adapter_config.json").read_text()).items()
    expected = plain_steps(PeftModel.from_pretrained(tiny_model(), start.folder / "adapter", is_trainable=True))(
        IDS
    ).logits
    adapted = PeftModel.from_pretrained(tiny_model(), result.folder / "adapter")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(result.folder / "model")):
        torch.testing.assert_close(model(IDS).logits, expected)


@slow
@pytest.mark.parametrize("setting", [*(own for own, _ in SETTINGS.values()), "model.lora.modules_to_save=[lm_head]"])
def test_each_setting_samples_restarts_exports_and_trains_on(run, stop_at, setting, tmp_path):
    given = ("mode=grpo", "reward=function", f"reward.function={REWARDS}:letters", "sampling.max_new_tokens=6")
    given += (LORA, setting, "train.lr=1e-2", "train.max_steps=3", "mode.beta=0.1")
    stop_at(2, *given, number=signal.SIGTERM)
    whole, resumed = run(*given, "train.save_every=1"), run(*given, folder="stopped")
    torch.testing.assert_close(whole.weights(), resumed.weights(), rtol=0, atol=0)
    assert whole.curve("train/kl")[0] == pytest.approx(0, abs=1e-6) and whole.curve("train/kl")[-1] > 1e-4

    logits = AutoModelForCausalLM.from_pretrained(whole.folder / "model")(IDS).logits
    again = run(f"model.path={whole.folder / 'adapter'}", LORA, "train.lr=0")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(again.folder / "model")(IDS).logits, logits)
    preftune.train("task=export", f"checkpoint={whole.folder / 'checkpoints' / 'step-2'}")
    exported = whole.folder / "exports" / "step-2"
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(exported / "model")(IDS).logits,
        PeftModel.from_pretrained(tiny_model(), exported / "adapter")(IDS).logits,
    )


def test_dropout_is_on_in_training_passes_alone_and_a_restart_draws_the_same_masks(run, stop_at, pairs):
    given = (*SFT, "train.lr=1e-2", "train.max_steps=3", "train.gradient_checkpointing=true")
    dropping = (*given, "model.lora.dropout=0.5")
    plain, whole = run(*given), run(*dropping, f"data.eval_path={pairs}")
    assert whole.curve()[0] == pytest.approx(plain.curve()[0]) and whole.curve()[2] != pytest.approx(plain.curve()[2])
    merged = run("task=eval", "mode=sft", f"model.path={whole.folder / 'model'}", f"data.eval_path={pairs}")
    assert whole.summary["eval"]["loss"] == pytest.approx(merged.summary["eval"]["loss"], rel=1e-5)
    stop_at(2, *dropping, "train.gradient_checkpointing=false", number=signal.SIGTERM)
    torch.testing.assert_close(run(*dropping, folder="stopped").weights(), whole.weights())


def test_a_layer_to_save_that_the_model_lacks_is_named(run):
    with pytest.raises(UserError, match=r"no layer embeddings\. Choose from .*embed_tokens"):
        run(LORA, "model.lora.modules_to_save=[embeddings]")

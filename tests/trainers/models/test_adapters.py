import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from data.errors import UserError
from tests.tiny import saved, tiny_model
from tests.trainers.architectures import build
from trainers.models.adapters import holds_embeddings
from trainers.models.files import ModelFiles

LORA = "model.lora.rank=4"
IDS = torch.arange(10, 40)[None]


def merged(result):
    return AutoModelForCausalLM.from_pretrained(result.folder / "model")


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_the_merged_model_is_the_base_with_its_adapter(run, mode):
    result = run(f"mode={mode}", LORA)
    adapted = PeftModel.from_pretrained(tiny_model(), result.folder / "adapter")
    torch.testing.assert_close(merged(result)(IDS).logits, adapted(IDS).logits)
    changed = {name for name, weight in tiny_model().state_dict().items() if not weight.equal(result.weights()[name])}
    assert len(changed) == 14  # seven matrices in each of two layers
    assert all("_proj" in name for name in changed)


def test_a_reward_model_trains_its_head_beside_its_adapters(run):
    frozen, trained = (run("mode=reward", LORA, f"train.lr={lr}") for lr in (0, 1e-3))
    assert not frozen.weights()["score.weight"].equal(trained.weights()["score.weight"])
    assert AutoModelForSequenceClassification.from_pretrained(trained.folder / "model")(IDS).logits.shape == (1, 1)


@pytest.mark.parametrize("second", [LORA, "model.lora.rank=0"])
@pytest.mark.parametrize("tokens", [(), ("data.chat=true", "data.template=chatml")])
@pytest.mark.slow
def test_dpo_from_a_trained_adapter_takes_the_adapted_model_as_its_reference(run, tokens, second):
    sft = run("mode=sft", LORA, "train.lr=1e-2", *tokens)
    dpo, from_merged = (run(f"model.path={sft.folder / part}", second, *tokens) for part in ("adapter", "model"))
    assert dpo.curve()[0] == pytest.approx(math.log(2), abs=1e-5)
    assert dpo.curve("train/logps/chosen")[0] == pytest.approx(from_merged.curve("train/logps/chosen")[0])
    assert dpo.curve("train/logps/chosen")[0] > run(*tokens).curve("train/logps/chosen")[0] + 1
    if second == LORA:  # the adapter that was trained on still stands for the whole change
        again = run(f"model.path={dpo.folder / 'adapter'}", "train.lr=0", *tokens)
        torch.testing.assert_close(merged(again)(IDS).logits, merged(dpo)(IDS).logits)


def test_new_adapters_share_their_base_models_reference_scores(run):
    run()
    assert run(LORA).summary["reference"]["scored"] == 0


def test_adapters_that_cannot_be_made_are_refused(run):
    with pytest.raises(UserError, match=r"no layer query\. Choose from .*q_proj"):
        run(LORA, "model.lora.targets=[q_proj,query]")
    with pytest.raises(UserError, match="adapter of rank 4"):
        run("model.lora.rank=8", f"model.path={run(LORA).folder / 'adapter'}")


def test_an_adapter_on_the_head_is_trained(run):
    result = run("mode=sft", LORA, "model.lora.targets=[lm_head]")
    assert result.summary["layout"] == "padded"
    assert not result.weights()["lm_head.weight"].equal(tiny_model().lm_head.weight)


def test_a_trained_adapter_on_the_embeddings_does_not_take_its_bases_reference_scores(run):
    settings = (LORA, "model.lora.targets=[embed_tokens]", "train.lr=1e-2")
    adapter = run(*settings).folder / "adapter"
    assert run(*settings, f"model.path={adapter}").curve()[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_run_that_is_named_best_finds_its_local_base(run, tmp_path):
    source = saved(tiny_model(), tmp_path / "source")
    folder = run(f"model.path={source}", LORA, "train.max_steps=1", folder="best").folder
    assert ModelFiles(str(folder / "adapter"), "model.path").base().path == str(source)


def test_trained_biases_are_not_taken_for_whole_embeddings(tmp_path):
    get_peft_model(build("qwen2"), LoraConfig(target_modules=["q_proj"], bias="lora_only")).save_pretrained(tmp_path)
    assert any(name.endswith(".bias") for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert not holds_embeddings(tmp_path)

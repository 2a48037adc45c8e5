"""What is saved is what was trained."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig

from data.errors import UserError
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import QUICK, assert_scores_as_trained, held_out, tensors
from trainers.models import merging

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # from peft, where a test calls it itself


@pytest.fixture
def tied(tmp_path):
    return saved(build("llama", tie_word_embeddings=True), tmp_path / "tied")


@pytest.mark.parametrize("targets", ["embed_tokens", "lm_head", "q_proj,embed_tokens,lm_head"])
def test_adapters_on_tied_embeddings_are_saved_as_they_were_trained(targets, tied, run, pairs):
    result = run(f"model.path={tied}", "model.lora.rank=2", f"model.lora.targets=[{targets}]", *QUICK, *held_out(pairs))
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)
    adapter = result.folder / "adapter"
    assert_scores_as_trained(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tied), adapter), result)
    merged = run("task=eval", f"model.path={adapter}", *held_out(pairs))
    assert merged.summary["eval"]["logps/chosen"] == pytest.approx(result.summary["eval"]["logps/chosen"], rel=1e-5)


def test_a_saved_model_that_scores_otherwise_fails_the_run_and_the_adapter_stays(tied, run, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_untie_adapted_embeddings", lambda model: None)
    with pytest.raises(UserError, match="does not score as the trained model does"):
        run(f"model.path={tied}", "model.lora.rank=2", "model.lora.targets=[lm_head]", *QUICK, "train.lr=0.1")
    assert (tmp_path / "run-0" / "adapter" / "adapter_model.safetensors").exists()


def test_an_adapter_stops_where_the_merged_model_does(tied, run):
    GenerationConfig(eos_token_id=[9], temperature=0.5, do_sample=True).save_pretrained(tied)
    folder = run(f"model.path={tied}", "model.lora.rank=2", *QUICK).folder
    for part in ("model", "adapter"):
        found = GenerationConfig.from_pretrained(folder / part)
        assert {9, TOKENIZER.eos_token_id} <= set(found.eos_token_id) and found.temperature == 0.5


def test_a_reward_models_adapter_can_be_evaluated(run, pairs, tmp_path):
    source = saved(build("lfm2"), tmp_path / "source")
    result = run("mode=reward", f"model.path={source}", "model.lora.rank=2", *QUICK, *held_out(pairs))
    again = run("task=eval", "mode=reward", f"model.path={result.folder / 'adapter'}", *held_out(pairs))
    assert again.summary["eval"] == pytest.approx(result.summary["eval"], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(("lr", "much"), [(3e-5, True), (1e-2, False)])
def test_saving_in_bf16_reports_the_share_of_the_change_that_is_lost(lr, much, rank, run, tmp_path, caplog):
    source = saved(build("llama").bfloat16(), tmp_path / "source")
    usual = (f"model.path={source}", f"model.lora.rank={rank}", *QUICK, f"train.lr={lr}")
    exact, result = run(*usual), run(*usual, "model.save_dtype=bf16")
    start, full, rounded = (
        torch.cat([weights[name].flatten() for name in sorted(weights)])
        for weights in (tensors(source), exact.weights(), result.weights())
    )
    assert rounded.dtype == torch.bfloat16 and rounded.equal(full.bfloat16())
    assert AutoModelForCausalLM.from_pretrained(result.folder / "model").dtype == torch.bfloat16
    change, left = full.double() - start, rounded.double() - start
    assert result.summary["lost_to_rounding"] == pytest.approx(
        max(0, 1 - float(left @ change / (change @ change))), abs=1e-4
    )
    assert ("Rounding to bf16 loses" in caplog.text) == much and "lost_to_rounding" not in exact.summary
    assert "does not score" not in caplog.text


def test_adapters_on_experts_in_bf16_are_checked_and_saved(run, tmp_path, caplog):
    source = saved(build("qwen3_moe"), tmp_path / "source")
    result = run(f"model.path={source}", "model.lora.rank=2", "train.precision=bf16", *QUICK)
    name = "model.layers.0.mlp.experts.0.down_proj.weight"
    assert not result.weights()[name].equal(tensors(source)[name].bfloat16().float())
    assert "could not be compared" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_in_bf16_warns_if_it_rounds_the_starting_weights(dtype, run, tmp_path, caplog):
    run(f"model.path={saved(build('llama').to(dtype), tmp_path / 'source')}", "train.optimizer=adamw_bf16", *QUICK)
    assert ("rounds the fp32 weights" in caplog.text) == (dtype == torch.float32)

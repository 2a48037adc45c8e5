"""A published checkpoint stays whole, whatever its class."""

import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from data.errors import UserError
from tests.support import pair_rows, plain_log_prob
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build

ROW = pair_rows(1)[0]
QUICK = ("train.max_steps=1", "train.batch_size=2", "train.lr=1e-2", "train.weight_decay=0.1")


def tensors(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


def add_tensors(folder, **extra):
    save_file(tensors(folder) | extra, folder / "model.safetensors", {"format": "pt"})


def held_out(pairs):
    """The first row alone, as plain text."""
    return f"data.eval_path={pairs}", "data.max_eval_examples=1", "data.take=first", "data.chat=false"


def assert_scores_as_trained(model, result):
    expected = result.summary["eval"]["logps/chosen"]
    tokenizer = AutoTokenizer.from_pretrained(result.folder / "model")
    reply = [*tokenizer(ROW["chosen"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    assert plain_log_prob(model, tokenizer(ROW["prompt"]).input_ids, reply).item() == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(result.summary["eval_before"]["logps/chosen"], rel=1e-4)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "mistral3"])
def test_a_multimodal_model_keeps_its_class_its_tower_its_unused_tensors_and_its_processor(
    family, rank, run, pairs, tmp_path
):
    source = saved(model := build(family), tmp_path / "source")
    add_tensors(
        source, **{"mtp.fc.weight": torch.ones(2, 3, dtype=torch.bfloat16), "mtp.layers.0.norm.weight": torch.ones(2)}
    )
    (source / "preprocessor_config.json").write_text('{"size": 7}')
    result = run(f"model.path={source}", f"model.lora.rank={rank}", *QUICK, *held_out(pairs))
    before, after = tensors(source), tensors(folder := result.folder / "model")
    assert before.keys() == after.keys() and result.summary["layout"] == "packed"
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (folder / "preprocessor_config.json").read_text() == '{"size": 7}'
    assert_scores_as_trained(type(model).from_pretrained(folder), result)
    if rank:
        adapted = PeftModel.from_pretrained(
            AutoModelForImageTextToText.from_pretrained(source), result.folder / "adapter"
        )
        assert_scores_as_trained(adapted, result)


def test_a_tied_head_that_the_source_stores_is_saved_as_trained_and_old_buffers_are_not(run, pairs, tmp_path):
    source = saved(model := build("llama", tie_word_embeddings=True), tmp_path / "source")
    add_tensors(
        source, **{"lm_head.weight": model.lm_head.weight.detach(), "model.layers.0.self_attn.bias": torch.ones(2)}
    )
    result = run(f"model.path={source}", *QUICK, *held_out(pairs))
    after = result.weights()
    assert (
        after["lm_head.weight"].equal(after["model.embed_tokens.weight"])
        and "model.layers.0.self_attn.bias" not in after
    )
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)


def test_unused_tensors_go_from_shards_to_shards(run, tmp_path, monkeypatch):
    deeper = build("llama", num_hidden_layers=3)
    deeper.config.num_hidden_layers = 2  # as a prediction head that is stored as one more layer
    deeper.save_pretrained(source := tmp_path / "source", max_shard_size="100KB")
    TOKENIZER.save_pretrained(source)
    save = type(deeper).save_pretrained
    monkeypatch.setattr(type(deeper), "save_pretrained", lambda *given: save(*given, max_shard_size="100KB"))
    folder = run(f"model.path={source}", *QUICK).folder / "model"
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == tensors(source).keys() == tensors(folder).keys()
    name = "model.layers.2.mlp.up_proj.weight"
    assert load_file(folder / index[name])[name].equal(tensors(source)[name])


def test_experts_that_are_published_in_mxfp4_train_and_are_saved_plain(run, pairs, tmp_path):
    source = saved(build("gpt_oss", intermediate_size=32), tmp_path / "source")
    stored = tensors(source)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        shape = (4, stored.pop(name).shape[2], 1)
        stored[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # two ones in each byte
        stored[f"{name}_scales"] = torch.full(shape, 127 - 3, dtype=torch.uint8)
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (source / "config.json").write_text(json.dumps(config))
    result = run(f"model.path={source}", "model.lora.rank=2", *QUICK, *held_out(pairs))
    assert_scores_as_trained(trained := AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)
    assert trained.model.layers[0].mlp.experts.down_proj.mean().item() == pytest.approx(1 / 8, abs=0.01)
    assert not [name for name in result.weights() if name.endswith(("_blocks", "_scales"))]


@pytest.mark.parametrize(("family", "rank"), [("mistral3", 2), ("lfm2", 0), ("qwen3_5", 0)])
@pytest.mark.slow
def test_a_reward_model_of_any_family_trains_loads_again_and_serves_as_a_reward(family, rank, run, pairs, tmp_path):
    source = saved(build(family), tmp_path / "source")
    result = run("mode=reward", f"model.path={source}", f"model.lora.rank={rank}", *QUICK, *held_out(pairs))
    folder, margin = result.folder / "model", result.summary["eval"]["rewards/margins"]
    assert result.summary["layout"] == "packed" and result.summary["eval"] != result.summary["eval_before"]
    again = run("task=eval", "mode=reward", f"model.path={folder}", *held_out(pairs))
    assert again.summary["eval"]["loss"] == pytest.approx(math.log1p(math.exp(-margin)), rel=1e-4)
    rounds = ("mode=iterative", "mode.rounds=1", "mode.prompts=2", "train.batch_size=2", "sampling.max_new_tokens=4")
    sample = run(*rounds, "reward=model", f"reward.path={folder}").lines("rounds/1/samples.jsonl")[0]
    body = type(build(family)).from_pretrained(folder).model
    ids = [*TOKENIZER(sample["prompt"] + sample["reply"]).input_ids, TOKENIZER.eos_token_id]
    expected = body(torch.tensor([ids])).last_hidden_state[0, -1] @ result.weights()["score.weight"][0]
    assert sample["reward"] == pytest.approx(expected.item(), abs=1e-4)
    with pytest.raises(UserError, match=r"is a reward model|would start at random"):
        run(f"model.path={folder}")

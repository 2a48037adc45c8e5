"""LoRA on a base in 4 or 8 bits, against plain models of the weights that bitsandbytes expands."""

import json
import math
import signal
import sys

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from data.errors import UserError
from pipeline.tasks.export import export
from tests.support import REWARDS, configure
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import QUICK, assert_scores_as_trained, held_out, tensors
from trainers.distributed.ranks import join_ranks
from trainers.models import quantization
from trainers.models.adapters import base_quantization
from trainers.models.files import ModelFiles
from trainers.models.quantized_linear import QuantizedLinear, weight_count
from trainers.rewards.classifier import Classifier
from trainers.runtime.weights import digest_weights

LORA = "model.lora.rank=2"
STEPS = ("train.max_steps=3", "train.batch_size=4", "train.lr=1e-2")


@pytest.fixture
def source(tmp_path):
    return saved(build("llama"), tmp_path / "source")


def rounded(matrix, kind):
    if kind == "int8":
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(matrix.half())
        return bnb.functional.int8_vectorwise_dequant(codes, scales)
    return bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(matrix, quant_type=kind, compress_statistics=True)
    )


def expanded(source, kind):
    """A plain Llama whose projections have been through quantization."""
    model = AutoModelForCausalLM.from_pretrained(source)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = rounded(weight.data, kind)
    return model


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantized_run_starts_at_ln_2_and_saves_a_model_that_scores_as_it_did(kind, source, run, pairs, tmp_path):
    usual = (LORA, *STEPS, *held_out(pairs))
    result = run(f"model.path={source}", f"model.quantization={kind}", *usual)
    assert result.curve()[0] == pytest.approx(math.log(2), abs=1e-6) and result.summary["layout"] == "packed"
    plain = run(f"model.path={saved(expanded(source, kind), tmp_path / 'expanded')}", *usual)
    for name in ("train/loss", "train/grad_norm", "train/logps/chosen"):
        assert result.curve(name) == pytest.approx(plain.curve(name), rel=1e-4)
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)
    assert_scores_as_trained(PeftModel.from_pretrained(expanded(source, kind), result.folder / "adapter"), result)
    assert tensors(result.folder / "model").keys() == tensors(source).keys()
    assert "quantiz" not in (result.folder / "model" / "config.json").read_text()


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_matrices_take_the_stated_bytes_and_none_is_kept_for_the_backward_pass(kind, tmp_path):
    source = saved(plain := build("llama", hidden_size=256, intermediate_size=512, head_dim=64), tmp_path / "wide")
    model = ModelFiles(str(source), "model.path").weights(torch.float32, quantized=kind)
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    assert len(layers) == 14 and weight_count(model) == plain.num_parameters()
    layer = model.model.layers[0].mlp.up_proj
    held = sum(buffer.nbytes for buffer in layer.buffers())
    assert held == pytest.approx(256 * 512 * quantization.bytes_per_weight(kind), rel=0.02)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        assert layer(torch.ones(3, 256, requires_grad=True)).requires_grad
    assert not kept


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_result_does_not_depend_on_the_split(kind, source, run):
    usual = (f"model.path={source}", f"model.quantization={kind}", LORA, *STEPS)
    whole = run(*usual)
    split = run(*usual, "train.micro_tokens=1", "train.layout=padded", "train.gradient_checkpointing=true")
    for name in ("train/loss", "train/grad_norm"):
        assert split.curve(name) == pytest.approx(whole.curve(name), rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3_5_moe", "mistral3", "mamba"])
def test_other_families_keep_their_names_their_towers_and_their_routers(family, run, pairs, tmp_path, caplog):
    source = saved(model := build(family), tmp_path / "source")
    result = run(f"model.path={source}", "model.quantization=nf4", LORA, *QUICK, *held_out(pairs))
    before, after = tensors(source), tensors(result.folder / "model")
    assert before.keys() == after.keys() and result.summary["layout"] == "packed"
    same = [name for name in before if any(part in name for part in ("vis", "projector", "mlp.gate.", "embed_"))]
    assert all(before[name].equal(after[name]) for name in same)
    assert_scores_as_trained(type(model).from_pretrained(result.folder / "model"), result)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("mode", ["sft", "kto", "reward", "iterative", "grpo"])
@pytest.mark.slow
def test_every_mode_trains_as_on_the_dequantized_weights(mode, source, run, tmp_path):
    usual = [f"mode={mode}", LORA, "train.max_steps=2", "train.batch_size=2"]
    if mode in ("iterative", "grpo"):
        usual += ["reward=function", f"reward.function={REWARDS}:letters", "sampling.max_new_tokens=6"]
        usual += ["mode.rounds=2", "mode.prompts=4"] if mode == "iterative" else ["mode.beta=0.1"]
    plain = run(f"model.path={saved(expanded(source, 'nf4'), tmp_path / 'expanded')}", *usual)
    result = run(f"model.path={source}", "model.quantization=nf4", *usual)
    for name in ("train/loss", "train/grad_norm"):
        assert result.curve(name) == pytest.approx(plain.curve(name), rel=1e-4)
    assert all(result.curve("train/grad_norm"))
    if mode == "reward":
        assert AutoModelForSequenceClassification.from_pretrained(result.folder / "model").config.num_labels == 1


def test_bf16_arithmetic_starts_at_ln_2_and_follows_fp32(run):
    usual = ("model.quantization=nf4", LORA, "train.max_steps=2")
    exact, rough = run(*usual), run(*usual, "train.precision=bf16")
    assert rough.curve()[0] == pytest.approx(math.log(2), abs=1e-3)
    assert rough.curve("train/grad_norm") == pytest.approx(exact.curve("train/grad_norm"), rel=0.03)


def test_a_stopped_run_resumes_exactly(run, stop_at):
    usual = ("model.quantization=nf4", LORA, *STEPS)
    stop_at(2, *usual, number=signal.SIGTERM)
    again, whole = run(*usual, folder="stopped"), run(*usual)
    assert again.curve() == whole.curve()
    assert all(weight.equal(whole.weights()[name]) for name, weight in again.weights().items())


def test_an_adapter_brings_its_quantized_base_with_it(source, run, pairs):
    first = run(f"model.path={source}", "model.quantization=nf4", LORA, *QUICK, *held_out(pairs))
    adapter, score = f"model.path={first.folder / 'adapter'}", first.summary["eval"]["logps/chosen"]
    assert run("task=eval", adapter, *held_out(pairs)).summary["eval"]["logps/chosen"] == pytest.approx(score, rel=1e-5)
    beside = run("task=eval", adapter, f"model.reference={source}", *held_out(pairs)).summary["eval"]
    assert beside["rewards/margins"] == pytest.approx(first.summary["eval"]["rewards/margins"], abs=1e-5)
    for rank in (0, 2):
        later = run(adapter, f"model.lora.rank={rank}", *QUICK, *held_out(pairs))
        assert later.summary["eval_before"]["logps/chosen"] == pytest.approx(score, rel=1e-5)
        assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(later.folder / "model"), later)
        assert (later.folder / "adapter" / "base_quantization.json").exists() == bool(rank)
    with pytest.raises(UserError, match=r"trained on a base in nf4\. Set model\.quantization=nf4"):
        run(adapter, LORA, "model.quantization=int8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 3, "quantization": "nf4"}', "format version 3.*Update preftune"),
        ('{"format_version": 1, "quantization": "nf5"}', "is damaged"),
        ('{"quantization": "nf4"}', "is damaged"),
        ("[]", "is damaged"),
    ],
)
def test_an_adapters_note_of_its_base_is_read_only_in_a_known_form(content, message, tmp_path):
    (tmp_path / "base_quantization.json").write_text(content)
    with pytest.raises(UserError, match=message):
        base_quantization(tmp_path)


def test_a_named_reference_is_quantized_too(source, run):
    result = run(f"model.path={source}", f"model.reference={source}", "model.quantization=nf4", LORA, *QUICK)
    assert result.curve()[0] == pytest.approx(math.log(2), abs=1e-6)


def published(source, folder, **settings):
    settings = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model.dequantize(torch.float32)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["q_proj"]},  # fp4, with a quantized head
        {"load_in_8bit": True},
    ],
)
@pytest.mark.slow
def test_a_checkpoint_that_bitsandbytes_published_trains_and_is_saved_plain(
    settings, rank, source, run, pairs, tmp_path
):
    plain = published(source, tmp_path / "published", **settings)
    save_file(plain.state_dict(), saved(build("llama"), tmp_path / "plain") / "model.safetensors", {"format": "pt"})
    usual = (f"model.lora.rank={rank}", *QUICK, "train.max_steps=2", *held_out(pairs))
    result, expected = (run(f"model.path={tmp_path / name}", *usual) for name in ("published", "plain"))
    assert result.curve("train/grad_norm") == pytest.approx(expected.curve("train/grad_norm"), rel=1e-4)
    assert tensors(result.folder / "model").keys() == tensors(source).keys()
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)


def describe(source, **stored):
    file = source / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": stored}))


def test_a_checkpoint_in_fp8_is_dequantized(source, run, pairs):
    stored, name = tensors(source), "model.layers.0.mlp.up_proj.weight"
    for matrix in [key for key in stored if key.endswith("_proj.weight")]:
        stored[f"{matrix}_scale_inv"] = torch.full([size // 16 for size in stored[matrix].shape], 0.25)
        stored[matrix] = (4 * stored[matrix]).to(torch.float8_e4m3fn)
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    describe(source, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    result = run(f"model.path={source}", LORA, "model.lora.targets=[q_proj]", *QUICK, *held_out(pairs))
    assert result.weights()[name].equal(stored[name].float() / 4)
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "none", "quantized in gptq.*model.quantization=nf4"),
        ({"quant_method": "awq", "bits": 4}, "nf4", "quantized in awq, which preftune cannot train"),
        ({"bits": 4, "group_size": 64}, "none", "quantized in a format without a name"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "nf4", "in int8 already.*leave model.quantization"),
    ],
)
def test_other_quantized_checkpoints_get_their_reason_before_any_weights_load(stored, wanted, message, source, run):
    describe(source, **stored)
    (source / "model.safetensors").unlink()
    with pytest.raises(UserError, match=message):
        run(f"model.path={source}", f"model.quantization={wanted}", LORA)


def test_quantization_needs_adapters_replicas_and_its_library(run, monkeypatch):
    with pytest.raises(UserError, match=r"cannot be trained\. Set model\.lora\.rank=16"):
        configure("model.quantization=nf4")
    with pytest.raises(UserError, match="parallel=fsdp cannot shard weights in int8"):
        configure("model.quantization=int8", LORA, "parallel=fsdp")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"in nf4 needs bitsandbytes.*pip install '\.\[memory\]'"):
        run("model.quantization=nf4", LORA)


def test_a_reward_model_in_bf16_is_never_loaded_in_fp32_but_for_its_head(run, monkeypatch):
    files = ModelFiles(str(run("mode=reward", *QUICK).folder / "model"), "reward.path")
    exact, asked, weights = files.weights(torch.float32, "SequenceClassification"), [], ModelFiles.weights
    monkeypatch.setattr(ModelFiles, "weights", lambda *given, **more: asked.append(given[1]) or weights(*given, **more))
    found = Classifier(files, None, torch.device("cpu"), torch.bfloat16).fingerprint()
    expected = [value if name == "score.weight" else value.bfloat16() for name, value in exact.state_dict().items()]
    assert found == digest_weights(expected) and set(asked) == {torch.bfloat16}


def test_an_adapter_on_a_reward_model_serves_as_a_reward(run):
    pytest.importorskip("transformers", "5.27")  # 5.17 does not load an adapter's head, and the run says so
    first = run("mode=reward", *QUICK).folder / "model"
    second = run("mode=reward", f"model.path={first}", LORA, *QUICK).folder
    ids = torch.tensor([[5, 6, 7]])
    adapter, merged = (
        Classifier(ModelFiles(str(second / part), "reward.path"), None, torch.device("cpu"), torch.float32)._model(ids)
        for part in ("adapter", "model")
    )
    torch.testing.assert_close(adapter.logits, merged.logits)


def test_a_run_on_a_published_base_exports_whatever_its_parallel_was(source, run, tmp_path):
    published(source, tmp_path / "published", load_in_4bit=True)
    result = run(f"model.path={tmp_path / 'published'}", LORA, "parallel=fsdp", *QUICK, "train.save_every=1")
    export(configure("task=export", f"checkpoint={result.folder}/checkpoints/step-1"), join_ranks())
    torch.testing.assert_close(tensors(result.folder / "exports" / "step-1" / "model"), result.weights())

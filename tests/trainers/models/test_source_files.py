"""A saved model keeps its source's files, and nothing of the machine that it was trained on."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, constants
from transformers import AutoConfig, AutoTokenizer, modeling_utils

from data.errors import UserError
from pipeline.runs.inputs import model_files, revisions
from tests.support import configure, pair_rows, write_rows
from tests.tiny import TOKENIZER, saved, tiny_model
from tests.trainers.models.test_published import QUICK, held_out
from trainers.models import files as model_loading
from trainers.models.files import ModelFiles

ROPE = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
KEPT = ("tokenizer.model", "LICENSE.txt", "NOTICE", "USE_POLICY.md")
LEFT = ("notes.txt", "license_key.txt", "license.lic")


def read(file):
    return json.loads(file.read_text())


def in_the_older_form(folder):
    """The tiny model as transformers 4 wrote models, on somebody's machine."""
    saved(tiny_model().bfloat16(), folder)
    config = {
        key: value for key, value in read(folder / "config.json").items() if key not in ("rope_parameters", "dtype")
    }
    tokens = {key: getattr(TOKENIZER, key) for key in ("bos_token", "eos_token", "pad_token")}
    entries = {token.pop("id"): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    older = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<|user|>"]}
    older |= {"added_tokens_decoder": entries, "chat_template": TOKENIZER.chat_template, "name_or_path": "/home/them"}
    contents = {
        "config.json": config | ROPE | {"torch_dtype": "bfloat16", "_name_or_path": "/home/them"},
        "tokenizer_config.json": tokens | older,
        "special_tokens_map.json": tokens,
    }
    for name, content in (contents | dict.fromkeys((*KEPT, *LEFT), "theirs")).items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Gives the folder of a commit of a hub model in an offline cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def folder_of(name, commit, tag="main"):
        (repository := tmp_path / "hub" / f"models--me--{name}").joinpath("refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / tag).write_text(commit)
        return repository / "snapshots" / commit

    return folder_of


def test_only_the_type_changes_in_the_sources_files(run, tmp_path):
    source = in_the_older_form(tmp_path / "source")
    model = run(f"model.path={source}", *QUICK).folder / "model"
    config, tokens = read(source / "config.json"), read(source / "tokenizer_config.json")
    del config["_name_or_path"], tokens["name_or_path"]
    assert read(model / "config.json") == config | {"torch_dtype": "float32", "dtype": "float32"}
    assert read(model / "tokenizer_config.json") == tokens and not any((model / name).exists() for name in LEFT)
    for name in (*KEPT, "tokenizer.json", "special_tokens_map.json"):
        assert (model / name).read_bytes() == (source / name).read_bytes()


def test_new_tokens_a_template_and_a_reward_head_are_entered_in_the_sources_files(run, cached):
    in_the_older_form(cached("base", "a" * 40))
    result = run(
        "model.path=me/base", "mode=reward", "data.chat=true", "data.template=chatml", "model.lora.rank=2", *QUICK
    )
    assert result.summary["revisions"] == {"model.path": "a" * 40}
    adapter = read(result.folder / "adapter" / "adapter_config.json")
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("me/base", "a" * 40)
    for folder in (result.folder / "adapter", result.folder / "model"):
        tokenizer, settings = AutoTokenizer.from_pretrained(folder), read(folder / "tokenizer_config.json")
        assert tokenizer.eos_token == read(folder / "special_tokens_map.json")["eos_token"] == "<|im_end|>"
        assert settings["added_tokens_decoder"][str(tokenizer.eos_token_id)]["content"] == "<|im_end|>"
        assert read(folder / "tokenizer.json")["added_tokens"][-1]["id"] == len(tokenizer) - 1
        assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "<|im_end|>" in settings["chat_template"]
        assert "extra_special_tokens" not in settings and (folder / "LICENSE.txt").exists()
    config = read(folder / "config.json")
    assert config.items() >= ROPE.items() and "rope_parameters" not in config
    assert (config["vocab_size"], config["architectures"]) == (len(tokenizer), ["LlamaForSequenceClassification"])
    assert AutoConfig.from_pretrained(folder).num_labels == 1


def test_a_hub_models_files_are_listed_from_the_hub(cached, monkeypatch):
    saved(tiny_model(), cached("base", "a" * 40))
    listed = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in ("LICENSE", "original/LICENSE")])
    monkeypatch.setattr(HfApi, "model_info", lambda *_, revision, **__: revision == "a" * 40 and listed)
    assert [name for name in ModelFiles("me/base", "model.path").names if "LICENSE" in name] == ["LICENSE"]


def test_each_hub_model_is_taken_at_its_revision(cached):
    for commit, tag in (("a", "main"), ("b", "old"), ("c", "scorer")):
        tiny_model().config.save_pretrained(cached("base", commit * 40, tag))
    models = ("model.path=me/base", "model.reference=me/base", "model.reference_revision=old")
    config = configure("task=eval", *models, "reward=model", "reward.path=me/base", "reward.revision=scorer")
    keys = ("model.path", "model.reference", "reward.terms.model.path")
    assert revisions(model_files(config)) == {key: commit * 40 for key, commit in zip(keys, "abc", strict=True)}
    student = configure("mode=distill", "model.path=me/base", "teacher.path=me/base", "teacher.revision=old")
    assert revisions(model_files(student))["teacher.path"] == "b" * 40


@pytest.mark.parametrize("kind", ["CausalLM", "SequenceClassification"])
def test_a_hub_model_with_pickled_weights_is_refused_and_no_conversion_is_asked_for(kind, tmp_path, monkeypatch):
    folder = saved(tiny_model(), tmp_path / "published")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")

    def from_the_hub(_, name, **__):
        return str(folder / name) if (folder / name).exists() else None

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(ModelFiles, "config", lambda _: AutoConfig.from_pretrained(folder))
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda *_, **__: pytest.fail("a conversion was asked for"))
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # for all that is not replaced here
    for module in (modeling_utils, model_loading):
        monkeypatch.setattr(module, "cached_file", from_the_hub)
    with pytest.raises(UserError, match=r"me/old has no model\.safetensors.*pickled weights are not loaded"):
        ModelFiles("me/old", "model.reference").weights(torch.float32, kind)


def test_nothing_private_is_saved_and_the_adapter_still_finds_its_base(run, pairs, tmp_path):
    source = in_the_older_form(tmp_path / "project" / "secret_base")
    data = ("data=local", f"data.path={write_rows(tmp_path / 'secret_clients.jsonl', pair_rows(4))}", *held_out(pairs))
    folder = run(
        f"model.path={source}", *data, "model.lora.rank=2", "train.keep_best=true", *QUICK, folder="project/a"
    ).folder
    files = [file for name in ("model", "adapter", "best") for file in (folder / name).rglob("*") if file.is_file()]
    private = (b"secret", b"pairs.jsonl", b"/home/", str(tmp_path).encode())
    assert [(file, text) for file in files for text in private if text in file.read_bytes()] == []

    def base_of(adapter):
        return ModelFiles(str(adapter), "model.path").base().path

    assert base_of(shutil.copytree(folder, tmp_path / "alone") / "best" / "adapter") == str(source)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    saved(tiny_model(), source)  # another model takes its place
    assert base_of(moved / "a" / "adapter") == str(moved / "secret_base")
    with pytest.raises(UserError, match=r"no longer at .*secret_base"):
        base_of(tmp_path / "alone" / "adapter")
    with pytest.raises(UserError, match="Set base_model_name_or_path"):
        base_of(shutil.copytree(moved / "a" / "adapter", tmp_path / "copied" / "adapter"))


def test_an_adapter_that_names_an_earlier_stage_follows_its_root(tmp_path):
    for name in ("sft/model", "dpo/adapter"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "stages.json").touch()
    settings = {"base_model_name_or_path": str(tmp_path / "gone" / "sft" / "model")}
    (tmp_path / "dpo" / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    assert ModelFiles(str(tmp_path / "dpo" / "adapter"), "model.path").base().path == str(tmp_path / "sft" / "model")

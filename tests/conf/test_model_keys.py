"""The keys under `model`."""

import sys

import huggingface_hub.constants
import pytest
import torch
import transformers.dynamic_module_utils
from safetensors.torch import load_file

from data.errors import UserError
from tests.support import pair_rows
from tests.tiny import log_prob, saved, tiny_model

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda layer, inputs, output: 3 * output)
"""


def sharpened(factor):
    model = tiny_model()
    model.model.norm.weight.data *= factor
    return model


def assert_starts_from(model, run, *overrides):
    (row,) = rows = pair_rows(1)
    result = run("mode=sft", "train.batch_size=1", *overrides, rows=rows)
    expected = log_prob(model, row["prompt"], row["chosen"]).item()
    assert result.curve("train/logps/chosen") == pytest.approx([expected], rel=1e-5)


def test_a_revision_is_the_commit_that_is_loaded(run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub" / "models--me--mine").joinpath("refs").mkdir(parents=True)
    for factor, name in enumerate(("main", "v1"), 1):
        (repository / "refs" / name).write_text(commit := str(factor) * 40)
        saved(sharpened(factor), repository / "snapshots" / commit)
    assert_starts_from(sharpened(1), run, "model.path=me/mine")
    assert_starts_from(sharpened(2), run, "model.path=me/mine", "model.revision=v1")


def test_a_models_own_code_runs_only_when_it_is_trusted(run, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = tiny_model()
    model.config.auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = saved(model, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"model_type": "llama"', '"model_type": "own"'))
    with pytest.raises(UserError, match=r"set model\.trust_remote_code=true"):
        run(f"model.path={folder}")
    try:
        assert_starts_from(sharpened(3), run, f"model.path={folder}", "model.trust_remote_code=true")
    finally:  # the package would go on pointing at this test's folder
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]


def test_adapters_of_the_rank_change_only_their_targets_by_alpha_over_rank(run):
    result = run("mode=sft", "model.lora.rank=2", "model.lora.alpha=10", "model.lora.targets=[v_proj]")
    adapter, merged = load_file(result.folder / "adapter" / "adapter_model.safetensors"), result.weights()
    for name, start in tiny_model().state_dict().items():
        if "v_proj" not in name:
            assert merged[name].equal(start)
            continue
        down, up = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        assert down.shape == (2, 64) and (up @ down).abs().max() > 1e-4
        torch.testing.assert_close(merged[name] - start, 5 * up @ down, rtol=0, atol=1e-7)

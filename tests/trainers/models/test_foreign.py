"""Checkpoints that keep another library's layers. A stand-in has the place of GPTQ's, which tests do not install."""

import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from data.errors import UserError
from tests.tiny import saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import QUICK, held_out, tensors
from tests.trainers.models.test_quantization import describe
from tests.trainers.rewards.test_rewards import prompted, rewards
from trainers.models import quantization

STEPS = 256  # of the integers, in a weight of 1


class IntegerLinear(nn.Module):
    """Like the layers of GPTQ and AWQ, it is no `nn.Linear`, and has integers in place of a `weight`."""

    def __init__(self, like):
        super().__init__()
        self.in_features, self.out_features = like.in_features, like.out_features
        self.register_buffer("qweight", torch.empty(like.weight.shape, dtype=torch.int32))

    def forward(self, hidden):
        return hidden @ (self.qweight.T / STEPS).to(hidden.dtype)


class Settings(QuantizationConfigMixin):
    def __init__(self, **stored):
        vars(self).update(stored)


class Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self):
        return False

    def _process_model_before_weight_loading(self, model, **options):
        for name, layer in list(model.named_modules()):
            if name.endswith("_proj"):
                model.set_submodule(name, IntegerLinear(layer))


@pytest.fixture
def twins(tmp_path, monkeypatch):
    """Saves a model in integers, and as a plain one of the same numbers."""
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "gptq", Quantizer)
    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "gptq", Settings)

    def save(model):
        matrices = {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}
        for weight in matrices.values():
            weight.data = (weight.data * STEPS).round() / STEPS
        stored = tensors(foreign := saved(model, tmp_path / "foreign"))
        for name in matrices:
            stored[name.replace(".weight", ".qweight")] = (stored.pop(name) * STEPS).int()
        save_file(stored, foreign / "model.safetensors", {"format": "pt"})
        describe(foreign, quant_method="gptq")
        return foreign, saved(model, tmp_path / "plain")

    return save


@pytest.mark.parametrize("rank", [0, 2])
def test_it_is_evaluated_and_serves_as_a_reference(rank, twins, run, pairs):
    folders, usual = twins(build("llama")), (f"model.lora.rank={rank}", *held_out(pairs))
    found, expected = (run("task=eval", f"model.path={folder}", *usual).summary["eval"] for folder in folders)
    assert found["logps/chosen"] == pytest.approx(expected["logps/chosen"], rel=1e-5)
    result = run(f"model.path={folders[1]}", f"model.reference={folders[0]}", *QUICK, *usual)
    assert result.summary["eval_before"]["rewards/chosen"] == pytest.approx(0, abs=1e-4)


def test_it_serves_as_a_reward(twins):
    folders = twins(AutoModelForSequenceClassification.from_config(build("llama", num_labels=1).config))
    found, expected = (rewards(path=str(folder))(prompted("Say", " hello")) for folder in folders)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"quant_method": "made-up"}, "quantized in made-up, which transformers cannot load"),
        ({"quant_method": "gptq", "bits": 4}, "Install the library that it needs"),
    ],
)
def test_one_that_cannot_load_gets_its_reason(stored, message, run, pairs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optimum.gptq", None)
    describe(source := saved(build("llama"), tmp_path / "source"), **stored)
    with pytest.raises(UserError, match=message):
        run("task=eval", f"model.path={source}", *held_out(pairs))


def test_compressed_tensors_is_dequantized_where_transformers_can_and_else_only_scores(monkeypatch):
    def kind(version, trains):
        monkeypatch.setattr(quantization, "transformers", SimpleNamespace(__version__=version))
        return quantization.resolve_kind("model.path=m", "compressed-tensors", "none", trains=trains)

    assert kind("5.27.0", trains=True) == "none"
    assert quantization.is_third_party(kind("5.17.0", trains=False))
    with pytest.raises(UserError, match=r"needs transformers 5\.27"):
        kind("5.17.0", trains=True)

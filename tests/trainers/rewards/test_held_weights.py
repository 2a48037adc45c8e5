"""A reward model is held in the host as it is stored, and computes as before in fp32."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.rewards.test_rewards import prompted
from trainers.models.files import ModelFiles
from trainers.rewards.classifier import Classifier


@pytest.mark.parametrize(
    ("family", "stored", "precision"),
    [
        ("bert", torch.bfloat16, torch.bfloat16),
        ("bert", torch.float16, torch.float32),
        ("llama", torch.bfloat16, torch.float32),
    ],
)
def test_a_model_in_16_bits_has_no_fp32_copy_between_its_uses_unless_it_stays(family, stored, precision, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = BertConfig(vocab_size=len(TOKENIZER), **sizes) if family == "bert" else build(family).config
    config.num_labels = 1
    model = AutoModelForSequenceClassification.from_config(config)
    folders = saved(model.to(stored), tmp_path / "narrow"), saved(model.float(), tmp_path / "wide")
    narrow, wide = (Classifier(ModelFiles(str(path), ""), None, torch.device("cpu"), precision) for path in folders)
    assert narrow([prompted("Say", " hello")]) == pytest.approx(wide([prompted("Say", " hello")]), rel=1e-6)
    assert {weight.dtype for weight in narrow._model.parameters()} == {stored}
    assert narrow.fingerprint() == wide.fingerprint()

    on_host = [(weight.data_ptr(), stored) for weight in narrow._model.parameters()]
    narrow.stays_on_device, places = True, []
    for _ in range(2):
        assert narrow([prompted("Say", " hello")]) == pytest.approx(wide([prompted("Say", " hello")]), rel=1e-6)
        places.append([(weight.data_ptr(), weight.dtype) for weight in narrow._model.parameters()])
    assert places[0] == places[1] and {dtype for _, dtype in places[0]} == {torch.float32}

    narrow.keep_on_device(False)
    assert [(weight.data_ptr(), weight.dtype) for weight in narrow._model.parameters()] == on_host

import pytest
from transformers import AutoModelForSequenceClassification, BertConfig

from tests.tiny import TOKENIZER, saved
from tests.trainers.rewards.test_rewards import prompted, rewards


@pytest.mark.parametrize(("labels", "problem"), [("ab", "multi_label_classification"), ("b", None)])
def test_a_label_that_excludes_no_other_has_a_probability_of_its_own(labels, problem, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(TOKENIZER), id2label=dict(enumerate(labels)), problem_type=problem, **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data.fill_(1.0)
    score = rewards(path=str(saved(model, tmp_path)), label="b")
    assert score(prompted("Say", " hello")) == pytest.approx([0.7310586])  # 1 / (1 + exp(-1))

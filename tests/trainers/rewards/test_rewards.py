import sys
from datetime import date

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, pipeline

from conf.schema import Data, Reward, Term
from data.corpus.rendering import Rendering
from data.errors import UserError
from data.layouts.turns import turn
from data.records import Record
from tests.episodes import episode
from trainers.models import tiny
from trainers.models.files import ModelFiles
from trainers.rewards.classifier import Classifier
from trainers.rewards.rewards import Rewards


def rewards(**term):
    rendering = Rendering(tiny.tiny_tokenizer(), Data())
    made = Rewards(Reward({"only": Term(**term)}), rendering, torch.device("cpu"), torch.float32, False, None)
    return lambda *episodes: [grade.reward for grade in made(episodes)[0]]


def prompted(prompt, text, **columns):
    return episode(text, prompt, columns=columns)


def test_the_exact_reward_reads_its_column():
    assert rewards(column="gold")(prompted("2+2?", "4", gold=4), prompted("2+3?", "4", gold=5)) == [1, 0]
    with pytest.raises(UserError, match="has no 'answer'"):
        rewards(column="answer")(prompted("2+2?", "4", gold=4))


def test_a_function_comes_by_import_path_or_file_and_gets_the_rows_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = "def score(prompts, replies, **columns):\n    return [len(prompts[0] + replies[0]) * columns['factor'][0]]\n"
    (tmp_path / "my_reward.py").write_text(code)
    for name in ("my_reward.py:score", "my_reward:score", "my_reward.score"):
        assert rewards(function=name)(prompted("ab", "cde", factor=3)) == [15]
    for name, message in (
        ("my_reward.py", "names no function"),
        ("absent.py:f", "cannot be"),
        ("my_reward:g", "no function g"),
    ):
        with pytest.raises(UserError, match=message):
            rewards(function=name)


def test_a_classifier_reads_text_through_its_own_tokenizer_and_template(tmp_path):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_tokens(["hello"])  # so that its ids are not the policy's
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} says {{ m.content }};{% endfor %}"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(tokenizer), id2label={0: "bad", 1: "good"}, initializer_range=0.5, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    chat = [turn("user", "Hi"), turn("assistant", "hello there")]
    inputs = tokenizer("Say hello", return_tensors="pt"), tokenizer.apply_chat_template(chat, return_tensors="pt")
    expected = [model(**given).logits.softmax(1)[0, 1].item() for given in inputs]
    score = rewards(path=str(tmp_path), label="GOOD")
    assert score(prompted("Say", " hello"), prompted([turn("user", "Hi")], "hello there")) == pytest.approx(
        expected, abs=1e-5
    )
    with pytest.raises(UserError, match="has the labels bad, good"):
        rewards(path=str(tmp_path))


def test_a_classifiers_template_gets_the_runs_date_and_options_under_the_rows(tmp_path):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }} {{ mood }} {{ tone }}{% for m in messages %} {{ m.content }}{% endfor %}"
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(tokenizer), num_labels=1, initializer_range=0.5, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = Data(template_options={"mood": "calm", "tone": "low"})
    rendering = Rendering(tokenizer, settings, today=date(1999, 1, 2))
    classifier = Classifier(ModelFiles(str(tmp_path), ""), None, torch.device("cpu"), torch.float32, rendering)
    expected = model(
        **tokenizer("1999 calm high Hi Hello", add_special_tokens=False, return_tensors="pt")
    ).logits.item()
    record = Record([turn("user", "Hi")], options={"tone": "high"})
    assert classifier([episode("Hello", record)]) == pytest.approx([expected], abs=1e-5)


def test_a_text_too_long_for_an_encoder_loses_its_start_and_keeps_the_completion(tmp_path, caplog):
    tokenizer = tiny.tiny_tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=8, initializer_range=0.5, **sizes)
    config.num_labels = 1
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = model(**tokenizer("ion? No", return_tensors="pt")).logits.item()
    assert rewards(path=str(tmp_path))(prompted("A long question?", " No")) == pytest.approx([expected], abs=1e-5)
    assert "1 samples are truncated to the 8 tokens" in caplog.text


def test_a_reward_model_that_exhausts_the_cpus_memory_is_not_reported_as_a_bug(tmp_path, monkeypatch):
    def allocate(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes.")

    BertConfig(num_labels=1).save_pretrained(tmp_path)
    tiny.tiny_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(Classifier, "__call__", allocate)
    with pytest.raises(RuntimeError, match=r"^DefaultCPUAllocator"):
        rewards(path=str(tmp_path))(prompted("Say", " hello"))


def test_a_language_model_is_refused_as_a_reward(tmp_path):
    config = tiny.tiny_config()
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    tiny.tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is no classifier"):
        rewards(path=str(tmp_path))


@pytest.mark.hub
def test_the_sentiment_reward_is_the_classifiers_probability():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = pipeline("text-classification", name, tokenizer=AutoTokenizer.from_pretrained(name), device="cpu")
    endings = [" a delight", " long, and at times it was dull"]
    expected = [
        {item["label"]: item["score"] for item in classify("It was" + end, top_k=2)}["POSITIVE"] for end in endings
    ]
    scores = rewards(path=name, label="POSITIVE")(*(prompted("It was", end) for end in endings))
    assert scores == pytest.approx(expected, abs=1e-5)

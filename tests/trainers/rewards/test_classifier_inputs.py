"""A reward model scores as the code on its kind of model card does."""

import string
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertTokenizer

from data.layouts.turns import turn
from data.records import Record
from tests.episodes import episode
from tests.support import configure
from tests.trainers.rewards.samples import make_episode, rewards_of, totals
from trainers.models import tiny
from trainers.models.files import ModelFiles
from trainers.rewards.classifier import Classifier

# It ends a conversation with a token of its own, and drops a completion's reasoning.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt else '<|system|>' }}"
)
WHY = [turn("user", "Why?")]


def scores(path, *exchanges):
    classifier = Classifier(ModelFiles(str(path), "reward.path"), None, torch.device("cpu"), torch.float32)
    records = [prompt if isinstance(prompt, Record) else Record(prompt) for prompt, _ in exchanges]
    return classifier([episode(text, record) for record, (_, text) in zip(records, exchanges, strict=True)])


def saved(folder, config, tokenizer, **settings):
    config.update({"num_labels": 1, "initializer_range": 0.3} | settings)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda inputs: pytest.approx(model(**inputs.convert_to_tensors("pt", True)).logits.item(), abs=1e-4)


def test_another_tools_model_reads_its_template_of_the_whole_conversation(tmp_path):
    (tokenizer := tiny.tiny_tokenizer()).chat_template = TEMPLATE
    score = saved(tmp_path, tiny.tiny_config(), tokenizer)
    expected = score(tokenizer.apply_chat_template([*WHY, turn("assistant", "Just so.")], return_dict=True))
    begun = [*WHY, turn("assistant", "Just")]
    exchanges = [(WHY, "Just so."), ("Why?", "Just so."), (begun, " so."), (WHY, "<think>Hm.</think>Just so.")]
    assert scores(tmp_path, *exchanges) == [expected] * 4


def test_another_tools_model_without_a_template_reads_the_text_with_no_added_end(tmp_path):
    (tokenizer := tiny.tiny_tokenizer()).chat_template = None
    score = saved(tmp_path, tiny.tiny_config(), tokenizer)
    assert scores(tmp_path, ("It was", " fine")) == [score(tokenizer("It was fine"))]
    assert scores(tmp_path, ("Q<think>\n", "<think>\n So</think>4")) == [score(tokenizer("Q<think>\n So</think>4"))]


@pytest.mark.parametrize(
    ("marks", "text"),
    [({}, "Why?So.<|end|>"), ({"preftune_chat_questions": True}, "<|user|>Why?<|end|><|assistant|>So.<|end|>")],
)
def test_our_own_model_reads_a_plain_question_as_it_was_trained_on_them(tmp_path, marks, text):
    tokenizer, record = tiny.tiny_tokenizer(), Record("Why?")
    score = saved(tmp_path, tiny.tiny_config(), tokenizer, preftune_chat="auto", **marks)
    assert scores(tmp_path, (record, "So."), (replace(record, adaptable=True), "So.")) == [score(tokenizer(text))] * 2


def test_a_model_that_is_trained_on_plain_questions_today_reads_them_through_its_template(run):
    folder = run("mode=reward", "train.max_steps=1", "data.sources.local.chat=true", "model.lora.rank=2").folder
    ids = tiny.tiny_tokenizer()("<|user|>Why?<|end|><|assistant|>So.<|end|>", return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(folder / "model")(**ids).logits.item()
    for part in ("model", "adapter"):
        assert scores(folder / part, ("Why?", "So.")) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "is_pair"),
    [
        ({}, True),
        ({"problem_type": "regression"}, False),
        ({"problem_type": "regression", "sentence_transformers": {"version": "5.0.0"}}, True),
    ],
)
def test_a_cross_encoder_reads_a_text_pair(tmp_path, settings, is_pair):
    symbols = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokenizer = BertTokenizer(vocab={symbol: at for at, symbol in enumerate(symbols)}, model_max_length=12)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    score = saved(tmp_path, BertConfig(vocab_size=len(symbols), **sizes), tokenizer, **settings)
    if not is_pair:
        assert scores(tmp_path, ("a b", " c")) == [score(tokenizer("a b c"))]
        return
    long = " ".join(string.ascii_lowercase)
    expected = [score(tokenizer("a b", text, truncation=True)) for text in ("c", "c d", long)]
    assert scores(tmp_path, ("a b", "c"), ([turn("user", "a b")], "c d"), ("a b", long)) == expected


def test_a_reward_models_revision_is_the_commit_that_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--me--scorer" / "refs").mkdir(parents=True)
    (tokenizer := tiny.tiny_tokenizer()).chat_template = None
    for digit, name in enumerate(("main", "v1"), 1):
        (refs / name).write_text(commit := str(digit) * 40)
        score = saved(refs.with_name("snapshots") / commit, tiny.tiny_config(), tokenizer)
    config = configure("mode=grpo", "reward=model", "reward.path=me/scorer", "reward.revision=v1")
    assert totals(rewards_of(config.reward), make_episode(" fine", "It was")) == [score(tokenizer("It was fine"))]


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_cross_encoder_gives_the_score_of_its_cards_code():
    name, pair = "cross-encoder/ms-marco-MiniLM-L6-v2", ("Where is Lima?", "Lima is the capital of Peru.")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    expected = model(**tokenizer(*pair, return_tensors="pt")).logits.item()
    assert scores(name, pair) == pytest.approx([expected], abs=1e-4) and expected > 5

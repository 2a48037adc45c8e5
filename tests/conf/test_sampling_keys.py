"""The keys under `sampling` and `reward`."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from tests.support import write_rows
from tests.tiny import TOKENIZER, saved, tiny_model

PROMPTS = [{"prompt": prompt} for prompt in ("One", "Two?", "And three", "4")]
BREVITY = "reward=brevity"


@pytest.fixture
def sampled(run, tmp_path):
    """The tiny model's scored replies to held-out rows."""

    def evaluate(*overrides, rows=PROMPTS):
        held_out = write_rows(tmp_path / "held-out.jsonl", rows)
        result = run("task=eval", f"data.eval_path={held_out}", "sampling.max_new_tokens=5", *overrides)
        return result.lines("reference_replies.jsonl")

    return evaluate


@torch.no_grad()
def next_probabilities(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].softmax(0)


def greedy(prompt, count):
    model, ids, reply = tiny_model(), TOKENIZER(prompt).input_ids, []
    while len(reply) < count and TOKENIZER.eos_token_id not in reply:
        reply.append(next_probabilities(model, ids + reply).argmax().item())
    return reply


def test_at_temperature_0_a_reply_is_the_likeliest_tokens_up_to_the_limit(sampled):
    lines = sampled(BREVITY, "sampling.temperature=0")
    assert [line["reply_ids"] for line in lines] == [greedy(row["prompt"], 5) for row in PROMPTS]


def test_tokens_are_drawn_from_all_of_the_nucleus_and_from_nowhere_else(sampled):
    settings = ("sampling.top_p=0.02", "sampling.max_new_tokens=1", "sampling.eval_samples=80")
    lines = sampled(BREVITY, *settings, rows=PROMPTS[:1])
    probabilities, tokens = next_probabilities(tiny_model(), lines[0]["prompt_ids"]).sort(descending=True)
    nucleus = tokens[probabilities.cumsum(0) - probabilities < 0.02].tolist()
    assert len(nucleus) > 1
    assert {line["reply_ids"][0] for line in lines} == set(nucleus)


def test_a_documents_prompt_has_from_the_least_to_the_most_first_tokens(sampled):
    rows = [{"text": f"{at} is how this long document begins."} for at in range(30)]
    lines = sampled(BREVITY, "sampling.min_first_tokens=4", "sampling.max_first_tokens=6", rows=rows)
    assert {len(line["prompt"]) for line in lines} == {4, 5, 6}


def test_each_held_out_prompt_gets_so_many_replies(sampled):
    lines = sampled(BREVITY, "sampling.eval_samples=3")
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in PROMPTS for _ in range(3)]
    assert len({tuple(line["reply_ids"]) for line in lines}) == 12


def test_with_room_for_few_tokens_prompts_take_turns_and_get_the_same_replies(sampled, calls):
    with calls("Embedding", training=False) as together:
        expected = sampled(BREVITY)
    with calls("Embedding", training=False) as in_turn:
        assert sampled(BREVITY, "sampling.batch_tokens=1") == expected
    # A pass for each token, in place of one for each token of the longest reply.
    lengths = [len(line["reply_ids"]) for line in expected]
    assert len(in_turn) - len(together) == sum(lengths) - max(lengths)


@pytest.mark.parametrize("section", ["reward", "reward.terms.NAME"])
def test_a_classifiers_reward_is_the_probability_of_the_named_label(section, sampled, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(TOKENIZER), id2label=dict(enumerate("abc")), initializer_range=0.5, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    preset, prefix = (["reward=model"], "reward") if section == "reward" else ([], "+reward.terms.mine")
    lines = sampled(*preset, f"{prefix}.path={saved(model, tmp_path / 'judge')}", f"{prefix}.label=b")
    texts = [
        TOKENIZER(row["prompt"] + line["reply"], return_tensors="pt") for row, line in zip(PROMPTS, lines, strict=True)
    ]
    expected = [model(**text).logits.softmax(1)[0, 1].item() for text in texts]
    assert [line["reward"] for line in lines] == pytest.approx(expected, abs=1e-5)


def test_an_exact_reward_takes_its_answers_from_the_named_column(sampled):
    """Each reply is cut, and so is wrong. A row whose answer is null gets no reward at all."""
    rows = [{"prompt": "One", "gold": gold, "answer": other} for gold, other in (("7", None), (None, "7"))]
    lines = sampled("reward=exact", "reward.terms.exact.column=gold", "sampling.temperature=0", rows=rows)
    assert [line["reward"] for line in lines] == [0, None]

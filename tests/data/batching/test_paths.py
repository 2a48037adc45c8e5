"""A response of several paths: call, result and answer under a template that rewrites earlier turns."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from data.batching.batches import batch_tokens, make_batch
from data.batching.collators import collate_kto
from data.examples import Example, Response
from data.records import Record
from tests.data.samples import assistant, user
from tests.data.tokens.shipped import FOLDER, TOOLS, call, encoded, result, shipped_encoder, stretches
from tests.support import plain_log_prob
from trainers.models.tiny import tiny_config, tiny_model
from trainers.scoring.probe import choose_packing
from trainers.scoring.reference import sequence_key
from trainers.scoring.scorer import Scorer

TURNS = [call("Oslo"), result("4 degrees"), assistant("It is cold.")]
layouts = pytest.mark.parametrize("layout", ["packed", "padded"])


def scorer_of(auto_class, layout):
    config = tiny_config()
    config.update({"vocab_size": 300, "num_labels": 1})
    scorer = Scorer(tiny_model(auto_class, config))
    choose_packing(scorer, layout, 64)
    assert scorer.packed == (layout == "packed")
    return scorer


def preferred(name, question="Rain?", **settings):
    record = Record([user(question)], [TURNS, [assistant("Warm.")]], [(0, 1)])
    (example,) = encoded(shipped_encoder(name, **settings), record)
    assert example.responses[0].branches
    return example


def plain_scores(scorer, examples):
    """Each response's score, from a forward pass for each of its turns."""
    turns = [stretches(example.prompt, response) for example in examples for response in example.responses]
    with scorer.plain() as model:
        return torch.stack([sum((plain_log_prob(model, *turn) for turn in own), torch.zeros(())) for own in turns])


@layouts
def test_scores_and_gradients_are_those_of_each_turn_after_its_own_generation_prompt(layout):
    scorer = scorer_of(AutoModelForCausalLM, layout)
    examples = [preferred("qwen3"), preferred("glm4_7"), preferred("gemma4_v10")]
    assert [example.responses[0].back > 0 for example in examples] == [False, True, True]
    scores, expected = scorer(make_batch(examples, scorer.packed)), plain_scores(scorer, examples)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    weights, parameters = torch.linspace(-1, 2, 6), list(scorer.model.parameters())
    found, wanted = (torch.autograd.grad((side * weights).sum(), parameters) for side in (scores, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@layouts
def test_a_reward_model_reads_the_whole_conversation_at_its_end(layout):
    scorer, example = scorer_of(AutoModelForSequenceClassification, layout), preferred("glm4_7")
    tokenizer = shipped_encoder("glm4_7").tokenizer
    context = tokenizer.apply_chat_template([user("Rain?"), *TURNS[:2]], add_generation_prompt=True)["input_ids"]
    ids = context + tokenizer.encode("</think>It is cold.<|user|>", add_special_tokens=False)
    with scorer.plain() as model:
        expected = model(torch.tensor([ids])).logits[0, 0]
    torch.testing.assert_close(scorer(make_batch([example], scorer.packed, whole=True))[0], expected)


@st.composite
def any_examples(draw):
    def ids(least):
        return draw(st.lists(st.integers(3, 5), min_size=least, max_size=6))

    def path(prompt):
        back, unseen, trained = draw(st.integers(0, len(prompt))), ids(1), ids(1)
        return Response(unseen + trained, [False] * len(unseen) + [True] * len(trained), back)

    def response(prompt):
        return replace(path(prompt), branches=[path(prompt) for _ in range(draw(st.integers(0, 2)))])

    prompts = [ids(1) for _ in range(draw(st.integers(2, 3)))]
    return [Example(prompt, [response(prompt)], label=True) for prompt in prompts]


@layouts
def test_any_paths_are_stored_cut_and_scored_rightly_also_after_another_prompt(layout):
    scorer = scorer_of(AutoModelForCausalLM, layout)

    @settings(max_examples=15)
    @given(any_examples())
    @torch.no_grad()
    def check(examples):
        assert [Example.from_row(example.to_row()) for example in examples] == examples
        step = collate_kto(examples, max_length=8)
        assert all(len(e.prompt) + e.longest_response <= 8 for e in step.mismatched)
        batch = make_batch(step.scored, scorer.packed)
        assert batch.input_ids.numel() <= batch_tokens(step.scored, scorer.packed)
        torch.testing.assert_close(scorer(batch), plain_scores(scorer, step.scored), rtol=1e-5, atol=1e-5)

    check()


def test_a_long_question_is_cut_alike_on_every_path():
    short = preferred("glm4_7", "x" * 9)
    longest = len(short.prompt) + short.longest_response
    cut = preferred("glm4_7", "x" * 500, max_length=longest, max_prompt_length=1)
    assert cut == replace(short, truncated=True)


def test_a_cut_takes_the_end_of_the_longest_path_and_leaves_the_call_whole():
    whole = preferred("glm4_7")
    length = len(whole.prompt) + whole.longest_response - 3
    cut = preferred("glm4_7", max_length=length, max_prompt_length=len(whole.prompt))
    (call_turn, (context, answer)) = stretches(whole.prompt, whole.responses[0])
    assert list(stretches(cut.prompt, cut.responses[0])) == [call_turn, (context, answer[:-3])]
    assert len(context) + len(answer) - 3 == length and cut.responses[0].trained == len(call_turn[1] + answer) - 3


def test_the_reference_cache_tells_responses_apart_by_every_path():
    plain = Response([5, 6], [False, True])
    others = [replace(plain, back=1), *(replace(plain, branches=[Response([token])]) for token in (7, 8))]
    assert len({sequence_key([3, 4], response) for response in (plain, *others)}) == 4 and plain.flat() is plain


def test_dpo_trains_such_a_completion_and_inspection_shows_each_path_as_a_sequence(run):
    rows = [{"prompt": [user("Rain?")], "tools": TOOLS, "chosen": TURNS, "rejected": [assistant("Warm.")]}]
    template = [f"data.template={FOLDER / 'nemotron_3_nano.jinja'}", "data.max_length=4000", "train.batch_size=1"]
    (line,) = run("task=inspect", *template, rows=rows).lines("examples.jsonl")
    answer, _, called = (line["prompt"] + text for text in line["responses"])
    assert line["owners"] == [0, 1, 0] and line["pairs"] == [[0, 1]]
    assert "assistant\n<think>\n\n</think>\n\n<tool_call>" in called and "4 degrees" not in called
    assert "assistant\n<think></think>\n<tool_call>" in answer and answer.endswith("It is cold.<|im_end|>\n")
    first, second = run(*template, "train.max_steps=2", rows=rows).curve()
    assert first == pytest.approx(math.log(2), abs=1e-4) and second < first

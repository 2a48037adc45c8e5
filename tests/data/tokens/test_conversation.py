"""A chat's prompts are those of training, whatever the template does with earlier reasoning."""

import pytest

from conf.schema import Data
from data.errors import Drop
from data.records import Record
from data.tokens.conversation import Conversation, PromptStyle
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from tests.data.samples import assistant, system, user
from tests.data.tokens.shipped import NAMES, encoded, shipped_encoder
from trainers.models.tiny import tiny_tokenizer

QUICK = {"deepseek_r1_distill", "gemma4_v10", "glm4_7", "gptoss", "inkling", "qwen2_5", "qwen3"}
TEMPLATES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]


def tiny(form, length=1000, reserve=10):
    return Conversation(tiny_tokenizer(), Data(max_length=length), PromptStyle(form), reserve)


def seen(conversation, question, completion="Yes."):
    asked = conversation.ask(question)
    conversation.add(asked, completion, finished=True)
    return conversation.tokenizer.decode(asked.ids)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Seven sixes."}], ids=["plain", "thinking"])
@pytest.mark.parametrize("thinks", [True, False])
def test_after_a_completion_as_it_was_trained_the_next_prompt_is_as_it_was_trained(name, reasoning, thinks):
    options = {"enable_thinking": thinks}
    encoder = shipped_encoder(name, template_options=options)
    encoder = type(encoder)(encoder.tokenizer, encoder.config, stops=encoder.stops)  # of today
    (first,) = encoded(encoder, Record([user("Fruit?")], [[assistant("A pear.") | reasoning]]))
    ids = first.responses[0].ids
    completion = ids[: next(at for at, token in enumerate(ids) if token in encoder.stops)]
    kept = reasoning if "Seven" in encoder.tokenizer.decode(completion) else {}
    (second,) = encoded(encoder, Record([user("Fruit?"), assistant("A pear.") | kept, user("More?")]))
    conversation = Conversation(encoder.tokenizer, encoder.config, PromptStyle(TEMPLATE, options), 10, encoder.stops)
    asked = conversation.ask("Fruit?")
    assert asked.ids == first.prompt
    conversation.add(asked, conversation.text(asked, completion), finished=True)
    assert encoder.tokenizer.decode(conversation.ask("More?").ids) == encoder.tokenizer.decode(second.prompt)


@pytest.mark.parametrize(
    ("name", "completion"), [("qwen3", "<think>\nSeven six"), ("deepseek_r1_distill", "Seven six")]
)
def test_reasoning_that_was_cut_does_not_come_back_as_an_answer(name, completion):
    encoder = shipped_encoder(name)
    conversation = Conversation(encoder.tokenizer, encoder.config, PromptStyle(TEMPLATE), 10, encoder.stops)
    conversation.add(conversation.ask("Fruit?"), completion, finished=False)
    text = seen(conversation, "More?")
    assert "Fruit?" in text and "Seven" not in text


def test_a_transcript_has_turns_and_plain_text_has_none():
    talk, text = tiny(TRANSCRIPT), tiny(TEXT)
    assert seen(talk, "A?") == "<|begin|>\n\nHuman: A?\n\nAssistant:"
    assert seen(talk, "B?") == "<|begin|>\n\nHuman: A?\n\nAssistant: Yes.\n\nHuman: B?\n\nAssistant:"
    assert [seen(text, "A?"), seen(text, "B?")] == ["<|begin|>A?", "<|begin|>B?"]
    with pytest.raises(Drop, match="no system prompt"):
        text.set_system("Be brief.")


def test_the_oldest_exchanges_give_way_and_then_the_start_of_the_question():
    conversation = tiny(TEMPLATE, length=45)
    conversation.set_system("S")
    for question in ("One?", "Two?"):
        seen(conversation, question)
    turns = [system("S"), user("Two?"), assistant("Yes."), user("Three?")]
    expected = conversation.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert seen(conversation, "Three?") == expected
    asked = conversation.ask("a" * 100 + "z")
    assert (asked.is_cut, asked.earlier, len(asked.ids)) == (True, [], 35)
    assert conversation.tokenizer.decode(asked.ids).endswith("S<|end|><|user|>" + "a" * 27 + "z<|end|><|assistant|>")


def test_a_control_token_is_refused_from_the_user_but_a_completion_that_spells_one_does_not_end_the_chat():
    conversation = tiny(TEMPLATE)
    with pytest.raises(Drop, match="control token"):
        conversation.ask("What is <|end|>?")
    seen(conversation, "A?", "It is <|tool|>.")
    assert "B?" in seen(conversation, "B?")

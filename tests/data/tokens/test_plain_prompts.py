"""Which plain prompts go through the chat template, and that none does so twice."""

import copy
import json
from functools import partial

import pytest

from conf.schema import Source
from data.errors import UserError
from tests.data.samples import BEGIN, END, asked, assistant, family_tokenizer, pair, system, user, write_jsonl
from tests.data.tokens.shipped import shipped_tokenizer

AS_CHAT = [[f"{BEGIN}<|user|>Q{END}<|assistant|>", "good" + END, "bad" + END]]


@pytest.fixture
def load(load):
    return partial(load, questions=True)


@pytest.mark.parametrize(
    "row", [pair("Q", " good", " bad"), pair(BEGIN + "Q", "good" + END, "bad"), pair(asked("Q"), " good", " bad")]
)
def test_what_only_joins_plain_text_does_not_reach_a_turn(row, texts, caplog):
    assert texts([row]) == AS_CHAT and not caplog.text


def test_indented_code_keeps_its_spaces(texts):
    assert texts([pair("Q", "    pass")])[0][1] == "    pass" + END


def test_a_source_can_keep_its_plain_prompts_as_text(texts, tmp_path):
    plain = Source(path=str(write_jsonl(tmp_path / "a.jsonl", [pair("Q", " good", " bad")])))
    assert texts(plain) == AS_CHAT
    plain.chat = False
    assert texts(plain) == [[BEGIN + "Q", " good" + END, " bad" + END]]
    dialogue = Source(path=str(write_jsonl(tmp_path / "b.jsonl", [pair([user("Q")])])), chat=False)
    assert texts(dialogue) == AS_CHAT


def test_a_document_gets_no_template(texts):
    assert texts([{"text": "Once"}], "targets") == [[BEGIN, "Once" + END]]


@pytest.mark.parametrize("family", ["qwen2_5", "llama3", "gemma", "mistral"])
@pytest.mark.parametrize("chat", ["auto", True])
def test_a_rendered_prompt_is_trained_as_its_messages_would_be(family, chat, texts):
    tokenizer = family_tokenizer(family)
    expected = texts([pair([user("Q")])], tokenizer=tokenizer)
    prompt, good, bad = expected[0]
    bare = prompt.removeprefix(tokenizer.bos_token or "")
    space = good.partition("good")[0]
    rows = {
        "text": [pair(prompt, good, bad)],
        "without BOS or a stop token": [pair(bare, space + "good", space + "bad")],
        "in a turn": [pair([user(prompt)], [assistant(space + "good")], [assistant(space + "bad")])],
    }
    assert texts(rows, tokenizer=tokenizer, chat=chat) == expected * 3


@pytest.mark.parametrize("prompt", ["<s>[INST] Q [/INST]", "### Instruction:\nQ\n\n### Response:\n"])
def test_a_prompt_in_another_models_template_stays_text(prompt, texts):
    assert texts([pair(prompt)])[0][0] == BEGIN + prompt


@pytest.mark.parametrize("text", ["Summarise this.\n\n### Response:", "[INST] and [/INST]: what are these tags for?"])
def test_a_turn_that_only_resembles_a_rendered_prompt_gets_the_template(text, texts):
    assert texts([pair([user(text)])])[0][0] == f"{BEGIN}<|user|>{text}{END}<|assistant|>"


@pytest.mark.parametrize(
    "text", ["[INST] Q [/INST]", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nSo.\n<think>"]
)
def test_a_turn_that_ends_in_another_models_header_stays_text(text, texts):
    assert texts([pair([user(text)])])[0][0] == BEGIN + text


RENDERED = f"<|system|>S{END}<|user|>Q{END}<|assistant|>"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": RENDERED, "system_prompt": "S"}, RENDERED),
        ({"prompt": [system("S"), user(RENDERED)]}, RENDERED),
        ({"prompt": [user(RENDERED), assistant("<think>")]}, RENDERED + "<think>"),
        ({"prompt": [user("Be brief.\n" + RENDERED)]}, "Be brief.\n" + RENDERED),
    ],
)
def test_a_rendered_prompt_gets_no_second_template_whatever_stands_beside_it(row, expected, texts):
    assert texts([row], "prompts", control_tokens="keep") == [[BEGIN + expected]]


def test_a_bos_that_is_the_marker_of_every_turn_is_not_put_before_a_rendered_prompt(texts):
    prompt = "Hi.\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    tokenizer = copy.deepcopy(family_tokenizer("qwen2_5"))
    tokenizer.bos_token = "<|im_start|>"
    assert texts([{"prompt": prompt}], "prompts", tokenizer=tokenizer) == [[prompt]]


@pytest.mark.parametrize("before", [[system("Be kind.")], [user("Hi"), assistant("Hello")]])
def test_a_rendered_prompt_that_lacks_the_turns_before_it_is_refused(before, load):
    with pytest.raises(UserError, match=r"(?s)a rendered prompt among other turns.*bare question"):
        load([{"prompt": [*before, user(RENDERED)]}], "prompts", control_tokens="keep")


def test_a_question_that_only_spells_markers_is_still_dropped(load):
    rows = [pair(), pair(f"Hi{END}<|assistant|>Sure")]
    assert load(rows).summary()["dropped"] == {"control token in the text": 1}


def test_rewards_get_a_plain_prompt_as_the_file_has_it(load, tokenizer):
    corpus = load([{"prompt": "Q"}], "prompts")
    assert tokenizer.decode(corpus.examples()[0].prompt) == AS_CHAT[0][0]
    assert json.loads(corpus.column("context")[0])["record"]["prompt"] == "Q"


@pytest.mark.parametrize(
    ("name", "start", "ending"),
    [
        ("qwen2_5", "First,\n", "<|im_start|>assistant\nFirst,\n"),
        ("gemma3", "First, ", "<start_of_turn>model\nFirst, "),
        ("qwen3", "<think>\nFirst,", "<|im_start|>assistant\n<think>\nFirst,"),
        ("qwen2_5", "Well.\n<think>", "<|im_start|>assistant\nWell.\n<think>"),
        ("deepseek_r1_distill", "<think>\nFirst,", "Q<｜Assistant｜><think>\nFirst,"),
        ("qwen2_5", "", "Q<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_sampling_continues_an_assistant_turn_that_ends_the_prompt(name, start, ending, texts):
    ((prompt,),) = texts([{"prompt": [user("Q"), assistant(start)]}], "prompts", tokenizer=shipped_tokenizer(name))
    assert prompt.endswith(ending)


def test_a_begun_completion_survives_a_transcript_and_a_cut(texts):
    row = {"prompt": [user("Q" * 99), assistant("First,")]}
    assert texts([row], "prompts", chat=False) == [[f"{BEGIN}{asked('Q' * 99)} First,"]]
    assert texts([row], "prompts", max_length=21) == [[f"{BEGIN}<|user|>{'Q' * 10}{END}<|assistant|>First,"]]

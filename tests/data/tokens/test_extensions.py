"""The template that a run saves renders what it trained, tools and reasoning included."""

import json
from collections import Counter
from copy import deepcopy

import pytest
from transformers import AutoTokenizer

from data.records import Record
from data.tokens.endings import stop_token_ids
from data.tokens.extensions import Extension, without_extension
from data.tokens.installing import extend_template, install_template
from data.tokens.message_formats import as_content_parts
from data.tokens.template import Template
from tests.data.samples import BEGIN, END, SMOL, assistant, byte_tokenizer, system, user
from tests.data.tokens.shipped import NAMES, TOOLS, call, result, shipped_encoder, shipped_tokenizer

REASONED = [user("Prime?"), assistant("No.") | {"reasoning_content": "Three threes."}]
WRITTEN = [user("Prime?"), assistant("<think>\nThree threes.\n</think>\n\nNo.")]
UNOPENED = [user("Prime?"), assistant("Three threes.\n</think>\n\nNo.")]
WITH_TOOLS = [
    system("Be brief."),
    user("Rain?"),
    call("Oslo", "Lima"),
    result("dry"),
    result("wet"),
    assistant("Some."),
]
PLAIN = [user("Hi"), assistant("Hello"), user("Well?")]
QUICK = {"deepseek_r1_distill", "gemma3", "gemma4", "idefics3", "mistral", "olmo3_think", "smollm2"}
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


def trained(corpus, tokenizer):
    example = corpus.examples()[-1]
    return tokenizer.decode(example.prompt + example.responses[0].ids)


def test_tools_and_reasoning_are_text_that_a_saved_copy_renders_too(load, tokenizer, tmp_path, caplog):
    turns = [*WITH_TOOLS[:-1], WITH_TOOLS[-1] | {"reasoning_content": "Half."}]
    text = trained(load([{"messages": turns, "tools": TOOLS}], "targets"), tokenizer)
    calls = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Oslo", "Lima")]
    assert not caplog.text and text.split(END) == [
        f"{BEGIN}<|system|>Tools:\n{json.dumps(TOOLS[0]['function'])}\n\nBe brief.",
        "<|user|>Rain?",
        f"<|assistant|>Tool call: {calls[0]}\nTool call: {calls[1]}",
        "<|user|>Tool result: dry\n\nTool result: wet",
        "<|assistant|><think>\nHalf.\n</think>\n\nSome.",
        "",
    ]
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    as_a_server_gets_them = deepcopy(turns)
    as_a_server_gets_them[2]["content"] = None
    for item in as_a_server_gets_them[2]["tool_calls"]:
        item["function"]["arguments"] = json.dumps(item["function"]["arguments"])
    for given in (turns, as_a_server_gets_them):
        assert saved.apply_chat_template(given, tools=TOOLS, tokenize=False) == text


def test_reasoning_can_be_dropped_instead(load, tokenizer, caplog):
    own = tokenizer.chat_template
    assert "Three" not in trained(load([{"messages": REASONED}], "targets", reasoning="drop"), tokenizer)
    assert tokenizer.chat_template == own and "1 thoughts left out" in caplog.text


def test_a_row_with_reasoning_turns_thinking_on_unless_an_option_turns_it_off(texts):
    rows, tokenizer = [{"messages": REASONED}, {"messages": PLAIN[:2]}], shipped_tokenizer("qwen3_5_nothink")
    (thinking, reasoned), (direct, _) = texts(rows, "targets", tokenizer=tokenizer)
    assert thinking.endswith("<think>\n") and reasoned.startswith("Three threes.") and direct.endswith("</think>\n\n")
    off = texts(rows, "targets", tokenizer=tokenizer, template_options={"enable_thinking": False})
    assert off[0][1] == "No.<|im_end|>\n"


def test_a_template_is_extended_only_as_needed_and_once_also_from_the_cache(load, tokenizer, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": REASONED}))
    own, second = tokenizer.chat_template, deepcopy(tokenizer)
    load([{"messages": PLAIN}], "targets")
    assert tokenizer.chat_template == own
    first = load(file, "targets").examples()
    extended = tokenizer.chat_template
    assert load(file, "targets").examples() == load(file, "targets", tokenizer=second).examples() == first
    assert own != extended == tokenizer.chat_template == second.chat_template
    load([{"messages": WITH_TOOLS, "tools": TOOLS}], "targets")
    assert without_extension(tokenizer.chat_template) == own
    assert "Three threes." in tokenizer.apply_chat_template(REASONED, tokenize=False)


def test_installing_the_same_template_again_keeps_its_extension(load):
    tokenizer = byte_tokenizer()
    load([{"messages": REASONED}], "targets", tokenizer=tokenizer)
    load([{"messages": PLAIN}], "targets", tokenizer=tokenizer, template="chatml")
    assert "Three threes." in tokenizer.apply_chat_template(REASONED, tokenize=False)


def test_a_stored_extension_leaves_the_tokens_of_the_models_own_template_alone(tmp_path):
    tokenizer = deepcopy(shipped_tokenizer("gemma3"))
    (file := tmp_path / "stored.jinja").write_text(Extension(tools=True).applied_to(tokenizer.chat_template))
    install_template(tokenizer, str(file))
    assert (tokenizer.chat_template, tokenizer.eos_token) == (file.read_text(), "<eos>")


def test_each_of_a_tokenizers_named_templates_is_extended(load, tokenizer):
    tokenizer.chat_template = {"default": tokenizer.chat_template, "other": "X" + tokenizer.chat_template}
    text = trained(load([{"messages": REASONED}], "targets"), tokenizer)
    assert tokenizer.apply_chat_template(REASONED, tokenize=False, chat_template="other") == "X" + text


@pytest.mark.parametrize("name", EVERY)
def test_any_extended_template_renders_what_was_trained_and_plain_chats_as_before(name):
    own = shipped_tokenizer(name)
    for turns, tools in (
        (REASONED, None),
        (WRITTEN, None),
        (UNOPENED, None),
        ([*WITH_TOOLS[1:-1], REASONED[1]], TOOLS),
    ):
        encoder = shipped_encoder(name)
        if tools and encoder.drafter.template.renders_calls:
            continue
        draft = encoder.draft(Record(turns[:1], [turns[1:]], tools=tools), Counter())[-1]
        (example,) = encoder.encode([draft])
        text = own.decode(example.prompt + example.responses[0].ids)
        if not (extension := encoder.drafter.chats.needed):
            assert "Three threes." in text
            continue
        saved = deepcopy(own)
        extend_template(saved, extension)
        assert without_extension(saved.chat_template) == own.chat_template
        assert stop_token_ids(saved, encoder.stops) == stop_token_ids(own, encoder.stops)
        assert ("Oslo" if tools else "Three threes.") in text
        plain = PLAIN
        if Template(own)._wants_parts:
            plain, turns = as_content_parts(PLAIN), as_content_parts(turns)
        rendered = saved.apply_chat_template(turns, tools=tools, tokenize=False, **draft.record.options or {})
        body = text.removesuffix(encoder.drafter.chats.endings.answer.missing)
        assert rendered.startswith(body) or encoder.drafter.template.today
        for generation in (False, True):
            before, after = (
                t.apply_chat_template(plain, tokenize=False, add_generation_prompt=generation) for t in (own, saved)
            )
            assert before == after


@pytest.mark.hub
def test_the_default_models_template_gains_tools_and_reasoning(load, hub_tokenizer):
    tokenizer = deepcopy(hub_tokenizer(SMOL))
    turns = [*WITH_TOOLS[1:], *REASONED]
    (example,) = load([{"messages": turns, "tools": TOOLS}], "targets", tokenizer=tokenizer).examples()
    assert tokenizer.apply_chat_template(turns, tools=TOOLS)["input_ids"] == example.prompt + example.responses[0].ids
    assert "Three threes." in tokenizer.decode(example.responses[0].ids)

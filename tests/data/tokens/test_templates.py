import json

import pytest
from transformers import AutoTokenizer

from data.errors import Drop, UserError
from data.tokens.endings import stop_token_ids
from data.tokens.template import Template
from tests.data.samples import (
    BEGIN,
    END,
    asked,
    assistant,
    byte_tokenizer,
    family_tokenizer,
    hh_row,
    pair,
    system,
    trained_text,
    user,
)

CHAT = pair([user("Q")], [assistant("good")], [assistant("bad")])
TOOL = {"name": "weather", "description": "Look outside", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
SPEECH = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "dry"), ("gpt", "No.")]
WITH_TOOLS = {
    "conversations": [{"from": who, "value": text} for who, text in SPEECH],
    "tools": json.dumps([TOOL]),
}


def test_a_base_model_gains_chatml_and_a_saved_copy_stops(load, tmp_path, caplog):
    tokenizer = byte_tokenizer("<s>")
    size = len(tokenizer)
    (example,) = load([CHAT], tokenizer=tokenizer).examples()
    assert "gets ChatML" in caplog.text and len(tokenizer) == size + 2
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.eos_token == "<|im_end|>" and stop_token_ids(saved) == [saved.eos_token_id]
    assert saved.decode(example.prompt) == "<s><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert saved.apply_chat_template([user("Q")], add_generation_prompt=True)["input_ids"] == example.prompt
    assert example.responses[0].ids.count(saved.eos_token_id) == 1


def test_plain_turns_skip_the_tokenizers_overhead_unless_it_renders_in_its_own_way(tokenizer, monkeypatch):
    chat, expected = Template(tokenizer), tokenizer.apply_chat_template([user("Q")], tokenize=False)
    chat.render([user("First")])
    monkeypatch.setattr(type(tokenizer), "apply_chat_template", lambda *args, **options: "its own")
    assert chat.render([user("Q")]) == expected
    assert Template(tokenizer).render([user("Q")]) == "its own"


def test_a_template_file_brings_its_own_markers(texts, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    tokenizer = byte_tokenizer()
    expected = ["<|user|>Q<|done|><|assistant|>", "good<|done|>", "bad<|done|>"]
    assert texts([CHAT], tokenizer=tokenizer, template=str(file)) == [expected]
    assert tokenizer.eos_token == "<|done|>" and len(tokenizer.encode("<|user|>")) == 1


def test_a_template_without_a_stop_token_gets_eos(texts):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert texts([CHAT], tokenizer=byte_tokenizer(template=template))[0][1] == " good;</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "cannot be read"),
        ("{% for m in messages %}", "not valid Jinja at line 1"),
        ("nothing", "does not render a question"),
        ("{{ messages[-1].content }}{{ '>' if add_generation_prompt }}", "not see what generation sees"),
    ],
)
def test_a_faulty_template_is_a_clear_error(template, message, load, tmp_path):
    if template:
        (tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        load([CHAT], template=str(tmp_path / "mine.jinja"))


def test_transcripts_and_plain_questions_follow_the_tokenizer(texts):
    as_chat = [[f"{BEGIN}<|user|>Q{END}<|assistant|>", "good" + END, "bad" + END]]
    assert texts([hh_row("Q")]) == texts([pair()], chat=True) == texts([pair()], questions=True) == as_chat
    assert texts([pair()], tokenizer=byte_tokenizer(), questions=True) == [["Q", "good</s>", "bad</s>"]]
    assert texts([hh_row("Q")], tokenizer=byte_tokenizer()) == [[asked("Q"), " good</s>", " bad</s>"]]
    assert texts([hh_row("Q")], chat=False) == texts([CHAT], chat=False) != as_chat


def test_consecutive_turns_of_one_speaker_are_merged(load):
    tokenizer = family_tokenizer("gemma")
    split = pair([user("A"), user("B"), assistant("Well")], [assistant("good")], [assistant("bad")])
    whole = {side: split["prompt"] + split[side] for side in ("chosen", "rejected")}
    merged = pair([user("A\n\nB")], [assistant("Well\n\ngood")], [assistant("Well\n\nbad")])
    first, *others = load({"a": [merged], "b": [split], "c": [whole]}, tokenizer=tokenizer).examples()
    assert others == [first, first]


def test_rows_that_the_template_still_rejects_are_counted_with_its_reason(load, caplog):
    rows = [CHAT, CHAT, CHAT | {"prompt": [system("Be brief."), user("Q")]}]
    corpus = load(rows, tokenizer=family_tokenizer("gemma"))
    assert corpus.summary()["dropped"] == {"rejected by the chat template": 1}
    assert "line 3: 'System role not supported" in caplog.text


def test_tools_and_calls_reach_a_template_that_renders_them(load):
    tokenizer = family_tokenizer("qwen2_5")
    (example,) = load([WITH_TOOLS], "targets", tokenizer=tokenizer, max_length=2000).examples()
    call = assistant("") | {"tool_calls": [{"type": "function", "function": CALL}]}
    turns = [user("Rain?"), call, {"role": "tool", "content": "dry"}, assistant("No.")]
    tools = [{"type": "function", "function": TOOL}]
    expected = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
    assert tokenizer.decode(example.prompt + example.responses[0].ids) == expected
    trained = trained_text(tokenizer, example.responses[0])
    assert "Oslo" in trained and "No." in trained and "dry" not in trained


@pytest.mark.parametrize("family", ["gemma", "mistral", "llama3"])
def test_tools_stay_as_text_where_the_template_cannot_render_them(family, load, caplog):
    tokenizer = family_tokenizer(family)
    (example,) = load([WITH_TOOLS], "targets", tokenizer=tokenizer).examples()
    assert "Look outside" in tokenizer.decode(example.prompt)
    assert "dry" in tokenizer.decode(example.responses[0].ids)
    trained = trained_text(tokenizer, example.responses[0])
    assert "Oslo" in trained and "dry" not in trained
    assert not caplog.text


def test_truncating_a_conversation_for_sft_keeps_the_newest_exchanges(texts):
    turns = [message for n in range(5) for message in (user(f"Q{n}"), assistant(f"A{n}"))]
    ((prompt, response),) = texts([{"messages": [system("S"), *turns]}], "targets", max_length=22, overlong="truncate")
    assert prompt == f"{BEGIN}<|system|>S{END}<|user|>Q3{END}<|assistant|>"
    assert response == f"A3{END}<|user|>Q4{END}<|assistant|>A4{END}"


def test_sft_on_a_prompt_and_completion_trains_the_completion_only(texts):
    row = {"prompt": [user("Q"), assistant("old"), user("R")], "completion": [assistant("new")]}
    assert texts([row], "targets")[0][1] == "new" + END


def test_the_sandbox_holds_on_every_rendering_of_plain_turns():
    source = "{{ messages[0].content }}{% if messages | length == 4 %}{{ messages.pop() }}{% endif %}"
    template, turns = Template(byte_tokenizer(template=source)), [user("Q")] * 4
    assert template.render(turns[:1]) == "Q"
    for _ in range(2):
        with pytest.raises(Drop) as raised:
            template.render(turns)
        assert "unsafe" in str(raised.value.__cause__) and len(turns) == 4

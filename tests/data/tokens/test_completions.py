"""Replies that a template does not write as generation would: reasoning, stop tokens, options and dates."""

import json
import subprocess
import sys
from collections import Counter
from datetime import date

import pytest

from conf.schema import Data
from data.errors import Drop, UserError
from data.records import Record
from data.tokens.encoder import Encoder
from data.tokens.installing import CHATML, install_template
from tests.data.samples import assistant, byte_tokenizer, pair, user
from tests.data.tokens.shipped import FOLDER, TOOLS, call, encoded, shipped_encoder, shipped_tokenizer, stretches
from tests.support import ROOT, pair_rows

THINKING = assistant("A") | {"reasoning": "T"}
WRITTEN = assistant("<think>\nT\n</think>\n\nA")
UNOPENED = assistant("T\n</think>\n\nA")  # as it is sampled after a prompt that opens the reasoning
MOODY = "{{ mood }}" + CHATML


def completions(encoder, *turns, notes=None):
    examples = encoded(
        encoder, Record([user("Q")], [list(turns)], tools=TOOLS if "tool_calls" in turns[0] else None), notes
    )
    return [encoder.tokenizer.decode(ids) for e in examples for _, ids in stretches(e.prompt, *e.responses)]


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("glm4_7", assistant("A"), "</think>A<|user|>"),
        (
            "glm4_7",
            call("X"),
            "</think><tool_call>weather<arg_key>city</arg_key><arg_value>X</arg_value></tool_call><|observation|>",
        ),
        ("gemma4_v10", assistant("A"), "A<turn|>\n"),
        ("gemma4_v10", call("X"), '<|tool_call>call:weather{city:<|"|>X<|"|>}<tool_call|><|tool_response>'),
        ("gemma4_v5", WRITTEN, "<|channel>thought\nT\n<channel|>A<turn|>\n"),
        ("nemotron_3_nano", assistant("A"), "\n</think>\n\nA<|im_end|>\n"),
        ("olmo3_think", THINKING, "T\n</think>\n\nA<|endoftext|>"),
        ("deepseek_r1_distill", UNOPENED, "T\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", WRITTEN, "<think>\nT\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", THINKING, "<think>\nT\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("qwen3_8", UNOPENED, "T\n</think>\n\nA<|im_end|>\n"),
        ("qwen3", assistant("<think></think>A") | {"thinking": "T"}, "<think>\nT\n</think>\n\nA<|im_end|>\n"),
        ("qwen2_5", WRITTEN, "<think>\nT\n</think>\n\nA<|im_end|>\n"),
        ("mistral_large_4", WRITTEN, "[THINK]T[/THINK]A</s>"),
        ("gptoss", assistant("Close with </think>."), "<|channel|>final<|message|>Close with </think>.<|return|>"),
        ("llama3_1_v2", assistant("A"), "A<|eot_id|>"),
        ("phi3", assistant("A"), "A<|end|>\n"),
        ("inkling", assistant("A"), "<|content_text|>A<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_a_completion_is_spelled_as_the_model_writes_it(name, message, expected):
    assert completions(shipped_encoder(name), message) == [expected]


@pytest.mark.parametrize(
    ("name", "message", "note"),
    [
        ("llama3_2", assistant("T") | {"thinking": "T"}, "1 thoughts left out, as the template has no place"),
        ("qwen3_5_nothink", THINKING, "1 thoughts left out, as the generation prompt closes the thought"),
        ("llama3_2", call("X") | {"content": "Let me see."}, "1 texts beside a tool call left out"),
    ],
)
def test_what_the_template_has_no_place_for_is_counted_in_a_warning(name, message, note, load, caplog):
    load([{"messages": [user("Q"), message]}], "targets", tokenizer=shipped_tokenizer(name), reasoning="drop")
    assert note in caplog.text


def test_a_transcript_has_reasoning_as_text_or_counts_it_as_left_out(texts, caplog):
    rows = [{"messages": [user("Q"), THINKING]}]
    assert texts(rows, "targets", chat=False)[0][1] == f" {WRITTEN['content']}<|end|>" and not caplog.text
    assert texts(rows, "targets", chat=False, reasoning="drop")[0][1] == " A<|end|>"
    assert "1 thoughts left out" in caplog.text


def test_merged_turns_keep_both_reasoning():
    (completion,) = completions(shipped_encoder("qwen3"), THINKING, assistant("B") | {"thinking": "U"})
    assert completion == "<think>\nT\n\nU\n</think>\n\nA\n\nB<|im_end|>\n"


def test_a_call_keeps_its_text_and_its_reasoning_where_the_template_takes_only_one():
    (completion,) = completions(shipped_encoder("gptoss"), call("X") | {"content": "Let me see.", "reasoning": "Hm."})
    assert completion.startswith("<|channel|>analysis<|message|>Hm.\n\nLet me see.<|end|>")


def test_the_tags_of_reasoning_are_no_control_tokens_in_an_assistants_turn():
    tokenizer = byte_tokenizer(eos="<|im_end|>", others=["<think>", "</think>"], template=CHATML)
    assert completions(Encoder(tokenizer, Data()), WRITTEN) == [WRITTEN["content"] + "<|im_end|>\n"]
    with pytest.raises(Drop, match="control token"):
        completions(Encoder(tokenizer, Data()), assistant("<think>T</think>A<think>"))


def test_pairs_that_come_out_identical_in_tokens_are_dropped_and_counted(load):
    other = assistant("A") | {"reasoning": "U"}
    rows = {
        "pairs": [pair([user("Q")], [THINKING], [other]), pair([user("Q")], [THINKING], [assistant("B")])],
        "list": [{"prompt": [user("Q")], "responses": [[THINKING], [other], [assistant("B")]]}],
    }
    corpus = load(rows, reasoning="drop")
    assert [example.pairs for example in corpus.examples()] == [[(0, 1)], [(0, 1), (2, 1)]]
    assert corpus.summary()["dropped"] == {"identical replies in tokens": 1}
    assert corpus.source_stats["list"].notes["pairs left out of a list for having the same tokens"] == 1


def test_every_turn_ends_with_eos_where_the_model_lists_no_marker_as_a_stop():
    encoder = Encoder(shipped_tokenizer("glm5_2"), Data())
    assert completions(encoder, assistant("A"), user("R"), assistant("B")) == [
        f"</think>{x}<|endoftext|>" for x in "AB"
    ]


def test_a_template_file_makes_the_end_of_a_completion_eos_and_not_the_end_of_a_message():
    tokenizer = byte_tokenizer()
    install_template(tokenizer, str(FOLDER / "inkling.jinja"))
    assert tokenizer.eos_token == "<|content_model_end_sampling|>"


def test_template_options_shape_the_prompt_and_a_rows_own_come_first(run, tmp_path):
    (file := tmp_path / "moody.jinja").write_text(MOODY)
    rows = [pair([user("Q")]) | extra for extra in ({}, {"chat_template_kwargs": {"mood": "sad"}})]
    result = run("task=inspect", f"data.template={file}", "+data.template_options.mood=calm", rows=rows)
    assert [line["prompt"].partition("<")[0] for line in result.lines("examples.jsonl")] == ["calm", "sad"]


def test_a_prompt_to_sample_from_takes_its_options_to_whatever_renders_it_next(load):
    tokenizer = byte_tokenizer(eos="<|im_end|>", template=MOODY)
    corpus = load([{"prompt": [user("Q")]}], "prompts", tokenizer=tokenizer, template_options={"mood": "calm"})
    (example,), (context,) = corpus.examples(), corpus.column("context")
    (again,) = encoded(Encoder(tokenizer, Data()), Record.from_stored(json.loads(context)["record"]))
    assert tokenizer.decode(example.prompt).startswith("calm") and again.prompt == example.prompt


def test_a_shortened_prompt_keeps_what_its_options_add():
    encoder = shipped_encoder("qwen3", max_length=64, max_prompt_length=50)
    record = Record([user("Q" * 99)], [[assistant("A")]], options={"enable_thinking": False})
    (example,) = encoded(encoder, record)
    assert encoder.tokenizer.decode(example.prompt).endswith(
        "Q<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_an_option_that_does_nothing_or_cannot_be_set_is_reported(load, caplog):
    chat = pair([user("Q")])
    load([chat], tokenizer=shipped_tokenizer("qwen3"), template_options={"enable_thinkng": False})
    assert "'enable_thinkng', which the template does not read" in caplog.text
    with pytest.raises(UserError, match=r"data\.template_options\.tokenize"):
        load([chat], template_options={"tokenize": True})
    with pytest.raises(Drop, match="reserved name"):
        shipped_encoder("qwen3").draft(Record([user("Q")], options={"messages": []}), Counter())


def test_only_a_template_that_prints_the_date_has_it_in_the_key_of_the_cache():
    def keys(name):
        return {repr(Encoder(shipped_tokenizer(name), Data(), today=date(2001, 2, day)).key) for day in (3, 4)}

    assert (len(keys("llama3_2")), len(keys("qwen3"))) == (2, 1)


def test_a_run_that_is_restarted_after_midnight_keeps_its_first_date(run, stop_at, monkeypatch, tmp_path):
    def set_day(day):
        monkeypatch.setattr("pipeline.runs.run.date", type("Day", (date,), {"today": lambda: date(2001, 2, day)}))

    (file := tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHATML)
    settings = [f"data.template={file}", "data.chat=true", "train.batch_size=2", "train.save_every=1"]
    set_day(3)
    whole = run(*settings, rows=pair_rows(6))
    path = f"data.path={tmp_path / 'rows-0.jsonl'}"
    stop_at(3, *settings, path)
    set_day(4)
    assert run(*settings, path, folder="stopped").curve() == whole.curve()
    assert run("task=inspect", *settings).lines("examples.jsonl")[0]["prompt"].startswith("04 Feb 2001<|im_start|>")


@pytest.mark.slow
def test_the_recorded_cases_of_chat_data_give_the_right_tokens(shared):
    command = [sys.executable, shared / "cases" / "tokens" / "check.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    *cases, _ = done.stdout.splitlines()
    # These expect reasoning to be left out, and plain questions to get a warning in place of the template.
    outdated = ("a thought that the template has no place", "a pair that the template makes", "plain questions for")
    assert len(cases) >= 38, done.stdout + done.stderr
    assert [case for case in cases if not case.endswith(": right") and not case.startswith(outdated)] == []


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "gptoss", "deepseek_r1_distill", "qwen3_8"])
@pytest.mark.parametrize(
    "message", [assistant("A") | {"reasoning": "<think>\nT\n</think>"}, UNOPENED | {"thinking": "T"}], ids=str
)
def test_reasoning_under_a_key_has_its_tags_and_its_text_once(name, message):
    assert completions(shipped_encoder(name), message) == completions(shipped_encoder(name), THINKING)


@pytest.mark.parametrize("reasoning", ["", "<think>T</think>"])
def test_an_answer_that_speaks_of_another_models_tag_stays_whole(reasoning):
    assert completions(
        shipped_encoder("gemma4_v10", reasoning="drop"), assistant(reasoning + "End with </think>.")
    ) == ["End with </think>.<turn|>\n"]


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "gemma4_v10", "mistral_large_4"])
def test_reasoning_without_its_opening_tag_is_moved_to_the_templates_marks(name):
    assert completions(shipped_encoder(name), UNOPENED) == completions(shipped_encoder(name), WRITTEN)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nT<|im_end|>\n"),
        ("qwen2_5", "<think>\nT<|im_end|>\n"),
        ("glm4_7", "T<|user|>"),
        ("nemotron_3_nano", "T<|im_end|>\n"),
        ("deepseek_r1_distill", "T<｜end▁of▁sentence｜>"),
    ],
)
def test_reasoning_that_never_ends_does_not_become_an_answer(name, expected):
    assert completions(shipped_encoder(name), assistant("<think>\nT")) == [expected]

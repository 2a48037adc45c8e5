"""The text that rewards get of a completion with reasoning, and the part of it that is graded."""

from pathlib import Path

import pytest
import trl

from data.episodes import Prompt
from data.layouts.turns import turn
from data.records import Record
from data.tokens.completion_text import markers_of
from pipeline.rollouts.rollouts import episode_of
from tests.episodes import turn_of
from trainers.models import tiny

ASKED = [turn("user", "Think in <think> tags.")]
OWN = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning_content %}<|hm|>{{ m.reasoning_content }}<|so|>"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>LEAD{% endif %}"
)


def tokenizer_of(template, special):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_tokens(special.split(), special_tokens=True)
    published = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    tokenizer.chat_template = template if "{" in template else published.read_text()
    return tokenizer


def seen(tokenizer, written, prefill=""):
    """A completion's text for the rewards, and what follows its reasoning."""
    rendered = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False) + prefill
    asked, sampled = tokenizer([rendered, written + "<|pad|>"], add_special_tokens=False).input_ids
    record = Record([*ASKED, turn("assistant", prefill)] if prefill else ASKED)
    text = episode_of(
        Prompt(0, asked, record, {}, ""), turn_of([*sampled, tokenizer.eos_token_id], True, asked), tokenizer
    ).text
    return text, markers_of(tokenizer).after(text)


@pytest.mark.parametrize(
    ("template", "special", "opened", "opening", "closing"),
    [
        ("qwen3", "<think> </think>", "", "<think>\n", "\n</think>\n\n"),
        ("qwen3_5_think", "<think> </think>", "<think>\n", "", "\n</think>\n\n"),
        ("deepseek_r1_distill", "", "<think>\n", "", "\n</think>\n\n"),
        ("mistral_medium_3_5", "[THINK] [/THINK]", "", "[THINK]", "[/THINK]"),
        ("gemma4", "<|channel> <channel|>", "", "<|channel>thought\n", "\n<channel|>"),
        (
            "gptoss",
            "<|channel|> <|message|> <|start|>",
            "",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        (OWN.replace("LEAD", ""), "<|hm|> <|so|>", "", "<|hm|>", "<|so|>"),
        (OWN.replace("LEAD", "<|hm|>"), "<|hm|> <|so|>", "<|hm|>", "", "<|so|>"),
    ],
    ids=["qwen3", "qwen3.5", "r1", "mistral", "gemma4", "gpt-oss", "own", "own, opened"],
)
def test_rewards_see_both_markers_and_no_other_special_token(template, special, opened, opening, closing):
    tokenizer = tokenizer_of(template, special)
    assert seen(tokenizer, f"{opening}Try 3{closing}4") == (f"{opened}{opening}Try 3{closing}4", "4")
    assert seen(tokenizer, f"{opening}Try 3") == (f"{opened}{opening}Try 3", None)


def test_a_prompt_that_closes_the_reasoning_opens_none_and_a_prefill_may():
    assert seen(tokenizer_of("qwen3_5_nothink", "<think> </think>"), "4") == ("4", "4")
    tokenizer = tokenizer_of("qwen3", "<think> </think>")
    assert seen(tokenizer, " try 3", prefill="<think>Let me") == ("<think> try 3", None)
    assert seen(tokenizer, " is 4", prefill="<think>Hm</think>It") == (" is 4", "is 4")


@pytest.mark.parametrize(
    ("prompt", "rendered", "continuation"),
    [
        ("Q\n<think>\n", "Q\n<think>\n", " see</think>4"),
        ([*ASKED, turn("assistant", "<think>\nLet me")], "Q <think>\nLet me", " see</think>4"),
        ([*ASKED, turn("assistant", "<think>\n")], "Q <think>", " see</think>4"),
        (ASKED, "Q <think>", "<think> see</think>4"),
    ],
)
def test_a_prompt_and_its_continuation_hold_the_opening_marker_once(prompt, rendered, continuation):
    tokenizer = tiny.tiny_tokenizer()
    asked, sampled = tokenizer([rendered, " see</think>4"], add_special_tokens=False).input_ids
    text = episode_of(Prompt(0, asked, Record(prompt), {}, ""), turn_of(sampled, False, asked), tokenizer).text
    assert text.startswith("<think>") and markers_of(tokenizer).continuation(prompt, text) == continuation

"""One rule over all of TRL's templates: a reply follows its generation prompt, and ends with its one stop token.

The oracle knows only `apply_chat_template` and a table of each family's stop tokens.
"""

import json
import re
from collections import Counter
from datetime import datetime

import pytest

from data.errors import Drop
from data.records import Record
from data.tokens.endings import stop_token_ids
from tests.data.samples import assistant, system, user
from tests.data.tokens.shipped import (
    NAMES,
    TODAY,
    TOOLS,
    call,
    encoded,
    result,
    shipped_encoder,
    shipped_tokenizer,
    stops_of,
    stretches,
)

KEYS = ("reasoning_content", "thinking", "reasoning")
MARKS = [("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")]
REASONING = "Seven sixes."
# Vision models' templates that show nothing of a string.
IN_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
# Templates that take a call's arguments only as text, and do not list the tools.
TEXT_ARGUMENTS = {"deepseekv3", *(f"deepseekv3_v{version}" for version in (2, 4, 5, 6))}
# One of each way to depart from the rule. The others are slow tests.
QUICK = {"deepseek_r1_distill", "gemma4_v10", "glm4_7", "gptoss", "idefics3", "inkling", "laguna_v3", "llama3_1_v2"}
QUICK |= {"nemotron_3_nano", "olmo3_think", "phi3", "qwen2_5", "qwen3", "qwen3_8", "deepseekv3_v6", "muse_spark"}

WRITTEN = assistant(f"<think>\n{REASONING}\n</think>\n\nA pear.")
CONVERSATIONS = {
    "plain": [user("Fruit?"), assistant("A pear.")],
    "with a system turn": [system("Be brief."), user("Fruit?"), assistant("A pear.")],
    "several turns": [user("Fruit?"), assistant("A pear."), user("More?"), assistant("A plum.")],
    **{key: [user("Fruit?"), assistant("A pear.") | {key: REASONING}] for key in KEYS},
    "a written thought": [user("Fruit?"), WRITTEN],
    "a thought written and under a key": [user("Fruit?"), WRITTEN | {"reasoning": REASONING}],
    "thoughts in several turns": [
        *(user("Fruit?"), assistant("A pear.") | {"thinking": REASONING}),
        *(user("More?"), assistant("A plum.") | {"reasoning": "Nine fours."}),
    ],
    "a tool": [user("Rain?"), call("Oslo"), result("4 degrees"), assistant("It is cold.")],
    "a tool, with thoughts": [
        *(user("Rain?"), call("Oslo") | {"reasoning": REASONING}, result("4 degrees")),
        *(assistant("It is cold.") | {"reasoning_content": "Nine fours."}, user("More?"), assistant("A plum.")),
    ],
    "two calls at once": [user("Rain?"), call("Oslo", "Lima"), result("4 C"), result("9 C"), assistant("It is cold.")],
}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Sets the clock that transformers gives templates to the encoders' date."""

    class Stopped(datetime):
        @classmethod
        def now(cls):
            return cls(TODAY.year, TODAY.month, TODAY.day)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Stopped)


def reasoning_in(message):
    return next((message[key] for key in KEYS if key in message), REASONING if "<think>" in message["content"] else "")


def said_in(message):
    cities = [item["function"]["arguments"]["city"] for item in message.get("tool_calls", ())]
    return cities or [message["content"].rpartition("\n")[2]]


class Oracle:
    def __init__(self, name, turns, options):
        self.name, self.turns, self.options = name, turns, options
        self.tools = TOOLS if any("tool_calls" in message for message in turns) else None

    def render(self, turns, generation=False):
        """As a server renders them, with each reasoning under every key, or None if the template raises."""
        turns = [turn | dict.fromkeys(KEYS if reasoning_in(turn) else (), reasoning_in(turn)) for turn in turns]
        if self.name.startswith("muse_spark"):  # it raises on a result without a name
            turns = [turn | {"name": "weather"} if turn["role"] == "tool" else turn for turn in turns]
        if self.name in TEXT_ARGUMENTS and self.tools:
            turns = json.loads(json.dumps(turns))
            turns[0]["content"] = f"Tools:\n{json.dumps(TOOLS[0]['function'])}\n\n{turns[0]['content']}"
            for item in (item for turn in turns for item in turn.get("tool_calls", ())):
                item["function"]["arguments"] = json.dumps(item["function"]["arguments"])
        if self.name in IN_PARTS:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        given = {"tools": self.tools, "add_generation_prompt": generation}
        try:
            return shipped_tokenizer(self.name).apply_chat_template(turns, tokenize=False, **given, **self.options)
        except Exception:
            return None

    def shows_calls(self):
        text = self.render([user("Rain?"), call("Oslo"), result("4 degrees")], generation=True) or ""
        return "Oslo" in text and "4 degrees" in text

    def cannot_render(self):
        """Whether the template itself raises on some turn, or leaves out one of its calls."""
        for at, message in enumerate(self.turns):
            if message["role"] == "assistant":
                text = self.render(self.turns[: at + 1])
                if text is None or not all(said in text for said in said_in(message)):
                    return True
        return False

    def check_turn(self, at, context, completion):
        """Check one trained stretch. Returns whether its reasoning is left out."""
        message, stops = self.turns[at], stops_of(self.name)
        assert context == self.render(self.turns[:at], generation=True)
        assert "Looks outside" in context or not self.tools
        assert completion.rstrip().endswith(tuple(stops)) and sum(map(completion.count, stops)) == 1
        assert [completion.count(said) for said in said_in(message)] == [1] * len(said_in(message))
        turn = context.rpartition(self.turns[at - 1]["content"])[2] + completion
        for opening, closing in MARKS:
            assert turn.count(opening) <= turn.count(closing) <= 1
            assert said_in(message)[0] in turn.rpartition(closing)[2]
        bare = assistant(said_in(message)[0]) if "tool_calls" not in message else call(*said_in(message))
        reasoning = reasoning_in(message)
        full = self.render([*self.turns[:at], bare | ({"thinking": reasoning} if reasoning else {})])
        body = re.sub(rf"({'|'.join(map(re.escape, stops))})\s*$", "", completion)
        if full.startswith(context) and (reasoning in full[len(context) :]) and "<think>" not in message["content"]:
            assert full[len(context) :].startswith(body)  # the template's own text
            return False
        # Otherwise, all but the reasoning and its marks is the template's own text.
        rest = body.replace(reasoning, "")
        for mark in (mark for pair in MARKS for mark in pair):
            rest = rest.replace(mark, "")
        shown = reasoning and full.startswith(context) and reasoning in full[len(context) :]
        assert shown or body in full or rest.strip() in full
        is_open = context.rstrip().endswith(tuple(opening for opening, _ in MARKS))
        if reasoning:
            assert completion.count(reasoning) == 1 if shown or is_open else completion.count(reasoning) <= 1
        return reasoning not in completion


def outcome(name, turns, options, labelled):
    """Check a conversation, imitated or as one scored completion. Returns "right", "as text" or the refusal."""
    oracle, notes, tokenizer = Oracle(name, turns, options), Counter(), shipped_tokenizer(name)
    places = [at for at, message in enumerate(turns) if message["role"] == "assistant"]
    record = Record(turns[: places[0]], [turns[places[0] :]], tools=oracle.tools, label=labelled or None)
    try:
        examples = encoded(shipped_encoder(name, template_options=options, reasoning="drop"), record, notes)
    except Drop as reason:
        assert oracle.cannot_render()
        return str(reason)
    assert len(examples) == 1 or not labelled
    found = [tuple(map(tokenizer.decode, pair)) for e in examples for pair in stretches(e.prompt, *e.responses)]
    if oracle.tools and not oracle.shows_calls():
        for at, (context, completion) in zip(places, found, strict=True):
            assert "Looks outside" in context and turns[at - 1]["content"] in context
            assert all(said in completion for said in said_in(turns[at])) and completion.rstrip().endswith(
                tuple(stops_of(name))
            )
        return "as text"
    lost = sum(oracle.check_turn(at, *stretch) for at, stretch in zip(places, found, strict=True))
    assert lost == sum(count for note, count in notes.items() if note.startswith("thoughts left out"))
    return "right"


def outcomes(name):
    switches = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    if "enable_thinking" not in shipped_tokenizer(name).chat_template:
        switches = [{}]
    for kind, turns in CONVERSATIONS.items():
        for options in switches:
            for labelled in (False, True) if len(turns) > 3 else (False,):
                try:
                    yield kind, outcome(name, turns, options, labelled)
                except AssertionError as error:
                    error.add_note(f"{name}: {kind}, {options}")
                    raise


@pytest.mark.parametrize("name", sorted(QUICK))
def test_a_completion_is_what_the_model_must_write_after_the_generation_prompt(name):
    assert {kind for kind, said in outcomes(name) if said not in ("right", "as text")} <= {"two calls at once"}


@pytest.mark.slow
def test_nearly_all_conversations_end_right_under_every_template_and_the_rest_are_truly_refused():
    found = Counter(said for name in NAMES for _, said in outcomes(name))
    assert len(NAMES) > 100 and found["right"] + found["as text"] >= 0.95 * found.total()


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("glm4_7", {"<|endoftext|>", "<|user|>", "<|observation|>"}),
        ("gemma4_v10", {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_sampling_stops_at_the_end_of_a_completion_and_not_of_a_message(name, expected, listed):
    tokenizer = shipped_tokenizer(name)
    stops = tokenizer.convert_tokens_to_ids(stops_of(name)) if listed else []
    assert set(tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer, stops))) == expected

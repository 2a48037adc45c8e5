"""The keys under `data`, and the column maps."""

import pytest

from data.errors import UserError
from tests.data.samples import BEGIN, END, assistant, labelled, numbered_pairs, pair, user
from tests.support import write_rows

ASKED = f"{BEGIN}<|user|>Q{END}<|assistant|>"
LONG = pair("abcdefghij", "123456", "x")
VOTED = {"prompt": "Q", "response_a": "a", "response_b": "b"}
# The value, other settings, the rows, and the examples. A token is a byte.
SHAPING = {
    "data.max_length": (12, [], [LONG], [[BEGIN + "abhij", "123456", "x" + END]]),
    "data.max_prompt_length": (9, ["data.max_length=12"], [LONG], [[BEGIN + "abcdghij", "123", "x" + END]]),
    "data.overlong": ("drop", ["data.max_length=12"], [LONG, pair()], [[BEGIN + "Q", "good" + END, "bad" + END]]),
    "data.max_examples": (
        2,
        ["mode=sft", "data.take=first"],
        numbered_pairs(5),
        [[BEGIN + q, "good" + END] for q in ("Q0", "Q1")],
    ),
    "data.max_pairs": (1, [], [{"prompt": "Q", "responses": list("abc")}], [[BEGIN + "Q", "a" + END, "b" + END]]),
    "data.chat": ("true", [], [pair()], [[ASKED, "good" + END, "bad" + END]]),
    "data.template": (
        "chatml",
        ["mode=sft", "data.chat=true"],
        [pair()],
        [[f"{BEGIN}<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "good<|im_end|>\n"]],
    ),
    "data.control_tokens": (
        "keep",
        ["mode=sft"],
        [pair("<|tool|>"), pair()],
        [[BEGIN + prompt, "good" + END] for prompt in ("<|tool|>", "Q")],
    ),
}
# The mode, a row in which `mine` has the column's meaning and the standard name is a decoy, and the example.
COLUMNS = {
    "prompt": ("sft", {"prompt": "no", "mine": "Q", "completion": "a"}, [BEGIN + "Q", "a" + END]),
    "completion": ("sft", {"prompt": "Q", "completion": "no", "mine": "a"}, [BEGIN + "Q", "a" + END]),
    "chosen": ("dpo", pair() | {"mine": "a"}, [BEGIN + "Q", "a" + END, "bad" + END]),
    "rejected": ("dpo", pair() | {"mine": "a"}, [BEGIN + "Q", "good" + END, "a" + END]),
    "label": ("sft", {"prompt": "Q", "completion": "a", "label": False, "mine": True}, [BEGIN + "Q", "a" + END]),
    "messages": (
        "sft",
        {"messages": [user("no"), assistant("no")], "mine": [user("Q"), assistant("a")]},
        [ASKED, "a" + END],
    ),
    "system": (
        "sft",
        {"prompt": "Q", "completion": "a", "system": "no", "mine": "S"},
        [ASKED.replace(BEGIN, f"{BEGIN}<|system|>S{END}"), "a" + END],
    ),
    "responses": ("sft", {"prompt": "Q", "responses": ["no", "b"], "mine": ["a", "b"]}, [BEGIN + "Q", "a" + END]),
    "scores": (
        "sft",
        {"prompt": "Q", "responses": ["no", "a"], "scores": [2, 1], "mine": [1, 2]},
        [BEGIN + "Q", "a" + END],
    ),
    "text": ("sft", {"text": "no", "mine": "a"}, [BEGIN, "a" + END]),
    "response_a": ("sft", VOTED | {"mine": "c", "winner": "A"}, [ASKED, "c" + END]),
    "response_b": ("sft", VOTED | {"mine": "c", "winner": "B"}, [ASKED, "c" + END]),
    "winner": ("sft", VOTED | {"mine": "A", "winner": "B"}, [ASKED, "a" + END]),
    "preference": ("sft", VOTED | {"mine": 1, "winner": "A"}, [ASKED, "b" + END]),
}
# The value, the rows, and the replies that SFT takes.
VOTES = {
    "data.votes.good": ("[4,'five stars']", [labelled("a", 4), labelled("b", "Five stars")], ["a", "b"]),
    "data.votes.bad": ("[meh]", [labelled("a", "meh"), labelled("b", "yes")], ["b"]),
    "data.votes.a": ("[top]", [VOTED | {"winner": "top"}], ["a"]),
    "data.votes.b": ("[bottom]", [VOTED | {"winner": "bottom"}], ["b"]),
    "data.votes.skip": ("[1]", [labelled("a", 1), labelled("b", "yes")], ["b"]),
}


@pytest.mark.parametrize("key", VOTES)
def test_a_listed_vote_has_its_lists_meaning(key, inspected):
    value, rows, replies = VOTES[key]
    assert [reply for _, reply in inspected("mode=sft", f"{key}={value}", rows=rows)] == [r + END for r in replies]


@pytest.mark.parametrize("key", SHAPING)
def test_a_key_shapes_the_examples(key, inspected):
    value, others, rows, expected = SHAPING[key]
    assert inspected(f"{key}={value}", *others, rows=rows) == expected


@pytest.mark.parametrize("key", [f"{at}.columns.{name}" for at in ("data", "data.sources.NAME") for name in COLUMNS])
def test_a_mapped_column_is_read_in_place_of_the_standard_one(key, inspected):
    mode, row, expected = COLUMNS[key.rpartition(".")[2]]
    assert inspected(f"mode={mode}", f"{key.replace('NAME', 'local')}=mine", rows=[row]) == [expected]


@pytest.mark.parametrize("key", ["data.columns.tools", "data.sources.NAME.columns.tools"])
def test_a_mapped_column_lists_the_tools(key, inspected):
    rows = [{"prompt": "Q", "completion": "a", "mine": [{"name": "lookup"}]}]
    assert "lookup" in inspected("mode=sft", f"{key.replace('NAME', 'local')}=mine", rows=rows)[0][0]


@pytest.mark.parametrize("key", ["data.columns.images", "data.sources.NAME.columns.images"])
def test_the_text_alone_is_trained_once_images_are_set_aside(key, inspected):
    assert len(inspected(f"{key.replace('NAME', 'local')}=none", rows=[pair() | {"images": ["a.png"]}])) == 1


def test_ties_are_trained_if_they_are_kept(inspected):
    rows = [pair() | {"score_chosen": 7, "score_rejected": low} for low in (3, 7)]
    assert len(inspected("data.ties=keep", rows=rows)) == 2


def test_local_data_come_from_the_two_paths_and_the_held_out_rows_have_their_own_limit(run, tmp_path, pairs):
    held_out = write_rows(tmp_path / "held-out.jsonl", numbered_pairs(5))
    data = run("task=inspect", f"data.eval_path={held_out}", "data.max_eval_examples=3").summary["data"]
    assert [data[side]["sources"]["local"]["files"] for side in ("train", "eval")] == [[str(pairs)], [str(held_out)]]
    assert (data["train"]["examples"], data["eval"]["examples"]) == (16, 3)


def test_the_share_of_prompts_that_is_asked_for_is_held_out(run):
    data = run("task=inspect", "data.eval_fraction=0.4", rows=numbered_pairs(400)).summary["data"]
    assert data["train"]["examples"] + data["eval"]["examples"] == 400
    assert data["eval"]["examples"] == pytest.approx(160, abs=30)  # three standard deviations


def test_a_source_may_lose_the_share_that_is_allowed_and_no_more(inspected):
    rows = [pair("Q", "same", "same"), *numbered_pairs(3)]
    assert len(inspected("data.max_dropped=0.25", rows=rows)) == 3
    with pytest.raises(UserError, match="1 of 4 rows are unusable"):
        inspected("data.max_dropped=0.24", rows=rows)


def test_a_weighted_mix_can_end_when_its_first_source_runs_out(inspected, tmp_path):
    small = write_rows(tmp_path / "small.jsonl", numbered_pairs(2, "S"))
    mix = [f"+data.sources.small.path={small}", "+data.sources.small.weight=1", "data.chat=false"]
    seen = inspected(*mix, "data.sources.local.weight=1", "data.stopping=first_exhausted", rows=numbered_pairs(30))
    prompts = [example[0].removeprefix(BEGIN) for example in seen]
    assert [prompt for prompt in prompts if prompt[0] == "S"] == ["S0", "S1"]
    assert prompts[-1] == "S1"


def test_a_limit_takes_the_first_rows_if_asked(inspected):
    rows = [pair(f"Q{at}") for at in range(50)]
    seen = inspected("data.max_examples=3", "data.take=first", rows=rows)
    assert sorted(prompt for prompt, *_ in seen) == [f"{BEGIN}Q{at}" for at in range(3)]


def test_reasoning_is_left_out_if_asked(inspected):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "reasoning_content": "Hm"}]
    assert inspected("mode=sft", "data.reasoning=drop", rows=[{"messages": turns}])[0][1:] == ["A" + END]

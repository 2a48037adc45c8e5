from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.schema import Data
from data.records import Record
from data.tokens.encoder import Encoder
from data.tokens.truncation import cut_prompt, keep_tokens
from tests.data.samples import BEGIN, END, assistant, byte_tokenizer, numbered_pairs, pair, system, user
from tests.data.tokens.shipped import shipped_tokenizer
from trainers.models.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
words = st.text("abcdefgh", min_size=1, max_size=60)
sides = st.sampled_from(["start", "end"])


def whole_and_fitted(record, keep="end", **settings):
    encoder = Encoder(TOKENIZER, Data(overlong="truncate", **settings), keep)
    (draft,) = encoder.draft(record, Counter())
    (whole,) = encoder.encode([draft])
    return whole, encoder.fit(draft, whole)


@given(words, st.lists(words, min_size=1, max_size=3), st.integers(2, 30), st.integers(1, 50), sides)
def test_the_prompt_gives_way_to_its_floor_and_then_each_response_is_cut(prompt, completions, floor, spare, keep):
    length = floor + spare
    whole, fitted = whole_and_fitted(Record(prompt, completions), keep, max_length=length, max_prompt_length=floor)
    size = len(whole.prompt)
    while size > floor and size + whole.longest_response > length:
        size -= 1
    body = prompt[: size - 1] if keep == "start" else prompt[-(size - 1) :]
    assert fitted.prompt == TOKENIZER(body)["input_ids"]
    assert [completion.ids for completion in fitted.responses] == [r.ids[: length - size] for r in whole.responses]
    assert fitted.truncated == (len(whole.prompt) + whole.longest_response > length)


@given(st.lists(st.tuples(words, words), max_size=5), words, words, st.integers(24, 200))
def test_a_shortened_conversation_fits_and_keeps_its_frame(past, question, completion, length):
    turns = [message for asked, said in past for message in (user(asked), assistant(said))]
    record = Record([system("S"), *turns, user(question)], [[assistant(completion)]])
    whole, fitted = whole_and_fitted(record, max_length=length)
    assert len(fitted.prompt) + fitted.longest_response <= length
    assert fitted.prompt[:5] == whole.prompt[:5] and fitted.prompt[5:] == whole.prompt[5 - len(fitted.prompt) :]
    assert fitted.longest_response > 0 and fitted.responses == [whole.responses[0].cut(fitted.longest_response)]


@given(st.integers(0, 30), st.integers(0, 30), sides)
def test_keep_tokens_takes_one_end(size, length, keep):
    expected = [at for at in range(size) if (at < length if keep == "start" else at >= size - length)]
    assert keep_tokens(list(range(size)), length, keep) == expected


def test_a_cut_spares_the_head_and_the_tail():
    assert cut_prompt(list(range(10)), 5, "end", head=2, tail=1) == [0, 1, 7, 8, 9]
    assert cut_prompt(list(range(10)), 5, "start", head=1, tail=2) == [0, 1, 2, 8, 9]


def test_overlong_examples_can_be_dropped_instead(load):
    summary = load([*numbered_pairs(2), pair("q" * 40)], max_length=32, overlong="drop").summary()
    assert (summary["examples"], summary["truncated"]) == (2, 0)
    assert summary["dropped"] == {"longer than data.max_length": 1}


def test_what_cannot_be_shortened_is_dropped_and_counted(load):
    same_start = pair("Q", "x" * 50 + "a", "x" * 50 + "b")
    rows = [*numbered_pairs(3), same_start, pair() | {"system": "s" * 50}]
    dropped = load(rows, max_length=32, max_dropped=0.5).summary()["dropped"]
    assert dropped == {"identical replies once cut": 1, "the prompt fills data.max_length": 1}


def test_a_completion_whose_only_pair_is_cut_away_is_left_out(load):
    row = {"prompt": "Q", "responses": ["x" * 50 + "a", "x" * 50 + "b", "y"], "scores": [2, 1, 1]}
    (example,) = load([row], max_length=32).examples()
    assert (example.pairs, [len(response.ids) for response in example.responses]) == ([(0, 1)], [30, 2])


def test_a_tool_result_kept_as_text_does_not_replace_the_question(texts):
    call = assistant("") | {"tool_calls": [{"name": "f", "arguments": "{}"}]}
    turns = [user("Why?"), call, {"role": "tool", "content": "r" * 200}, assistant("So.")]
    ((prompt, response),) = texts([{"messages": turns}], "targets", max_length=200, overlong="truncate")
    assert "Why?" in prompt and response.startswith("Tool call: ")


EXCHANGES = [message for n in range(5) for message in (user(f"Q{n}"), assistant(f"A{n}"))]


@pytest.mark.parametrize("length", [20, 27])
def test_sft_on_an_overlong_conversation_loses_its_last_exchanges_whole(length, load):
    corpus = load([{"messages": [system("S"), *EXCHANGES]}], "targets", max_length=length)
    (example,) = corpus.examples()
    assert TOKENIZER.decode(example.prompt) == f"{BEGIN}<|system|>S{END}<|user|>Q0{END}<|assistant|>"
    assert TOKENIZER.decode(example.responses[0].ids) == f"A0{END}<|user|>Q1{END}<|assistant|>A1{END}"
    assert (corpus.summary()["lost_tokens"], corpus.summary()["cut_replies"]) == (24 / 44, 0)


def test_a_conversation_that_is_split_by_turn_loses_the_turns_that_cannot_see_its_opening(texts):
    found = texts([{"messages": EXCHANGES}], "targets", tokenizer=shipped_tokenizer("qwen3"), max_length=75)
    assert [prompt.count("Q") for prompt, _ in found] == [1, 2]
    assert all("Q0" in prompt and completion.endswith("<|im_end|>\n") for prompt, completion in found)


def test_a_first_completion_that_is_too_long_is_cut_after_its_own_question(texts):
    turns = [user("First"), assistant("a" * 50), *EXCHANGES]
    ((prompt, response),) = texts([{"messages": turns}], "targets", max_length=30)
    assert "First" in prompt and response == "a" * 21


@pytest.mark.parametrize("bos", [None, "<s>"])
@pytest.mark.parametrize(("size", "length"), [(30, 2), (30, 8), (14, 8), (5000, 16)])
def test_a_long_document_is_split_so_that_each_token_is_trained_once(size, length, bos, load):
    tokenizer, text = byte_tokenizer(bos), "".join(chr(97 + at * at % 23) for at in range(size))
    corpus = load([{"text": text}], "targets", tokenizer=tokenizer, max_length=length)
    seen = corpus.examples()[0].prompt
    for example in corpus.examples():
        assert example.prompt[-1] == seen[-1] and example.packed_tokens <= length
        assert (example.prompt[0] == tokenizer.bos_token_id) == bool(bos) or length == 2
        seen = seen + example.responses[0].ids
    assert seen == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id] and corpus.summary()["lost_tokens"] == 0


@pytest.mark.parametrize(
    "turns",
    [[user("Who? " + "la " * 200)], [user("la " * 200 + "Who?")], [system("la " * 200), user("Who?")]],
    ids=["before", "after", "after a system turn"],
)
def test_an_overlong_prompt_keeps_its_question(turns, load):
    (example,) = load([pair(turns)], max_length=100).examples()
    prompt = TOKENIZER.decode(example.prompt)
    assert "Who?" in prompt and prompt.endswith(f"{END}<|assistant|>") and prompt.count("<|user|>") == 1
    assert len(example.prompt) + example.longest_response == 100


@pytest.mark.parametrize("letters", [196, 99_996], ids=["tokenized", "clipped first"])
def test_what_is_lost_is_given_as_a_share_of_the_tokens(letters, load, caplog):
    rows = [{"prompt": "Q?", "completion": "a" * letters}, {"prompt": "R?", "completion": "b" * 46}]
    share = (letters + 4 - 100) / (letters + 4 + 50)
    assert load(rows, "targets", max_length=100).summary()["lost_tokens"] == pytest.approx(share, abs=1e-4)
    assert f"{share:.1%} of the training tokens" in caplog.text

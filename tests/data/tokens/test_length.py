from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from conf.schema import Data
from data.records import Record
from data.tokens.encoder import Encoder
from data.tokens.truncation import cut_prompt, keep_tokens
from tests.data.samples import assistant, numbered_pairs, pair, system, user
from trainers.models.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
words = st.text("abcdefgh", min_size=1, max_size=60)
sides = st.sampled_from(["start", "end"])


def whole_and_fitted(record, keep="end", **settings):
    encoder = Encoder(TOKENIZER, Data(**settings), keep)
    (draft,) = encoder.draft(record, Counter())
    (whole,) = encoder.encode([draft])
    return whole, encoder.fit(draft, whole)


@given(words, st.lists(words, min_size=1, max_size=3), st.integers(2, 30), st.integers(1, 50), sides)
def test_the_prompt_gives_way_to_its_floor_and_then_each_response_is_cut(prompt, replies, floor, spare, keep):
    length = floor + spare
    whole, fitted = whole_and_fitted(Record(prompt, replies), keep, max_length=length, max_prompt_length=floor)
    size = len(whole.prompt)
    while size > floor and size + whole.longest_response > length:
        size -= 1
    body = prompt[: size - 1] if keep == "start" else prompt[-(size - 1) :]
    assert fitted.prompt == TOKENIZER(body)["input_ids"]
    assert [reply.ids for reply in fitted.responses] == [r.ids[: length - size] for r in whole.responses]
    assert fitted.truncated == (len(whole.prompt) + whole.longest_response > length)


@given(st.lists(st.tuples(words, words), max_size=5), words, words, st.integers(24, 200))
def test_a_shortened_conversation_fits_and_keeps_its_frame(past, question, reply, length):
    turns = [message for asked, said in past for message in (user(asked), assistant(said))]
    record = Record([system("S"), *turns, user(question)], [[assistant(reply)]])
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


def test_a_reply_whose_only_pair_is_cut_away_is_left_out(load):
    row = {"prompt": "Q", "responses": ["x" * 50 + "a", "x" * 50 + "b", "y"], "scores": [2, 1, 1]}
    (example,) = load([row], max_length=32).examples()
    assert (example.pairs, [len(response.ids) for response in example.responses]) == ([(0, 1)], [30, 2])


def test_a_tool_result_kept_as_text_does_not_replace_the_question(texts):
    call = assistant("") | {"tool_calls": [{"name": "f", "arguments": "{}"}]}
    turns = [user("Why?"), call, {"role": "tool", "content": "r" * 200}, assistant("So.")]
    ((prompt, response),) = texts([{"messages": turns}], "targets", max_length=200)
    assert "Why?" in prompt and response.startswith("Tool call: ")

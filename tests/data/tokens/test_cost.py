"""What a very long row costs follows what is kept of it."""

import tracemalloc
from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.schema import Data
from data.errors import Drop
from data.records import Record, pairs_by_score
from data.tokens import tokenizer as tokenizing
from data.tokens import views
from data.tokens.encoder import Encoder
from tests.data.samples import assistant, byte_tokenizer, user
from tests.data.tokens.shipped import call, encoded, result, shipped_encoder

LONG = "".join(f"{number} $4 " for number in range(4000))
ANSWERS = [[assistant("good")], [assistant("bad")]]
USES_A_TOOL = [call("Oslo"), result("dry"), assistant("No.")]
RECORDS = {
    "a prompt": Record(LONG, ["good", "bad"], [(0, 1)]),
    "a reply": Record("Q", [LONG, "bad"], [(0, 1)]),
    "a document": Record("", [LONG]),
    "a question": Record([user("Hi"), assistant("Hello"), user(LONG)], ANSWERS, [(0, 1)]),
    "an old turn": Record([user(LONG), assistant(LONG), user("Q")], ANSWERS, [(0, 1)]),
    "an answer": Record([user("Q")], [[assistant(LONG) | {"thinking": "Hm."}], ANSWERS[1]], [(0, 1)]),
    "many turns": Record([user("Q")], [[assistant(LONG[:900]), user("More")] * 20 + ANSWERS[0]], whole=True),
    "a result": Record([user("Q")], [[call("Oslo"), result(LONG), assistant("No.")]], label=True),
    "a question before a call": Record([user(LONG)], [USES_A_TOOL], label=True),
}


@pytest.mark.parametrize("keep", ["start", "end"])
@pytest.mark.parametrize(("name", "chat"), [("glm4_7", "auto"), ("qwen2_5", "auto"), ("qwen2_5", False)])
@pytest.mark.parametrize("kind", RECORDS)
def test_a_long_text_gives_the_tokens_that_it_would_if_tokenized_whole(kind, name, chat, keep):
    clipped, whole = (shipped_encoder(name, max_length=200, chat=chat) for _ in range(2))
    clipped.keep = whole.keep = keep
    whole.drafter.clipper.long = 10**9
    assert clipped.drafter.clipper.long < len(LONG) / 2
    assert encoded(clipped, RECORDS[kind]) == encoded(whole, RECORDS[kind])


def test_a_text_of_very_long_tokens_is_not_clipped_short_of_the_length():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["x" * 100])
    (example,) = encoded(Encoder(tokenizer, Data(max_length=300)), Record("x" * 29_000, ["A"]))
    assert (len(example.prompt), example.truncated) == (290, False)


@pytest.mark.parametrize("chat", [True, False])
def test_only_the_ends_of_a_row_of_millions_of_characters_are_tokenized(chat, load, monkeypatch):
    sizes, tokenize = [], tokenizing.tokenize

    def counting(tokenizer, texts):
        sizes.extend(map(len, texts))
        return tokenize(tokenizer, texts)

    for module in ("tokenizer", "encoder", "clipping"):
        monkeypatch.setattr(f"data.tokens.{module}.tokenize", counting)
    (example,) = load([{"prompt": LONG * 100, "chosen": LONG * 100, "rejected": "No"}], chat=chat).examples()
    assert len(example.prompt) + example.longest_response == 1024 and sum(sizes) < 100 * 1024


def test_memory_follows_the_pairs_that_are_kept(load):
    rows = [{"prompt": f"Q{row}", "responses": [str(at) for at in range(500)]} for row in range(12)]
    load(rows[:1])
    tracemalloc.start()
    try:
        corpus = load(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [len(example.pairs) for example in corpus.examples()] == [64] * 12
    assert peak < 20e6  # the 1.5 million pairs take about 100 MB as tuples


@given(st.lists(st.tuples(st.sampled_from(["", *"abcde"]), st.integers(0, 3)), max_size=9), st.integers(1, 12))
def test_the_kept_pairs_are_spread_evenly_over_all_usable_ones(scored, limit):
    completions, scores = [completion for completion, _ in scored], [score for _, score in scored]
    ranked = [sorted(two, key=lambda item: -item[1]) for two in combinations(scored, 2) if two[0][1] != two[1][1]]
    usable = [(a, b) for (a, _), (b, _) in ranked if a and b and a != b]
    record = Record("Q", completions, pairs_by_score(scores), scores)
    assert len(record.pairs) == len(ranked)
    if not usable:
        with pytest.raises(Drop):
            views.pairs(record, Counter(), limit)
        return
    (kept,) = views.pairs(record, Counter(), limit)
    expected = usable if len(usable) <= limit else [usable[at * len(usable) // limit] for at in range(limit)]
    assert [(kept.completions[a], kept.completions[b]) for a, b in kept.pairs] == expected
    assert kept.completions == list(dict.fromkeys(completion for two in expected for completion in two))

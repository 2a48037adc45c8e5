"""Which rows a limit on examples takes."""

from collections import Counter

import pytest

from conf.schema import Source
from data.corpus.mixing import in_random_order
from data.layouts.detection import RowReader
from data.tokens.encoder import Encoder
from tests.data.samples import numbered_pairs, pair, shp_row, write_jsonl


@pytest.fixture
def numbers(tokenizer):
    def of(corpus):
        prompts = (tokenizer.decode(example.prompt, skip_special_tokens=True) for example in corpus.examples())
        return [int(prompt[1:]) for prompt in prompts]

    return of


def test_a_limit_takes_a_seeded_sample_and_tokenizes_no_more(load, numbers, monkeypatch):
    encode, drafts = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda self, given: drafts.extend(given) or encode(self, given))
    first, again, other = (numbers(load(numbered_pairs(900), max_examples=30, seed=seed)) for seed in (1, 1, 2))
    assert len(set(first)) == 30 and {number // 300 for number in first} == {0, 1, 2}
    assert first == again and set(first) != set(other) and len(drafts) == 90


@pytest.mark.parametrize("settings", [{"take": "first"}, {"shuffle": False}, {"streaming": True}], ids=str)
def test_a_limit_can_take_the_first_rows(settings, load, numbers, tmp_path):
    file, settings = write_jsonl(tmp_path / "a.jsonl", numbered_pairs(50)), dict(settings)
    source = Source(path=str(file), streaming=settings.pop("streaming", False))
    assert numbers(load(source, max_examples=5, **settings)) == list(range(5))


def test_the_held_out_sample_spans_the_source_whatever_the_seed(corpora, numbers):
    settings = {"eval_fraction": 0.1, "max_examples": 50, "max_eval_examples": 20}
    (train, first), (_, other) = (corpora(numbered_pairs(900), seed=seed, **settings) for seed in (1, 2))
    assert numbers(first) == numbers(other) and {number // 300 for number in numbers(first)} == {0, 1, 2}
    assert len(first) == 20 and set(numbers(train)).isdisjoint(numbers(first))


def test_a_sample_is_filled_where_most_rows_are_left_out(load):
    rows = [{"prompt": f"Q{at}", "completion": "A", "label": at % 50 == 0} for at in range(1000)]
    assert len({tuple(example.prompt) for example in load(rows, "targets", max_examples=15).examples()}) == 15


def test_rows_that_form_one_example_are_sampled_together(load, numbers):
    rows = [shp_row(f"Q{at}", "best", 9, worse, 1) for worse in ("poor", "bad") for at in range(90)]
    corpus = load(rows, max_examples=12)
    assert [len(example.pairs) for example in corpus.examples()] == [2] * 12 and max(numbers(corpus)) >= 45


def test_rows_that_are_grouped_are_read_once_for_a_sample(load, monkeypatch):
    survey, passes = RowReader.scan, []
    monkeypatch.setattr(RowReader, "scan", lambda self, rows: passes.append(1) or survey(self, rows))
    rows = [{"prompt": f"Q{at // 2}", "response": str(at), "helpfulness": at % 2} for at in range(400)]
    assert len(load(rows, max_examples=4)) == 4 and len(passes) == 1


def test_sources_that_share_a_limit_each_give_a_sample(load, numbers):
    corpus = load({"a": numbered_pairs(20), "b": [pair(f"Q{at}") for at in range(100, 120)]}, max_examples=20)
    assert Counter(corpus.column("source")) == {"a": 10, "b": 10} and numbers(corpus)[:10] != list(range(10))


def test_each_item_is_drawn_once_and_equally_likely_to_be_first():
    assert sorted(in_random_order(lambda: range(2000), 0, 5)) == list(range(2000))
    firsts = Counter(next(in_random_order(lambda: range(4), seed, 1)) for seed in range(2000))
    assert all(420 < firsts[item] < 580 for item in range(4))  # 500, within four standard deviations

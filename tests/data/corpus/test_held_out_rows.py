"""Which rows of a source are held out."""

import pytest

from conf.schema import Data, Source
from data.corpus.held_out import held_out_fraction
from data.corpus.prepare import ExampleSpec
from tests.data.samples import assistant, numbered_pairs, pair, system, user, write_jsonl


def test_a_question_is_held_out_under_all_its_system_prompts_or_under_none(corpora, tokenizer):
    rows = [
        pair([system(manner), user(f"Q{number:02}")], [assistant("good")], [assistant("bad")])
        for number in range(20)
        for manner in ("Be brief.", "Be kind.")
    ]
    train, held_out = (
        {tokenizer.decode(example.prompt).partition("<|user|>")[2] for example in corpus.examples()}
        for corpus in corpora(rows, eval_fraction=0.5)
    )
    assert train and held_out and len(train | held_out) == 20
    assert train.isdisjoint(held_out)


@pytest.mark.parametrize(
    ("splits", "expected"), [(["validation", "test"], ["test0", "test1"]), (["validation"], [])], ids=["two", "one"]
)
def test_the_split_that_is_trained_on_is_not_the_one_held_out(splits, expected, corpora, tokenizer, tmp_path):
    for name in splits:
        write_jsonl(tmp_path / "rows" / f"{name}.jsonl", numbered_pairs(2, name))
    train, held_out = (
        [tokenizer.decode(example.prompt, skip_special_tokens=True) for example in corpus.examples()]
        for corpus in corpora(Source(path=str(tmp_path / "rows"), split="validation"))
    )
    assert (train, held_out) == (["validation0", "validation1"], expected)


def fraction_of(rows, folder, view="pairs", **keys):
    source = Source(path=str(write_jsonl(folder / "rows.jsonl", rows)), **keys)
    return held_out_fraction(Data(sources={"mine": source}), view)


@pytest.mark.parametrize("name", ["Q", "Why ", "How "])
@pytest.mark.parametrize(("size", "least", "most"), [(7, 0, 0), (10, 2, 3), (24, 5, 8), (60, 10, 10), (300, 22, 30)])
def test_a_small_file_holds_out_enough_prompts_to_show_something(size, least, most, name, corpora, tmp_path):
    rows = numbered_pairs(size, name)
    fraction = fraction_of(rows, tmp_path)
    assert least <= len(corpora(rows, eval_fraction=fraction)[1]) <= most
    assert fraction == round(fraction, 5)


def test_large_data_holds_out_a_twentieth_and_is_not_read_to_its_end(tmp_path):
    assert fraction_of(numbered_pairs(700), tmp_path) == 0.05
    assert fraction_of([pair(f"Q{at % 40}") for at in range(2500)], tmp_path) == 0.05


def test_a_prompt_with_many_rows_does_not_take_over_a_third_of_them(corpora, tmp_path):
    for heavy in range(10):
        rows = numbered_pairs(10) + [pair(f"Q{heavy}")] * 10
        assert len(corpora(rows, eval_fraction=fraction_of(rows, tmp_path))[1]) <= 2


def test_every_mode_holds_out_the_same_share(tmp_path):
    votes = [
        {"prompt": f"Q{at}", "response_a": "Y", "response_b": "N", "winner": "A" if at % 2 else "tie"}
        for at in range(60)
    ]
    assert len({fraction_of(votes, tmp_path, view) for view in ("pairs", "labels", "targets", "prompts")}) == 1


def test_the_teachers_column_is_no_part_of_the_prompts_that_set_the_share(corpora, tmp_path):
    rows = [{"instruction": f"Q{at}", "input": f"hint {at}"} for at in range(60)]
    config = Data(sources={"mine": Source(path=str(write_jsonl(tmp_path / "rows.jsonl", rows)))})
    fraction = held_out_fraction(config, "prompts", hidden="input")
    assert fraction == fraction_of([{"instruction": row["instruction"]} for row in rows], tmp_path, "prompts")
    assert len(corpora(rows, ExampleSpec("prompts", hidden="input"), eval_fraction=fraction)[1]) == 10

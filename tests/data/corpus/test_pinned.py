"""A stored run whose rows are now read differently continues with the examples that it had."""

import json

import pytest

from data.errors import UserError
from tests.data.samples import byte_tokenizer, numbered_pairs, pair, user, write_jsonl

LATER_FIELDS = ("checksum", "filtered", "tokens", "lost_tokens", "seed", "extension", "forms")


def digests(corpora):
    return {
        ("mine", side): corpus.source_stats["mine"].digest
        for side, corpus in zip(("train", "eval"), corpora, strict=True)
    }


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("now", [numbered_pairs(20, "Other"), [{"unknown": 1}]], ids=["changed", "refused"])
def test_the_pinned_examples_come_from_the_cache(now, first_release, corpora, tmp_path, caplog):
    earlier = corpora([pair([user(f"Q{at}")]) for at in range(20)], eval_fraction=0.3, tokenizer=byte_tokenizer())
    for file in (tmp_path / "cache").rglob("*.json") if first_release else ():
        stored = {key: value for key, value in json.loads(file.read_text()).items() if key not in LATER_FIELDS}
        file.write_text(json.dumps(stored | {"bytes": file.with_suffix(".arrow").stat().st_size}))
    tokenizer = byte_tokenizer()
    again = corpora(now, eval_fraction=0.3, tokenizer=tokenizer, pinned=digests(earlier))
    assert [corpus.examples() for corpus in again] == [corpus.examples() for corpus in earlier]
    assert digests(again) == digests(earlier) and tokenizer.eos_token == "<|im_end|>"
    assert caplog.text.count("continues on its earlier examples") == 2


def test_nothing_is_said_of_unchanged_rows_and_a_damaged_entry_is_not_used(corpora, tmp_path, caplog):
    file = write_jsonl(tmp_path / "a.jsonl", numbered_pairs(20))
    pinned = digests(corpora(file, eval_fraction=0.3))
    assert digests(corpora(file, eval_fraction=0.3, pinned=pinned)) == pinned and not caplog.text
    for table in (tmp_path / "cache").rglob("*.arrow"):
        table.write_bytes(table.read_bytes()[:-8] + b"damaged!")
    assert digests(corpora(numbered_pairs(20, "Other"), eval_fraction=0.3, pinned=pinned)) != pinned
    with pytest.raises(UserError, match="known layout"):
        corpora([{"unknown": 1}], pinned=pinned)

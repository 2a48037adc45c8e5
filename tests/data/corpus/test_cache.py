import os
import shutil
from dataclasses import replace

import pytest

from conf.schema import Columns, Source
from data.corpus import prepare, token_cache
from data.errors import UserError
from data.reading import sources
from data.reading.sources import preset
from data.tokens.encoder import Encoder
from tests.data.samples import HH, SE, byte_tokenizer, hh_row, numbered_pairs, pair, se_row, write_jsonl
from tests.data.waiting import held_until_announced
from tests.support import ROOT


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [*numbered_pairs(3, "a long question "), pair("Q", "a", "a")])


def test_a_second_preparation_tokenizes_nothing_and_reports_the_same(file, load, monkeypatch, caplog):
    first = load(file)
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("tokenized again"))
    caplog.clear()
    second = load(file, seed=5, shuffle=False)
    assert (second.examples(), second.summary()) == (first.examples(), first.summary())
    assert "1 identical replies" in caplog.text


@pytest.mark.parametrize("kind", ["file", "copy", "streamed copy"])
def test_an_edit_that_keeps_the_size_and_the_date_is_seen(kind, file, mirror, texts):
    source = Source(path=str(file))
    if kind == "copy":
        file, source = mirror(HH, [hh_row("Q")]), preset("hh")
    if kind == "streamed copy":
        file, source = mirror(SE, [se_row("Q", ("good", 1), ("bad", 0))]), preset("se")
    assert texts(source)[0][1].startswith("good")
    before = file.stat()
    file.write_text(file.read_text().replace("good", "fine"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(source)[0][1].startswith("fine")


def test_an_edit_to_a_later_file_of_a_folder_is_seen(tmp_path, texts):
    write_jsonl(tmp_path / "set" / "a.jsonl", [pair()])
    for completion in ("good", "fine"):
        write_jsonl(tmp_path / "set" / "b.jsonl", [pair("Q", completion)])
        assert texts(tmp_path / "set")[1][1].startswith(completion)


def test_another_chat_template_on_the_same_vocabulary_misses_the_cache(file, texts, tokenizer):
    template = tokenizer.chat_template
    for opening in ("One", "Two"):
        tokenizer.chat_template = opening + template
        assert texts(file, chat=True)[0][0].startswith(opening)


def test_whatever_shapes_the_tokens_misses_the_cache(file, load):
    source = Source(path=str(file), chat=False)
    corpora = [
        load(source),
        load(source, "targets"),
        load(replace(source, chat=True)),
        load(source, max_length=16),
        load(source, max_length=16, max_prompt_length=14),
        load(replace(source, keep="start"), max_length=16),
        load(replace(source, columns=Columns(chosen="rejected", rejected="chosen"))),
        load(source, tokenizer=byte_tokenizer()),
        load(source, chat=True, template="chatml"),
    ]
    assert len({repr(corpus.examples()) for corpus in corpora}) == len(corpora)
    assert len({corpus.fingerprint() for corpus in corpora}) == len(corpora)


@pytest.mark.parametrize(
    ("row", "usual", "change"),
    [
        (pair("a long question"), {"max_length": 12}, {"overlong": "drop"}),
        ({"prompt": "Q", "responses": ["a", "b", "c"]}, {}, {"max_pairs": 1}),
        (pair("<|tool|>"), {}, {"control_tokens": "keep"}),
    ],
)
def test_a_rule_that_decides_what_is_kept_misses_the_cache(row, usual, change, load, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [row])
    write_jsonl(tmp_path / "b.jsonl", [pair()])
    before, after = (load(file.with_name("*.jsonl"), **usual | more).examples() for more in ({}, change))
    assert before != after


def test_an_edit_in_any_folder_of_the_data_layer_misses_the_cache(file, load, tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "data", tmp_path / "data", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(token_cache, "__file__", str(copy / "corpus" / "token_cache.py"))
    monkeypatch.setattr(prepare, "code_fingerprint", token_cache.code_fingerprint.__wrapped__)  # as in a new process
    load(file)
    modules = {path.parent: path for path in sorted(copy.rglob("*.py"))}.values()
    assert len(modules) >= 7
    for entries, module in enumerate(modules, 2):
        module.write_text(module.read_text() + "# edited\n")
        load(file)
        assert len(list((tmp_path / "cache").rglob("*.arrow"))) == entries, module


@pytest.mark.parametrize("suffix", ["arrow", "json"])
def test_a_damaged_entry_is_made_again(suffix, file, load, tmp_path):
    expected = load(file).examples()
    (entry,) = (tmp_path / "cache").rglob(f"*.{suffix}")
    entry.write_bytes(entry.read_bytes()[:20])
    assert load(file).examples() == expected


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_zeros_inside_a_cached_table_are_noticed_and_it_is_prepared_again(share, load, tmp_path, caplog):
    file = write_jsonl(tmp_path / "a.jsonl", numbered_pairs(500, "a long question "))
    expected = load(file).examples()
    (entry,) = (tmp_path / "cache").rglob("*.arrow")
    content, at = entry.read_bytes(), int(share * entry.stat().st_size)
    entry.write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
    assert entry.stat().st_size == len(content)
    assert load(file).examples() == expected
    assert "are damaged" in caplog.text


@pytest.mark.parametrize(("old", "new"), [('"rows": 4', '"rows": 5'), ('"checksum"', '"bytes"')])
def test_an_account_that_is_altered_or_has_no_checksum_is_made_again(old, new, file, load, tmp_path):
    expected = load(file).summary()
    (entry,) = (tmp_path / "cache").rglob("*.json")
    stored = entry.read_text()
    assert old in stored
    entry.write_text(stored.replace(old, new))
    assert (load(file).summary(), entry.read_text()) == (expected, stored)


@pytest.mark.parametrize("restored_meanwhile", [False, True])
def test_a_file_that_is_replaced_under_the_reader_leaves_no_entry(restored_meanwhile, file, texts, monkeypatch):
    original, read_file = file.read_text(), sources.read_file

    def read_a_replacement(path, *arguments):
        write_jsonl(path.with_name("new"), [pair("other")]).replace(path)
        yield from read_file(path, *arguments)
        if restored_meanwhile:
            path.write_text(original)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"a\.jsonl changed while it was being read"):
        patch.setattr(sources, "read_file", read_a_replacement)
        texts(file)
    file.write_text(original)
    assert [prompt[-1] for prompt, *_ in texts(file)] == ["0", "1", "2"]


def test_only_a_job_that_must_prepare_waits_and_it_says_for_what(file, load, tmp_path):
    expected = load(file).examples()
    (entry,) = (tmp_path / "cache").rglob("*.arrow")
    with held_until_announced(entry.with_suffix(".lock")) as waits:
        assert (load(file).examples(), waits) == (expected, [])
        entry.unlink()
        assert load(file).examples() == expected
    assert f"preparing {file}" in waits[0]


def test_a_failed_preparation_leaves_no_entry(file, load, tmp_path):
    file.write_text(file.read_text() + "oops")
    with pytest.raises(UserError):
        load(file)
    assert {path.suffix for path in (tmp_path / "cache").rglob("*") if path.is_file()} <= {".lock"}

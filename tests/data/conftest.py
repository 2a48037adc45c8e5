from functools import cache
from itertools import count

import pytest

from conf.schema import Data, Source
from data.corpus.corpus import load_corpora
from data.corpus.prepare import ExampleSpec
from tests.data.samples import write_jsonl
from trainers.models.tiny import tiny_tokenizer


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def hub_tokenizer():
    """Loads a tokenizer once. Tests must not change it."""
    from transformers import AutoTokenizer

    return cache(AutoTokenizer.from_pretrained)


@pytest.fixture
def corpora(tmp_path, tokenizer):
    """Prepares rows, a path, a source or a dict of sources. Nothing is held out unless asked for.

    The plain prompts of rows or of a path stay text, which shows what was read, unless they are `questions`.
    """
    numbers = count()

    def as_source(given, chat):
        if isinstance(given, list):
            given = write_jsonl(tmp_path / f"rows{next(numbers)}.jsonl", given)
        return given if isinstance(given, Source) else Source(path=str(given), chat=chat)

    def prepare(given, view="pairs", tokenizer=tokenizer, seed=0, questions=False, pinned=None, **settings):
        named = given if isinstance(given, dict) else {"mine": given}
        sources = {name: as_source(source, questions) for name, source in named.items()}
        config = Data(sources=sources, **{"eval_fraction": 0.0} | settings)
        request = view if isinstance(view, ExampleSpec) else ExampleSpec(view)
        return load_corpora(config, tokenizer, request, seed, tmp_path / "cache", pinned=pinned)

    return prepare


@pytest.fixture
def load(corpora):
    return lambda *args, **settings: corpora(*args, **settings)[0]


@pytest.fixture
def texts(load, tokenizer):
    """Each training example, decoded: its prompt, then its responses."""

    def decoded(*args, tokenizer=tokenizer, **settings):
        examples = load(*args, tokenizer=tokenizer, **settings).examples()
        return [
            [tokenizer.decode(ids) for ids in (example.prompt, *(completion.ids for completion in example.responses))]
            for example in examples
        ]

    return decoded


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Writes rows as a file of a hub dataset under PREFTUNE_DATA_ROOT."""
    monkeypatch.setenv("PREFTUNE_DATA_ROOT", str(tmp_path / "root"))

    def write(dataset, rows, file="train.jsonl"):
        path = tmp_path / "root" / dataset / file
        if path.suffix != ".parquet":
            return write_jsonl(path, rows)
        import pyarrow as pa
        from pyarrow import parquet

        path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.Table.from_pylist(rows), path)
        return path

    return write

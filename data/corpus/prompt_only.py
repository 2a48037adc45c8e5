"""Detects from its first rows whether a dataset holds only prompts."""

from contextlib import suppress
from itertools import islice

from conf.schema import Data, Source
from data.corpus.prepare import row_reader, without_warnings
from data.errors import Drop
from data.layouts.detection import FIRST_ROWS, known_columns
from data.reading.sources import open_source
from data.records import Record
from data.tokens.views import supported_views


@without_warnings()
def has_only_prompts(config: Data, view: str) -> bool:
    """Whether the first evaluation rows of every source lack a completion that `view` could use."""
    return all(_is_prompt_only(source, config, view) for source in config.sources.values())


def _is_prompt_only(source: Source, config: Data, view: str) -> bool:
    rows, eval_rows = open_source(source, known_columns(source.columns))
    reader, found = row_reader(source, config, view), False
    for row in islice(reader.scan((eval_rows or rows).rows()), FIRST_ROWS):
        with suppress(Drop):
            if not _is_prompt(reader.read(row), view):
                return False
            found = True
    return found


def _is_prompt(record: Record, view: str) -> bool:
    """Whether the record is only a prompt. SFT can use the earlier assistant turns of an unanswered conversation."""
    if record.completions or isinstance(record.prompt, str):
        return not supported_views(record)
    return view not in supported_views(record) or all(message["role"] != "assistant" for message in record.prompt)

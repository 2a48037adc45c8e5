"""Whether a dataset holds prompts alone, told from its first rows."""

import logging
from contextlib import suppress
from itertools import islice

from conf.schema import Data, Source
from data.errors import Drop
from data.layouts.detection import FIRST_ROWS, RowReader, known_columns
from data.reading.sources import open_source
from data.records import Record
from data.tokens.views import offered

log = logging.getLogger("preftune")


def has_only_prompts(config: Data, view: str) -> bool:
    """Whether no source's first rows to evaluate hold a reply, from which `view` could make an example."""

    def later(record: logging.LogRecord) -> bool:
        return False  # the readers give their warnings again when the rows are prepared

    log.addFilter(later)
    try:
        return all(_is_bare(source, config, view) for source in config.sources.values())
    finally:
        log.removeFilter(later)


def _is_bare(source: Source, config: Data, view: str) -> bool:
    rows, eval_rows = open_source(source, known_columns(source.columns))
    reader, found = RowReader(source.layout, source.columns, config.votes, view), False
    for row in islice(reader.survey((eval_rows or rows).rows()), FIRST_ROWS):
        with suppress(Drop):
            if not _awaits_reply(reader.read(row), view):
                return False
            found = True
    return found


def _awaits_reply(record: Record, view: str) -> bool:
    """Whether the record is a prompt. SFT takes the earlier replies of a conversation that ends with a question."""
    if record.replies or isinstance(record.prompt, str):
        return not offered(record)
    return view not in offered(record) or all(message["role"] != "assistant" for message in record.prompt)

"""Whether a dataset holds prompts alone, told from its first rows."""

from contextlib import suppress
from itertools import islice

from conf.schema import Data, Source
from data.corpus.prepare import quietly, row_reader
from data.errors import Drop
from data.layouts.detection import FIRST_ROWS, known_columns
from data.reading.sources import open_source
from data.records import Record
from data.tokens.views import offered


@quietly()
def has_only_prompts(config: Data, view: str) -> bool:
    """Whether no source's first rows to evaluate hold a reply, from which `view` could make an example."""
    return all(_is_bare(source, config, view) for source in config.sources.values())


def _is_bare(source: Source, config: Data, view: str) -> bool:
    rows, eval_rows = open_source(source, known_columns(source.columns))
    reader, found = row_reader(source, config, view), False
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
